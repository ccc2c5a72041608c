"""One acquisition: its volumes in a journal, and the BIDS images made from them."""

from array import array
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from realtime.recording.journal import Frames, Journal, Notes
from realtime.recording.task import TaskLog
from voxcore.bids.images import open_image
from voxcore.bids.names import ONSET_COLUMNS, RunName
from voxcore.bids.write import FORMAT_VERSION, sidecar_path, write_json, write_nifti
from voxcore.files import patiently
from voxcore.wire import RunEnd, Series, Volume, WireError, encode, fills_in

_LONGEST_GAP = 5000  # volumes


class Scan:
    """Volumes may come in any order, and again. Times of day are Unix seconds.

    Once `seal` has deleted the journal, the BIDS image is the only copy; a straggler that comes
    after that has the journal made again from the image.
    """

    def __init__(self, root: Path, folder: Path) -> None:
        self.root, self.folder = root, folder
        self.stream = folder.name.removeprefix("scan-")
        self.task: TaskLog | None = None
        self.first: Volume | None = None  # the first to arrive, whose series stands for all
        self.first_at = self.last_at = 0.0  # when the first and the latest volumes were complete
        self.heard_at = 0.0  # when it or its task last sent something new
        self.end: RunEnd | None = None
        self.refilled: list[int] = []  # volumes that came unfinished, and were then replaced
        self._filled: list[int] = []  # each volume's voxels that are not 0; -1 for a gap
        self._content = 0  # grows with each new or refilled volume
        self._offsets = array("q")  # into the journal; -1 for a gap
        self._dtypes: set[np.dtype] = set()
        self._newest: Volume | None = None
        self.notes = Notes(folder / "notes.json")
        if "sealed" in self.notes:
            (folder / "journal").unlink(missing_ok=True)
        self.journal = Journal(folder / "journal")
        if "sealed" in self.notes:
            self._unseal()
        else:
            for offset, message, when in self.journal.recover():
                assert isinstance(message, Volume | RunEnd)
                self._apply(message, offset, when)

    @property
    def series(self) -> Series:
        assert self.first is not None
        return self.first.series

    @property
    def name(self) -> RunName | None:
        """What it is recorded as, once that is settled."""
        return RunName(**self.notes["name"]) if "name" in self.notes else None

    @property
    def highest(self) -> int:
        return len(self._offsets) - 1

    @property
    def length(self) -> int:
        """The number of volumes, gaps included."""
        acquired = (self.end and self.end.volumes) or 0
        return min(max(acquired, len(self._offsets)), len(self._offsets) + _LONGEST_GAP)

    @property
    def missing(self) -> list[int]:
        return [index for index in range(self.length) if not self.has(index)]

    @property
    def revision(self) -> list[Any]:
        """Changes whenever there is something new to write."""
        return [self._content, self.length, bool(self.end), self.task and self.task.journal.size]

    @property
    def late(self) -> int:
        """How many volumes began before its task's time zero."""
        return self.notes.get("task_began_at_volume", 0)

    @property
    def task_delay(self) -> float:
        """The seconds to add to its task's times."""
        return self.late * self.series.tr

    def has(self, index: int) -> bool:
        return index < len(self._offsets) and self._offsets[index] >= 0

    def voxels(self, index: int) -> np.ndarray | None:
        if self._newest is not None and self._newest.index == index:
            return self._newest.voxels
        if not self.has(index):
            return None
        volume = self.journal.read(self._offsets[index])
        assert isinstance(volume, Volume)
        return volume.voxels

    def event(self, number: int) -> dict[str, Any]:
        """One of its task's events, on the clock of the volumes."""
        assert self.task is not None
        row = self.task.rows[number]
        if not self.late:
            return row
        timed = [column for column in ONSET_COLUMNS if isinstance(row.get(column), int | float)]
        return row | {column: row[column] + self.task_delay for column in timed}

    def path(self, suffix: str) -> Path:
        assert self.name is not None
        return self.name.path(self.root, suffix)

    def add(self, message: Volume | RunEnd, frames: Frames, when: float) -> bool:
        """Record a message; False if it repeats what is known."""
        if isinstance(message, RunEnd):
            if message == self.end:
                return False
        elif self.first is not None and message.voxels.shape != self.first.voxels.shape:
            raise WireError(
                f"Volume {message.index} has shape {message.voxels.shape}, but its run has "
                f"{self.first.voxels.shape}. Send another series as another stream."
            )
        elif self.has(message.index) and not self._refills(message):
            return False
        elif message.index > self.highest + _LONGEST_GAP:
            raise WireError(f"Volume {message.index} would leave a gap of over {_LONGEST_GAP}.")
        self._apply(message, self.journal.append(frames, when), when)
        return True

    def _refills(self, volume: Volume) -> bool:
        if np.count_nonzero(volume.voxels) <= self._filled[volume.index]:
            return False
        stored = self.voxels(volume.index)
        return stored is not None and fills_in(volume.voxels, stored)

    def _apply(self, message: Volume | RunEnd, offset: int, when: float) -> None:
        self.heard_at = when
        if isinstance(message, RunEnd):
            self.end = message
            return
        if self.first is None:
            self.first, self.first_at = message, when - message.age
        if self.end is not None and message.index >= self.length and self.end.volumes is not None:
            self.end = None  # the export had only stalled
        if self.has(index := message.index):
            self.refilled.append(index)
        else:
            self.last_at = max(self.last_at, when - message.age)
        gap = [-1] * (index - self.highest)
        self._offsets.extend(gap)
        self._filled.extend(gap)
        filled = int(np.count_nonzero(message.voxels))
        self._content += filled - self._filled[index]
        self._offsets[index], self._filled[index] = offset, filled
        self._dtypes.add(message.voxels.dtype)
        self._newest = message

    def rename(self, name: RunName) -> None:
        """Record it under another name. The journal still holds all that the old files did."""
        old = [self.root / file for file in self.notes.get("files", [])]
        self.notes.update(name=asdict(name), files=[], images=None, written=None)
        for path in old:
            self.notes.sync()
            with suppress(FileNotFoundError):
                patiently(path.unlink)

    def own(self, path: Path) -> Path | None:
        """The path, if this scan may write there: it is free, or holds this scan's own file."""
        files, relative = self.notes.get("files", []), path.relative_to(self.root).as_posix()
        if relative not in files:
            if path.exists():
                return None
            self.notes.keep(files=[*files, relative])
        return path

    def image_paths(self, name: RunName) -> list[Path]:
        assert self.first is not None
        echoes = self.first.voxels.shape[3] if self.first.voxels.ndim == 4 else 1
        if echoes == 1:
            return [name.path(self.root, "bold.nii.gz")]
        return [name.path(self.root, f"echo-{k + 1}_bold.nii.gz") for k in range(echoes)]

    def write_images(self) -> None:
        """Write the run as received, with zeros for a gap, and a file for each echo."""
        assert self.first is not None and self.name is not None
        shape, dtype = self.first.voxels.shape[:3], np.result_type(*self._dtypes)
        content = [self._content, self.length]

        def echo_of(index: int, echo: int) -> np.ndarray:
            voxels = self.voxels(index)
            return np.zeros(shape) if voxels is None else voxels.reshape(*shape, -1)[..., echo]

        for echo, path in enumerate(self.image_paths(self.name)):
            if not (self.own(path) and self.own(sidecar_path(path))):
                raise FileExistsError(f"{path} was put there by another program; move it away")
            write_json(sidecar_path(path), self._sidecar(echo))
            if self.notes.get("images") != content:
                volumes = (echo_of(index, echo) for index in range(self.length))
                affine, tr = np.array(self.series.affine), self.series.tr
                write_nifti(path, volumes, (*shape, self.length), dtype, affine, tr, sync=True)
        self.notes.keep(images=content)

    def _sidecar(self, echo: int) -> dict[str, Any]:
        assert self.name is not None
        series, task = self.series, self.task
        ends = [self.end] if task is None or task.end is None else [self.end, task.end]
        sidecar = {
            **series.sidecar,
            "TaskName": self.name.task,
            "RepetitionTime": series.tr,
            "SliceTiming": series.slice_times,
            "EchoTime": next(
                iter((series.echo_times or ())[echo:]), series.sidecar.get("EchoTime")
            ),
            "MissingVolumes": self.missing,
            "TaskStartedAt": self.task_delay or None,
            "Completed": all(end is not None and not end.aborted for end in ends),
            "Simulated": series.simulated or None,
            "VoxloopFormatVersion": FORMAT_VERSION,
        }
        return {key: value for key, value in sidecar.items() if value is not None}

    def seal(self) -> None:
        """Delete the journal of a run whose files are up to date."""
        assert self.first is not None
        self.notes.keep(
            sealed={
                "series": self.series.model_dump(mode="json"),
                "end": self.end and self.end.model_dump(mode="json"),
                "filled": self._filled,
                "first": self.first.index,
                "times": [self.first_at, self.last_at],
            }
        )
        self.journal.close()
        with suppress(PermissionError):  # Windows, while another program reads it
            self.journal.path.unlink()

    def _unseal(self) -> None:
        assert self.name is not None
        sealed = self.notes["sealed"]
        paths = [self.root / file for file in self.notes["files"] if file.endswith("_bold.nii.gz")]
        echoes = [np.asarray(open_image(path).dataobj) for path in paths]
        series = Series(**sealed["series"])
        present = [index for index, filled in enumerate(sealed["filled"]) if filled >= 0]
        for index in dict.fromkeys([sealed["first"], *present]):
            voxels = np.stack([echo[..., index] for echo in echoes], axis=-1)
            voxels = voxels if len(echoes) > 1 else voxels[..., 0]
            volume = Volume(stream=self.stream, index=index, series=series, voxels=voxels)
            self.add(volume, encode(volume), sealed["times"][self.first is not None])
        if sealed["end"]:
            end = RunEnd(**sealed["end"])
            self.add(end, encode(end), sealed["times"][1])
        self.journal.sync()
        del self.notes["sealed"]
        self.notes.keep()
