"""A participant's schedule: phases made of trials made of steps. All times are in seconds."""

import math
import random
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from tasks.screens import Screen, message
from voxcore.errors import UserError, suggest

Item = TypeVar("Item")
Row = dict[str, Any]  # one line of an events table; None is written as n/a

# Buttons are named by role. The site file says which key or byte each one sends.
FINGERS = ("1", "2", "3", "4", "5")
LEFT, RIGHT, SPACE = "left", "right", "space"


class Options(BaseModel):
    """Departures from the published design. Each paradigm reads those that apply to it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    runs: int | None = Field(default=None, ge=1, le=100)
    trials: int | None = Field(default=None, ge=1, le=1000)  # in each run
    seed: int = 0
    faces: Path | None = None  # a folder or its table; None draws placeholders
    questions: Path | None = None  # None uses the bundled bank
    language: Literal["en", "zh"] = "en"
    repeats: int | None = Field(default=None, ge=1, le=100)  # showings of each question
    order: Literal["contraband-first", "search-first"] | None = None  # None alternates
    continuous: bool = False  # the suitcase runs are joined into one
    self_paced: bool = False  # a quick suitcase choice brings the next trial forward


@dataclass(frozen=True)
class Response:
    """A press of one of a trial's `choices`, `time` after its response window opened."""

    button: str
    time: float


@dataclass(frozen=True)
class Step:
    """One screen of a trial. `by_answer` replaces the screen once that answer has been given."""

    name: str
    duration: float
    screen: Screen
    until_response: bool = False
    by_answer: Mapping[str, Screen] = field(default_factory=dict)


@dataclass(frozen=True)
class Trial:
    """Steps shown one after another. The last stays up until the next trial begins.

    `choices` maps each button to the answer it gives. The first such press counts, from the
    start of the step `respond_at` and for `window` seconds. `facts` are the design's variables.
    """

    steps: tuple[Step, ...]
    facts: Mapping[str, Any]
    choices: Mapping[str, str]
    respond_at: str
    window: float
    number: int = 0  # from 1 in each phase
    onset: float = 0.0

    def timeline(self, response: Response | None = None) -> dict[str, tuple[float, float]]:
        """The onset in the run and the duration of each step, by name."""
        times, onset = {}, self.onset
        for step in self.steps:
            duration = response.time if response and step.until_response else step.duration
            times[step.name] = (onset, duration)
            onset += duration
        return times

    def end(self, response: Response | None = None) -> float:
        """When the last step has had its time."""
        return sum(self.timeline(response)[self.steps[-1].name])

    @property
    def window_opens(self) -> float:
        """The time in the run from which `Response.time` counts."""
        return self.timeline()[self.respond_at][0]

    def answer(self, response: Response | None) -> str | None:
        """What a response means on this trial."""
        return self.choices[response.button] if response else None

    def respond(self, answer: str, time: float) -> Response:
        """The response that gives `answer`."""
        return Response({given: button for button, given in self.choices.items()}[answer], time)


@dataclass(frozen=True)
class Phase:
    """A scanner run (`run` counts from 1), or a stretch of the experiment without scanning.

    In a `self_paced` phase each trial starts when the one before ends, whatever its onset.
    `pauses` are pages shown before the trials with those numbers.
    """

    name: str
    trials: tuple[Trial, ...]
    rest: Screen  # before the first trial and after the last
    instructions: tuple[Screen, ...] = ()
    run: int | None = None
    volumes: int = 0  # stored volumes, the unsteady first ones among them
    self_paced: bool = False
    pauses: Mapping[int, Screen] = field(default_factory=dict)
    practice: bool = False
    closing: Screen | None = None  # stays up afterwards, in place of `rest`


@dataclass(frozen=True)
class Plan:
    """Everything that one participant does, in order.

    `traits` are the participant's counterbalancing, as columns of participants.tsv.
    `notes` tell the operator how the plan departs from the published one.
    """

    phases: tuple[Phase, ...]
    traits: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def runs(self) -> list[Phase]:
        """The phases that are scanned."""
        return [phase for phase in self.phases if phase.run]

    def run(self, number: int) -> Phase:
        """A scanner run, counting from 1."""
        if not self.runs:
            raise UserError(f"there are no runs yet. {' '.join(self.notes)}")
        if not 1 <= number <= len(self.runs):
            raise UserError(f"there is no run {number}: this design has 1 to {len(self.runs)}.")
        return self.runs[number - 1]

    def phase(self, name: str) -> Phase:
        """The phase with this name."""
        phases = {phase.name: phase for phase in self.phases}
        if name.lower() not in phases:
            raise UserError(f"there is no phase '{name}'. {suggest(name, phases)}")
        return phases[name.lower()]


def in_sequence(trials: Iterable[Trial], start: float = 0.0) -> tuple[Trial, ...]:
    """Number trials and lay them end to end. One that waits for ever is given no time."""
    placed = []
    for number, trial in enumerate(trials, 1):
        placed.append(replace(trial, number=number, onset=round(start, 6)))
        if math.isfinite(end := placed[-1].end()):
            start = end
    return tuple(placed)


def unscanned(name: str, trials: Iterable[Trial], rest: Screen, **settings: Any) -> Phase:
    """A phase that needs no scanner and moves at the participant's pace."""
    settings.setdefault("closing", message("Please wait for the experimenter.", rest.background))
    return Phase(name, in_sequence(trials, start=1.0), rest, self_paced=True, **settings)


def participant_number(subject: str) -> int:
    """The number that counterbalancing goes by: the label's last digits, or else its checksum."""
    digits = re.findall(r"\d+", subject)
    return int(digits[-1]) if digits else zlib.crc32(subject.encode())


class Dice:
    """Random choices fixed by a few keys, and the same on every computer.

    Only `random.random` is used: Python promises its sequence across versions, which neither
    `random.shuffle` nor NumPy's generators do.
    """

    def __init__(self, *keys: object) -> None:
        self.uniform = random.Random("/".join(map(str, keys))).random

    def shuffled(self, items: Iterable[Item]) -> list[Item]:
        """The items in a random order."""
        return sorted(items, key=lambda _: self.uniform())

    def pick(self, items: Sequence[Item]) -> Item:
        """One of the items."""
        return items[int(self.uniform() * len(items))]
