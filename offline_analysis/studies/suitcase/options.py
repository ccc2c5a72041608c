"""The suitcase study's settings."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from offline_analysis.studies.frame import Options

Folds = Annotated[int, Field(ge=2)]


class SuitcaseOptions(Options):
    permutations: NonNegativeInt = 200
    repeats: PositiveInt = 40  # of the published cross-validation
    folds: Folds = 5
    l1_steps: PositiveInt = 20  # the published search tries α = 0, 1/steps, ..., 1
    outer_repeats: PositiveInt = 2  # of the unbiased cross-validation
    inner_folds: Folds = 4
    map_permutations: PositiveInt = 5000
    fwhm: NonNegativeFloat = 8.0  # mm; 0 for data that are already smoothed
    mask: Path | None = None  # in MNI space; only voxels inside it are used


# With 24 permutations the smallest p is 0.04, so a first look can still pass 0.05.
QUICK = {"permutations": 24, "repeats": 2, "outer_repeats": 1, "map_permutations": 500}
