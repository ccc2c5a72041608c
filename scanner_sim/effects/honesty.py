"""The true yes or no, as a fine pattern that is the same under either intention.

It lies in the nine regions of Yang et al. (2014) that precede the overt response. It has no mean,
so only a multivariate analysis finds it.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from scanner_sim.activity import Burst, Site
from scanner_sim.effects.base import Effects
from tasks.schedule import Row
from voxcore.honesty_regions import THOUGHT_REGIONS, THOUGHT_TIMES

# By the time at which the paper decodes a region: when its activity starts after the question
# (s), and how much later than usual its blood responds.
_TIMING = {2: (0.0, -1.2), 4: (0.0, -0.2), 6: (1.6, 0.2)}
_SOURCES = {
    **{
        f"thought-{time}s": tuple(
            Site(
                tuple(region.peak),
                region.radius + 2,
                level=0,
                texture=1,
                shared=0.1,
                grain_mm=4,
                scatter_mm=1,
                lag_s=_TIMING[time][1],
            )
            for region in THOUGHT_REGIONS
            if region.time == time
        )
        for time in THOUGHT_TIMES
    },
    "reading": (Site((-44, -58, -14), 9), Site((-56, -14, -10), 10)),
    "lying": (Site((0, 14, 48), 9), Site((34, 46, 26), 10), Site((36, 22, -4), 8)),
}
# For each study: half the difference between yes and no in the regions of each time, its spread
# between trials, and for how many seconds the thought is held. The slow study looks no later than
# 6 s, so its late regions need more. These give about the paper's accuracies by its own methods.
_THOUGHT = {
    "honesty-fast": ({2: 0.13, 4: 0.11, 6: 0.105}, 0.15, 1.5),
    "honesty-slow": ({2: 0.04, 4: 0.06, 6: 0.095}, 0.12, 4.0),
}


class HonestyEffects(Effects):
    sources = _SOURCES

    def plant(self, rows: Mapping[str, Row], rng: np.random.Generator) -> Iterator[Burst]:
        cue, question = rows["cue"], rows["question"]
        effects, spread, duration = _THOUGHT[self.paradigm.name]
        sign = 1 if question["truth"] == "yes" else -1
        for time, (delay, _) in _TIMING.items():
            onset, noise = question["onset"] + delay, rng.normal(0, spread)
            yield Burst(f"thought-{time}s", onset, duration, noise, sign * effects[time])
        yield Burst("reading", question["onset"], 2.5, rng.normal(0.3, 0.08))
        lying = cue["intention"] == "dishonest"
        yield Burst("lying", cue["onset"], 4.0, rng.normal(0.08, 0.04), 0.06 * lying)
