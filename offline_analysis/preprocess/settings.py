"""The choices that preprocessing offers."""

from dataclasses import dataclass

from voxcore.errors import UserError, suggest

SPACES = ("mni", "native")
FORMAT = 1  # of the files written; a new number makes earlier ones count as stale


@dataclass(frozen=True)
class Settings:
    space: str = "mni"  # or "native": the grid of the person's first run
    resolution: float = 4.0  # mm, in MNI space
    fwhm: float = 0.0  # mm
    discard: int | None = None  # leading volumes; None takes the sidecar's count or detects them
    slice_timing: bool = True
    use_t1: bool = True
    seed: int = 1
    max_displacement: float = 0.5  # mm between volumes, above which one is an outlier
    max_dvars: float = 1.5  # likewise, as a multiple of the run's median

    def __post_init__(self) -> None:
        if self.space not in SPACES:
            raise UserError(f"Can't preprocess into '{self.space}'. {suggest(self.space, SPACES)}")
        limits = {
            "resolution": (1, 16),
            "fwhm": (0, 30),
            "discard": (0, 1000),
            "seed": (1, 2**31 - 1),  # to ANTs, 0 means the clock
            "max_displacement": (0.01, 100),
            "max_dvars": (1, 100),
        }
        for name, (low, high) in limits.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                raise UserError(f"{name} is {value}, but must be between {low} and {high}.")
