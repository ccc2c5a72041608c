"""An effect for any paradigm: each class of its preset has a pattern in association cortex."""

from collections.abc import Iterator, Mapping

import numpy as np

from scanner_sim.activity import Burst, Site
from scanner_sim.effects.base import Effects
from tasks.paradigm import Paradigm
from tasks.schedule import Row
from voxcore import atlas

_CENTRES = (
    (-42, 30, 26),
    (44, 30, 26),
    (-44, -60, 42),
    (46, -58, 42),
    (-56, -40, 2),
    (56, -38, 2),
    (0, -58, 38),
    (0, 46, 24),
)
_EFFECT = 0.3
_TRIAL_NOISE = 0.12


class GenericEffects(Effects):
    def __init__(self, paradigm: Paradigm, rng: np.random.Generator) -> None:
        super().__init__(paradigm, rng)
        excluded = {
            atlas.region_names()[k - 1] for k in atlas.region_labels(paradigm.preset.exclude)
        }
        centres = [centre for centre in _CENTRES if atlas.name_at(centre) not in excluded]
        sites = tuple(Site(centre, 12, level=0, texture=1, grain_mm=9) for centre in centres)
        self.sources = {f"class-{label}": sites for label in paradigm.preset.classes}

    def plant(self, rows: Mapping[str, Row], rng: np.random.Generator) -> Iterator[Burst]:
        for row in rows.values():
            present = f"class-{row.get(self.paradigm.preset.label_column)}"
            if present in self.sources:
                duration = max(row["duration"] or 0, 1.0)
                scale = min(duration, 4) ** -0.8  # so that events and blocks peak alike
                for source in self.sources:
                    size, effect = rng.normal(0, _TRIAL_NOISE), _EFFECT * (source == present)
                    yield Burst(source, row["onset"], duration, scale * size, scale * effect)
