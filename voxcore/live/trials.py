"""From events and a pipeline's history to one pattern a trial, as soon as its window has passed."""

import bisect
import heapq
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from voxcore.bids.events import match_labels
from voxcore.live.history import LONGEST_WINDOW, SPAN
from voxcore.live.pipeline import SLICE_PHASES, Pipeline, Quality
from voxcore.patterns import RESPONSE_LENGTH, trial_regressors, trial_windows, window_weights
from voxcore.preset import Preset

Row = Mapping[str, Any]

_MIN_COVERAGE = 0.3  # of a trial's window, by good volumes
# A GLM must see the response fall: so many s past the window, and at least so many past the onset.
_GLM_TAIL, _GLM_LENGTH = 4.0, 16.0


@dataclass(frozen=True)
class Trial:
    number: int  # of its event
    last_volume: int
    pattern: np.ndarray | None  # (points,); None if too little of its window was scanned
    spoilt: bool  # by motion or a spike


def cell_text(row: Row, column: str) -> str:
    """A cell as text, the same whether it came as 7 or 7.0; "" if it is missing."""
    value = row.get(column)
    return "" if value is None else f"{value:.15g}" if isinstance(value, float) else str(value)


def event_type(row: Row) -> str:
    return cell_text(row, "trial_type").casefold()


def label_of(row: Row, preset: Preset) -> int:
    """The event's place in the preset's classes, or -1."""
    return int(match_labels([row.get(preset.label_column)], preset.classes)[0])


def item_of(row: Row, preset: Preset) -> str:
    """The question that an event asks, or "" if the preset has none."""
    return cell_text(row, preset.item_column) if preset.item_column else ""


def background_types(rows: Iterable[Row], preset: Preset) -> frozenset[str]:
    """The kinds of event that never carry a class label, such as cues or rest."""
    kinds = [(event_type(row), label_of(row, preset) >= 0) for row in rows]
    labelled = {kind for kind, known in kinds if known}
    return frozenset({*preset.rare_types, *(kind for kind, _ in kinds)} - labelled)


class TrialCutter:
    """Every event is a trial, unless it is of a `background` type. Labels never shape a pattern.

    The patterns are the same whenever the events come, before or after their volumes. If one
    comes too late for that, or changes after use, `stale` says that the run must be done again.
    """

    def __init__(self, pipeline: Pipeline, preset: Preset, background: frozenset[str]) -> None:
        self.pipeline = pipeline
        self.preset = preset
        self.stale = False
        self._background = background
        self._events: dict[int, tuple[float, float, str]] = {}  # onset, duration, background type
        self._by_onset: list[tuple[float, int]] = []
        self._waiting: list[tuple[int, int]] = []  # a heap of last volume, event number
        self._cut: set[int] = set()
        self._fitted_until = -math.inf
        self._spoilt: list[int] = []

    def add_event(self, number: int, row: Row) -> None:
        """Take an event, or a newer version of one."""
        duration = row.get("duration") or 0.0
        kind = f"{event_type(row)} " if event_type(row) in self._background else ""
        event = (float(row["onset"]), duration if duration > 0 else 0.0, kind)
        if event == (before := self._events.get(number)):
            return
        if before is not None:
            self._by_onset.remove((before[0], number))
        changes_from = event[0]
        if before is not None and before[0] == event[0] and before[2] == kind:
            changes_from += min(before[1], event[1])
        self.stale |= number in self._cut or changes_from < self._fitted_until
        self._events[number] = event
        bisect.insort(self._by_onset, (event[0], number))
        if not kind:
            heapq.heappush(self._waiting, (self._last_volume(number), number))

    def add_volume(self, voxels: np.ndarray | None) -> Quality:
        quality = self.pipeline.add(voxels)
        if quality.spoilt:
            self._spoilt.append(self.pipeline.history.count - 1)
        return quality

    def due(self, events_known_until: float = math.inf, final: bool = False) -> Iterator[Trial]:
        """The trials whose volumes are all in; with `final`, all that began within the run.

        A GLM needs the events around a trial too, so waits until they are known (s).
        """
        history = self.pipeline.history
        ready = math.inf if final else history.count
        if self.preset.estimator == "glm" and not final:
            ready = min(ready, events_known_until / history.tr)
        while self._waiting and self._waiting[0][0] + 0.9 < ready:
            last, number = heapq.heappop(self._waiting)
            onset, _, kind = self._events[number]
            superseded = kind or number in self._cut or last != self._last_volume(number)
            if superseded or last < 0 or onset >= history.count * history.tr:
                continue
            self._cut.add(number)
            if history.holds(last := min(last, history.count - 1)):
                yield self._trial(number, last)
            else:
                self.stale = True

    def _window(self, number: int) -> tuple[float, float]:
        onset, duration, _ = self._events[number]
        (start,), (end,) = trial_windows(
            np.array([onset]), np.array([duration]), self.preset.window
        )
        return start, min(end, start + LONGEST_WINDOW)

    def _last_volume(self, number: int) -> int:
        end = self._window(number)[1]
        if self.preset.estimator == "glm":
            end = max(end + _GLM_TAIL, self._events[number][0] + _GLM_LENGTH)
        # A sliver of the next volume, as from a flip a frame late, is not worth a TR's wait.
        return math.ceil(end / self.pipeline.timing.tr - 0.1) - 1

    def _trial(self, number: int, last: int) -> Trial:
        history, tr = self.pipeline.history, self.pipeline.timing.tr
        start, end = self._window(number)
        volumes = history.usable(last)
        shifts = (0.5 - SLICE_PHASES) * tr
        shares = window_weights(start + shifts, end + shifts, tr, volumes)
        spoilt_from = bisect.bisect_left(self._spoilt, start // tr)
        spoilt = spoilt_from < bisect.bisect_left(self._spoilt, end / tr - 0.1)
        if shares[1].sum() < _MIN_COVERAGE:
            return Trial(number, last, None, spoilt)
        if self.preset.estimator == "glm":
            self._fitted_until = max(self._fitted_until, (last + 0.9) * tr)
            targets, others = self._responses(number, volumes, last)
        else:
            targets = shares * max(1.0, (end - start) / tr)
            # What a late slice sees after the window is still response, and no baseline.
            others = 10.0 * (volumes * tr >= (end + shifts)[:, None])[..., None]
        pattern = history.estimate(volumes, targets, others, self.pipeline.blend)
        return Trial(number, last, pattern, spoilt)

    def _responses(
        self, number: int, volumes: np.ndarray, last: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The trial's response (phases, volumes), and the rest by type (phases, volumes, types)."""
        tr = self.pipeline.timing.tr
        now = (last + 0.9) * tr
        first = bisect.bisect_left(self._by_onset, (now - SPAN - RESPONSE_LENGTH, 0))
        near = self._by_onset[first : bisect.bisect_left(self._by_onset, (now, 0))]
        numbers = [number, *(other for _, other in near if other != number)]
        onsets, durations, kinds = map(np.array, zip(*map(self._events.get, numbers), strict=True))
        times = (volumes + SLICE_PHASES[:, None]) * tr
        each = trial_regressors(onsets, np.minimum(durations, now - onsets), times.ravel())
        each = each.reshape(*times.shape, -1)
        membership = kinds[1:, None] == np.unique(kinds[1:])
        others = each[..., 1:] @ membership
        peak = trial_regressors(np.zeros(1), durations[:1], np.array([5.0 + durations[0] / 2]))
        return each[..., 0] / peak[0, 0], others / (others.max(axis=(0, 1), initial=0) + 1e-3)
