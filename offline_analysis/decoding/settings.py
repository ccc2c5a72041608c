"""Everything that decides a decoding result."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from voxcore.errors import UserError, suggest

Estimator = Literal["auto", "mean", "glm"]
LeaveOut = Literal["run", "session", "subject", "stretch"]
SphereClassifier = Literal["gnb", "logistic"]

MOST_PERMUTATIONS = 100_000


@dataclass(frozen=True)
class Settings:
    """The options of `voxloop decode`, under the same names. Times are in seconds."""

    classes: tuple[str, ...]
    label_column: str = "trial_type"
    task: tuple[str, ...] = ()
    subjects: tuple[str, ...] = ()
    where: tuple[str, ...] = ()  # conditions such as "correct=1" or "session=a,b"
    train: tuple[str, ...] = ()
    test: tuple[str, ...] = ()
    test_classes: tuple[str, ...] = ()
    item_column: str | None = None

    raw: Path | None = None
    space: str | None = None
    realign: bool = True
    window: tuple[float, float] | None = None
    estimator: Estimator = "auto"
    high_pass: float | None = None
    confounds: tuple[str, ...] | None = None  # None: head motion, if the design calls for it
    max_motion: float | None = None  # mm
    smooth: float = 0.0  # mm

    mask: Path | None = None
    resample_mask: bool = False
    exclude: tuple[str, ...] = ()
    regions: tuple[str, ...] = ()
    atlas: Path | None = None
    searchlight: bool = False
    radius: float = 2.0  # voxels
    sphere_classifier: SphereClassifier = "gnb"

    leave_out: LeaveOut = "run"
    C: tuple[float, ...] = (1.0,)  # several values of C or voxels are tuned in the training folds
    voxels: tuple[int, ...] = ()
    weighting: bool = True
    permutations: int = 1000
    seed: int = 0

    def __post_init__(self) -> None:
        for name, kind in _SEQUENCES.items():
            if (value := getattr(self, name)) is not None:
                values = [value] if isinstance(value, str | int | float) else value
                object.__setattr__(self, name, tuple(map(kind, values)))
        for name in ("raw", "mask", "atlas"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, Path(value).absolute())
                if not Path(value).exists():
                    raise UserError(f"--{name}: {value} does not exist.")
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise UserError(f"{name} cannot be '{value}'. {suggest(str(value), choices)}")
        for holds, rule in self._rules():
            if not holds:
                raise UserError(rule)

    def _rules(self) -> list[tuple[bool, str]]:
        classes, window = self.classes, self.window or (0, 1)
        return [
            (
                len(set(classes)) == len(classes) >= 2,
                f"--classes needs two or more different labels; got {' '.join(classes)}.",
            ),
            (
                len(set(self.test_classes)) == len(self.test_classes) in (0, len(classes)),
                "--test-classes needs one different label for each of --classes, in their order.",
            ),
            (
                len(window) == 2 and -60 <= window[0] < window[1] < math.inf,
                f"--window is START END in seconds from each onset, START first; got {window}.",
            ),
            (
                not (self.window and self.estimator == "glm"),
                "--window sets what is averaged, so it cannot go with --estimator glm.",
            ),
            (
                0 <= self.permutations <= MOST_PERMUTATIONS,
                f"--permutations must be from 0 to {MOST_PERMUTATIONS}.",
            ),
            (
                not self.searchlight or self.permutations <= MOST_PERMUTATIONS // 10,
                f"A searchlight takes at most {MOST_PERMUTATIONS // 10} --permutations.",
            ),
            (self.seed >= 0, "--seed must be 0 or more."),
            (bool(self.C) and all(0 < c < math.inf for c in self.C), "--C must be above 0."),
            (all(count > 0 for count in self.voxels), "--voxels must be 1 or more."),
            (0 <= self.smooth <= 30, "--smooth is a width in mm, from 0 to 30."),
            (0 <= self.radius <= 10, "--radius is in voxels, from 0 to 10."),
            (
                self.high_pass is None or self.high_pass >= 16,
                "--high-pass is the longest period kept, in seconds (not Hz): 16 or more.",
            ),
            (self.max_motion is None or self.max_motion > 0, "--max-motion must be above 0 mm."),
            (not (self.regions and self.atlas), "Give either --regions or --atlas, not both."),
        ]

    @property
    def across_people(self) -> bool:
        return self.leave_out == "subject"

    @property
    def crosses_conditions(self) -> bool:
        return bool(self.train or self.test or self.test_classes)


_TEXTS = ("classes", "task", "subjects", "where", "train", "test", "test_classes", "confounds")
_SEQUENCES: dict[str, type] = dict.fromkeys((*_TEXTS, "exclude", "regions"), str) | {
    "window": float,
    "C": float,
    "voxels": int,
}
_CHOICES = {
    "estimator": get_args(Estimator),
    "leave_out": get_args(LeaveOut),
    "sphere_classifier": get_args(SphereClassifier),
}
