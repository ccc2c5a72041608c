"""What each study plants in the brain. A study with no module here gets `GenericEffects`."""

import numpy as np

from scanner_sim.effects.base import Effects
from scanner_sim.effects.faces import FaceEffects
from scanner_sim.effects.generic import GenericEffects
from scanner_sim.effects.honesty import HonestyEffects
from scanner_sim.effects.suitcase import SuitcaseEffects
from tasks.paradigm import Paradigm

_EFFECTS: dict[str, type[Effects]] = {
    "faces": FaceEffects,
    "faces-implicit": FaceEffects,
    "suitcase": SuitcaseEffects,
    "honesty-fast": HonestyEffects,
    "honesty-slow": HonestyEffects,
}


def effects_for(paradigm: Paradigm, rng: np.random.Generator) -> Effects:
    """One person's effects in a study."""
    return _EFFECTS.get(paradigm.name, GenericEffects)(paradigm, rng)
