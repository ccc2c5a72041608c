"""What every format is read into: some slices of one volume, and the scan that they belong to."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

MAX_SLICES = 2048
MAX_ECHOES = 16


class Incomplete(Exception):
    """The file is not whole, or not yet."""


class Unwanted(Exception):
    """A sound file that is neither a functional run nor a T1. The text says what it is."""


class Refused(Exception):
    """A scan that can't be read without guessing. The text says why and what to do."""


@dataclass(frozen=True)
class Scan:
    """One acquisition. `key` and `person` hold raw identifiers, and leave only as keyed hashes."""

    key: str = field(repr=False)
    title: str  # for the log, like "Series 7"
    tr: float  # seconds
    slices: int | None = None  # in a whole volume
    echoes: int = 1
    volumes: int | None = None  # as promised
    first_number: int | None = 1  # of the run's first volume; None if only names tell
    multiband: int = 1
    anatomical: bool = False
    key_is_reused: bool = False  # the format has no series id, so the next run looks the same
    raw: bool = True  # not resampled, so where there was noise there can't be a blank slice
    person: str = field(default="", repr=False)
    sidecar: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        sound = 0 < self.echoes <= MAX_ECHOES and (
            self.slices is None or 0 < self.slices <= MAX_SLICES
        )
        if not (sound and 0 <= self.tr < math.inf):
            raise Refused(f"{self.title} states an impossible TR, or number of slices or echoes.")


@dataclass(frozen=True)
class Slab:
    """Parallel slices of one echo of one volume, in any order. Space is RAS+ mm."""

    scan: Scan
    number: int  # of the volume, as the scanner counts
    voxels: np.ndarray  # (x, y, slice)
    axes: np.ndarray  # (3, 3); columns are a step along x, along y, and towards later slices
    positions: np.ndarray  # (slice, 3), of each slice's first voxel
    clocks: np.ndarray | None = None  # (clock, slice) seconds from any origin; best clock first
    echo: int = 1
    echo_time: float = 0.0  # seconds; 0 if unknown

    def __post_init__(self) -> None:
        if not (np.isfinite(self.axes).all() and np.isfinite(self.positions).all()):
            raise Refused(f"{self.scan.title} has no valid orientation, and it is never guessed.")
        if self.voxels.ndim != 3 or not 0 < self.voxels.shape[2] <= MAX_SLICES:
            raise Incomplete
        if self.positions.shape != (self.voxels.shape[2], 3) or not self.voxels.size:
            raise Incomplete

    @classmethod
    def from_affine(
        cls, scan: Scan, number: int, voxels: np.ndarray, affine: np.ndarray, **rest: Any
    ) -> Self:
        positions = affine[:3, 3] + np.outer(np.arange(voxels.shape[2]), affine[:3, 2])
        return cls(scan, number, voxels, affine[:3, :3], positions, **rest)


_PLACEHOLDERS = ("anon", "unknown", "test", "phantom", "xx", "none", "noname", "deidentified")


def person_of(name: str, patient_id: str, birth_date: str, examination: str) -> str:
    """What tells this person from others: the examination, if the patient fields do not."""

    def tells(text: str) -> bool:
        letters = "".join(filter(str.isalnum, text)).lower()
        if any(digit in letters for digit in "123456789"):
            return True
        return bool(letters.strip("0")) and not letters.startswith(_PLACEHOLDERS)

    if tells(name) or tells(patient_id):
        return f"{name.rstrip('^ ')}|{patient_id}|{birth_date}".lower()
    return examination
