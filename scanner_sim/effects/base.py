"""What every study's brain shares: it sees each screen and presses each button."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from scanner_sim.activity import Burst, Site, Sources
from tasks.paradigm import Paradigm
from tasks.schedule import FINGERS, LEFT, RIGHT, Response, Row, Trial

# These lie deep inside the atlas's visual and motor regions: a mask that leaves those out is
# then free of them even after smoothing, and a decoder within it is at chance with no effect.
_VISUAL = (
    Site((-13, -95, 11), 10, texture=0.3, scatter_mm=1),
    Site((17, -93, 13), 10, texture=0.3, scatter_mm=1),
)
_RIGHT_HAND = Site((-41, -22, 62), 6, texture=0.6, scatter_mm=0.5)
_LEFT_HAND = replace(_RIGHT_HAND, centre=(36, -24, 64))
_CONFOUNDS: Sources = {
    "visual": _VISUAL,
    f"button-{LEFT}": (_LEFT_HAND,),
    f"button-{RIGHT}": (_RIGHT_HAND,),
    **{f"button-{finger}": (_RIGHT_HAND,) for finger in FINGERS},
}


class Effects(ABC):
    """One person's neural activity in one study.

    Outside the visual and motor sources, only a burst's `effect` may depend on the condition,
    the answer or its time: that is what makes `--effect 0` a true null.
    """

    sources: Sources  # the study's own
    gain_spread = 0.2  # between people, of the logarithm of every effect
    tilt_degrees = 0.0  # of the slices in the published scan

    def __init__(self, paradigm: Paradigm, rng: np.random.Generator) -> None:
        self.paradigm = paradigm
        self.gain = float(rng.lognormal(-(self.gain_spread**2) / 2, self.gain_spread))

    @abstractmethod
    def plant(self, rows: Mapping[str, Row], rng: np.random.Generator) -> Iterator[Burst]:
        """The study's own activity in one trial, from its events rows by `event`."""

    def brightness(self, row: Row) -> float:
        """How strongly an event's screen drives visual cortex, in percent."""
        return 0.9

    @property
    def all_sources(self) -> Sources:
        return {**_CONFOUNDS, **self.sources}

    def bursts(
        self, trial: Trial, response: Response | None, rng: np.random.Generator
    ) -> Iterator[Burst]:
        """All the activity in one trial."""
        rows = {row["event"]: row for row in self.paradigm.events(trial, response)}
        for burst in self.plant(rows, rng):
            yield replace(burst, effect=self.gain * burst.effect)
        for row in rows.values():
            duration = max(row["duration"] or 0, 0.25)
            size = self.brightness(row) * rng.lognormal(0, 0.2) * min(1, (2 / duration) ** 0.5)
            yield Burst("visual", row["onset"], duration, size)
        if response:
            source = f"button-{response.button}"
            onset, size = trial.window_opens + response.time - 0.25, 2.5 * rng.lognormal(0, 0.2)
            yield Burst(source if source in _CONFOUNDS else f"button-{RIGHT}", onset, 0.5, size)
