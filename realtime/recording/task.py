"""What one run of a task has told the service."""

import math
from pathlib import Path
from typing import Any

from realtime.recording.journal import Frames, Journal, Notes
from voxcore.wire import Event, TaskEnd, TaskStart, Trigger, WireError

TaskMessage = TaskStart | Trigger | Event | TaskEnd


class TaskLog:
    """A task's events and triggers. Times of day are Unix seconds on the service's clock."""

    def __init__(self, folder: Path) -> None:
        self.stream = folder.name.removeprefix("task-")
        self.start: TaskStart | None = None
        self.zero = math.nan  # when its time zero was
        self.end: TaskEnd | None = None
        self.ended_at = math.inf
        self.rows: dict[int, dict[str, Any]] = {}
        self.changes: list[int] = []  # event numbers, in the order they came or were revised
        self.triggers: dict[int, float] = {}
        self.last_trigger = -1
        self.notes = Notes(folder / "notes.json")
        self.journal = Journal(folder / "journal")
        for _, message, when in self.journal.recover():
            assert isinstance(message, TaskMessage)
            self._apply(message, when)

    def add(self, message: TaskMessage, frames: Frames, when: float) -> None:
        """Record a message, unless it repeats what is known."""
        match message:
            case TaskStart():
                known = self.start is not None
            case _ if self.start is None:
                raise WireError(f"Task {self.stream} is unknown: send its task_start first.")
            case Event():
                known = self.rows.get(message.number) == message.row
            case Trigger():
                known = message.index in self.triggers
            case TaskEnd():
                known = self.end is not None and message.missed in (0, self.end.missed)
        if not known:
            self.journal.append(frames, when)
            self._apply(message, when)

    def _apply(self, message: TaskMessage, when: float) -> None:
        match message:
            case TaskStart():
                self.start, self.zero = message, when - message.age
            case Event():
                self.rows[message.number] = message.row
                self.changes.append(message.number)
            case Trigger():
                self.triggers[message.index] = message.onset
                self.last_trigger = max(self.last_trigger, message.index)
            case TaskEnd():
                self.end, self.ended_at = message, min(self.ended_at, when)

    @property
    def sidecar(self) -> dict[str, Any]:
        return self.start.sidecar if self.start else {}

    @property
    def speed(self) -> float:
        """How many times faster than life a rehearsal runs."""
        speed = self.sidecar.get("Speed")
        return speed if isinstance(speed, int | float) and 1e-3 < speed < 1e6 else 1.0

    @property
    def known_until(self) -> float:
        """Seconds up to which all events are in: a task sends them before any later trigger."""
        if self.end is not None or not self.triggers:
            return math.inf
        return self.triggers.get(self.last_trigger, -math.inf)
