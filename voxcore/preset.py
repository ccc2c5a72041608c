"""What to decode in a task, and how."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Preset:
    """A decoding question, put in terms of a run's events table.

    Rows whose `label_column` holds one of `classes` are the labelled trials. `window` is in
    seconds from each onset; None follows each event's duration and the haemodynamic delay.
    """

    classes: tuple[str, ...]
    label_column: str = "trial_type"
    window: tuple[float, float] | None = None
    estimator: Literal["mean", "glm"] = "mean"  # "glm" where responses to events overlap
    exclude: tuple[str, ...] = ()  # region groups that would give the answer away
    item_column: str | None = None  # names a question that may be asked more than once
    rare_types: tuple[str, ...] = ()  # events that are no trials, though training may not meet them
