"""Knowing against reckless, in those who saw the search risk first (Vilares et al. 2017)."""

from collections.abc import Iterator, Mapping

import numpy as np

from scanner_sim.activity import Burst, Site
from scanner_sim.effects.base import Effects
from tasks.schedule import Row


def _site(x: float, y: float, z: float, radius: float, level: float = 1.0) -> Site:
    return Site((x, y, z), radius, level, texture=0.4, grain_mm=10, spread=0.35)


_SOURCES = {
    "knowing": (
        _site(2, 42, 38, 10),  # dorsomedial prefrontal
        _site(2, 50, -10, 9),  # medial orbitofrontal
        _site(2, 26, 24, 8),  # anterior cingulate
        _site(2, -16, 38, 8),  # middle cingulate
        _site(-54, -48, 24, 10),  # temporoparietal junction
        _site(56, -46, 24, 10),
        _site(-35, 20, -2, 9),  # anterior insula
        _site(37, 20, -2, 9),
    ),
    "search": (_site(-26, -60, 52, 10), _site(28, -60, 52, 10)),  # superior parietal
    "choice": (
        _site(-12, 10, -2, 9),  # striatum
        _site(13, 10, -2, 9),
        _site(-42, 34, 24, 11, -1.0),  # lateral prefrontal, for declining
        _site(44, 34, 24, 11, -1.0),
    ),
}
_CERTAINTY = {1: 1.0, 2: 0.3}  # by the number of suitcases; 0 for more
# Sized so that 20 people give an unbiased AUC of about 0.8 without visual cortex.
_KNOWING, _SEARCH, _CHOICE = 0.133, 0.3, 0.6
_ANY_SUITCASES, _TRIAL_NOISE = 0.15, 0.1


class SuitcaseEffects(Effects):
    sources = _SOURCES
    gain_spread = 0.35
    tilt_degrees = 30.0

    def plant(self, rows: Mapping[str, Row], rng: np.random.Generator) -> Iterator[Burst]:
        shown, search, choice = rows["suitcases"], rows["search"], rows["choice"]
        noise = rng.normal(0, _TRIAL_NOISE, 2)
        certainty = _CERTAINTY.get(shown["suitcases"], 0.0) * (shown["order"] == "search-first")
        yield Burst("knowing", shown["onset"], 2.0, _ANY_SUITCASES + noise[0], _KNOWING * certainty)
        yield Burst("search", search["onset"], 2.0, 0.1 + noise[1], _SEARCH * search["search_risk"])
        carried = {"carry": 0.5, "decline": -0.5}.get(choice["response"], 0.0)
        yield Burst("choice", choice["onset"] - 0.5, 1.0, effect=_CHOICE * carried)

    def brightness(self, row: Row) -> float:
        if row["event"] == "suitcases":
            return 0.55 + 0.045 * row["suitcases"]  # a weak confound, in both groups
        return 0.8 + 0.03 * row["guards"] if row["event"] == "search" else 0.5
