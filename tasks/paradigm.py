"""The interface between an experiment and the presenter, the simulator and the analyses."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tasks.schedule import Options, Phase, Plan, Response, Row, Trial, in_sequence
from tasks.screens import Screen
from voxcore.preset import Preset

_COMMON_COLUMNS = {
    "onset": "When the screen flipped, from the start of the first stored volume.",
    "duration": "How long the event was scheduled to last, given the response.",
    "trial_type": "The condition of this event.",
    "event": "Which part of the trial this row is.",
    "trial": "The trial's number in this run or phase, from 1.",
    "planned_onset": "When the schedule called for the event.",
    "response": "The participant's answer on this trial.",
    "response_time": "From the screen that asks for the answer to the press.",
    "button": "The button that gave the answer.",
}
_IN_SECONDS = {"onset", "duration", "planned_onset", "response_time", "delay"}


@dataclass(frozen=True)
class Acquisition:
    """The published scan. The first `unsteady` stored volumes precede the first trial."""

    tr: float
    matrix: tuple[int, int, int]
    voxel_mm: tuple[float, float, float]
    echo_time: float
    flip_angle: float
    unsteady: int
    tesla: float = 3.0
    mni_mm: float = 4.0  # the grid on which people are compared


class Paradigm(ABC):
    """An experiment. List instances as `PARADIGMS` in a module of `tasks.paradigms`."""

    name: str
    title: str
    participants: int  # in the published study
    acquisition: Acquisition
    preset: Preset
    columns: Mapping[str, str]  # descriptions of its own events columns
    options: tuple[str, ...] = ()  # the fields of `Options` it reads beyond runs, trials and seed

    @abstractmethod
    def plan(
        self, subject: str, options: Options | None = None, answers: Mapping[str, str] | None = None
    ) -> Plan:
        """The participant's schedule. `answers` are their questionnaire's, by question id."""

    @abstractmethod
    def describe(self, trial: Trial, answer: str | None) -> dict[str, Row]:
        """The steps that are events, by name, each with its `trial_type` and derived columns."""

    def payout(
        self, subject: str, options: Options, runs: Mapping[int, Sequence[Row]]
    ) -> tuple[Screen, dict[str, Any]] | None:
        """A last page and its record, from every run's events as text. Most studies have none."""
        return None

    @property
    def task(self) -> str:
        """The BIDS task label."""
        return self.name.replace("-", "")

    def events(
        self,
        trial: Trial,
        response: Response | None = None,
        shown: Mapping[str, float] | None = None,
    ) -> list[Row]:
        """A trial's rows of the events table, in order of onset.

        `shown` holds the flip times of the steps shown so far; without it, all are on schedule.
        """
        answer, timeline = trial.answer(response), trial.timeline(response)
        rows = []
        for event, derived in self.describe(trial, answer).items():
            if shown is not None and event not in shown:
                continue
            planned, duration = timeline[event]
            values = {
                "onset": round(planned if shown is None else shown[event], 4),
                "duration": round(duration, 4) if math.isfinite(duration) else None,
                "event": event,
                "trial": trial.number,
                "planned_onset": round(planned, 4),
                "response": answer,
                "response_time": round(response.time, 4) if response else None,
                "button": response.button if response else None,
                **trial.facts,
                **derived,
            }
            rows.append({column: values.get(column) for column in self.column_names})
        return rows

    @property
    def column_names(self) -> list[str]:
        """The columns of the events table, in order."""
        return list({**_COMMON_COLUMNS, **self.columns})

    def column_sidecar(self) -> dict[str, dict[str, str]]:
        """The BIDS description of each column."""
        return {
            column: {"Description": text} | ({"Units": "s"} if column in _IN_SECONDS else {})
            for column, text in {**_COMMON_COLUMNS, **self.columns}.items()
        }

    def scanned(
        self, run: int, trials: Iterable[Trial], rest: Screen, tail: float = 0.0, **settings: Any
    ) -> Phase:
        """A run: the unsteady volumes, the trials end to end, then `tail` seconds of rest."""
        tr = self.acquisition.tr
        placed = in_sequence(trials, start=self.acquisition.unsteady * tr)
        volumes = math.ceil(round((placed[-1].end() + tail) / tr, 3))
        return Phase(f"run-{run}", placed, rest, run=run, volumes=volumes, **settings)
