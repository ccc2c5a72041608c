"""One functional run on disk."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from voxcore.bids.events import read_events
from voxcore.bids.images import read_voxels
from voxcore.bids.names import ONSET_COLUMNS, RunName
from voxcore.errors import UserError


@dataclass(frozen=True, eq=False)
class Run:
    """A run's files and timing. It is small: voxels are read only by `load` and `load_masked`."""

    name: RunName
    path: Path
    tr: float  # s
    shape: tuple[int, ...]  # x, y, z, volumes
    affine: np.ndarray = field(repr=False)
    sidecar: dict[str, Any] = field(repr=False)
    space: str | None = None  # None: raw. "native": preprocessed, on the scanner's grid
    simulated: bool = False
    events_path: Path | None = None
    confounds_path: Path | None = None
    mask_path: Path | None = None
    t1: Path | None = None
    echoes: tuple[tuple[Path, float], ...] = ()  # multi-echo: each file and its echo time, s
    events_delay: float = 0.0  # s to add to the events file, whose task began after the scanner
    notes: tuple[str, ...] = ()  # what a report should say, such as takes that were passed over

    @property
    def n_volumes(self) -> int:
        return self.shape[3]

    @property
    def in_mni(self) -> bool:
        return (self.space or "").upper().startswith("MNI")

    @property
    def slice_times(self) -> np.ndarray | None:
        """Seconds into the volume for each slice along `slice_axis`; None if corrected/unknown."""
        times = self.sidecar.get("SliceTiming")
        if not times or self.space is not None or self.sidecar.get("SliceTimingCorrected"):
            return None
        backwards = self.sidecar.get("SliceEncodingDirection", "k").endswith("-")
        return np.array(times[::-1] if backwards else times, dtype=float)

    @property
    def slice_axis(self) -> int:
        return "ijk".index(self.sidecar.get("SliceEncodingDirection", "k")[0])

    @property
    def start_time(self) -> float:
        """The moment, in seconds on the events' clock, that the first volume stands for."""
        if "StartTime" in self.sidecar:
            return float(self.sidecar["StartTime"])
        # The middle, to which fMRIPrep also shifted slices before it began to write StartTime.
        times = self.sidecar.get("SliceTiming")
        return (min(times) + max(times)) / 2 if times else self.tr / 2

    @property
    def frame_times(self) -> np.ndarray:
        """(volumes,) seconds on the events' clock."""
        return self.start_time + self.tr * np.arange(self.n_volumes)

    @property
    def missing_volumes(self) -> list[int]:
        """Volumes, from 0, that never arrived. Loading interpolates them; models should not."""
        return [i for i in self.sidecar.get("MissingVolumes", []) if 0 <= i < self.n_volumes]

    @property
    def files(self) -> list[Path]:
        """Every file that an analysis of this run may read."""
        others = (self.events_path, self.confounds_path, self.mask_path, self.t1)
        images = [path for path, _ in self.echoes] or [self.path]
        return images + [path for path in others if path]

    def load(self) -> tuple[np.ndarray, np.ndarray]:
        """Voxels (x, y, z, volumes) as float32, and the affine.

        Echoes are combined, missing volumes are interpolated, and a voxel that is ever NaN or
        infinite is zero throughout.
        """
        return self._read(None).T, self.affine

    def load_masked(self, mask: np.ndarray) -> np.ndarray:
        """(volumes, voxels) float32, equal to `load()[0][mask].T` and cheaper."""
        return self._read(mask)

    def _read(self, mask: np.ndarray | None) -> np.ndarray:
        """Values with time as the first axis."""

        def series(path: Path) -> np.ndarray:
            return self._mend(read_voxels(path).T if mask is None else read_voxels(path, mask))

        if not self.echoes:
            return series(self.path)
        # Weights of echo time × mean signal favour the echo with the most BOLD contrast.
        combined, total = np.zeros((), np.float32), np.zeros((), np.float32)
        for path, echo_time in self.echoes:
            values = series(path)
            weight = np.abs(values.mean(axis=0)) * np.float32(echo_time)
            combined, total = combined + weight * values, total + weight
        return combined / np.where(total > 0, total, np.float32(1))

    def _mend(self, values: np.ndarray) -> np.ndarray:
        present = np.setdiff1d(np.arange(len(values)), self.missing_volumes)
        if not present.size:
            raise UserError(f"{self.path}: every volume is listed in MissingVolumes.")
        with np.errstate(invalid="ignore", over="ignore"):
            for volume in self.missing_volumes:
                place = np.interp(volume, present, np.arange(present.size))
                before, after = present[int(place)], present[int(np.ceil(place))]
                share = place % 1
                values[volume] = (1 - share) * values[before] + share * values[after]
            broken = ~np.isfinite(values.sum(axis=0))
        if broken.size and broken.all():
            raise UserError(
                f"{self.path}: every voxel is NaN in some volume. If whole volumes were lost, "
                'list them (from 0) in the sidecar, as in "MissingVolumes": [17].'
            )
        values[:, broken] = 0
        return values

    def events(self, required: Sequence[str] = ()) -> pd.DataFrame:
        """The run's events, on the clock of its volumes; see `read_events`."""
        if self.events_path is None:
            raise UserError(
                f"{self.path.name} has no events file. Put {self.name.stem}_events.tsv in "
                f"{self.path.parent}, or keep derivatives in the raw data's derivatives folder."
            )
        table = read_events(self.events_path, required)
        for column in table.select_dtypes(float).columns.intersection(ONSET_COLUMNS):
            table[column] += self.events_delay
        return table

    def confounds(self) -> pd.DataFrame | None:
        """fMRIPrep-style confounds, one row a volume, with n/a as 0; None if there are none."""
        if self.confounds_path is None:
            return None
        try:
            table = pd.read_csv(self.confounds_path, sep="\t", dtype=float, encoding="utf-8-sig")
        except ValueError as error:
            raise UserError(f"{self.confounds_path} must hold numbers or n/a: {error}") from error
        if len(table) != self.n_volumes:
            raise UserError(
                f"{self.confounds_path} has {len(table)} rows, but {self.path.name} has "
                f"{self.n_volumes} volumes. If volumes were cut, cut the same rows."
            )
        return table.fillna(0.0)
