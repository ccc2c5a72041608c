"""A trained model, and its file: a zip of NumPy arrays and one JSON text. See docs/formats.md."""

import json
import zipfile
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from voxcore.errors import UserError
from voxcore.files import atomic_file
from voxcore.live.classifier import Classifier
from voxcore.live.space import Grid, Space
from voxcore.preset import Preset

FORMAT_VERSION = 1
ITEM_FOLDS = 5
_MAX_BYTES = 1 << 30


def item_fold(item: str) -> int:
    return zlib.crc32(item.encode()) % ITEM_FOLDS


@dataclass(frozen=True, eq=False)
class Model:
    """A decoder for one participant, laid on their head, or for anyone, in MNI space.

    For each fold of the questions seen in training, `blind` has a classifier that saw none of it.
    """

    preset: Preset
    grid: Grid
    classifier: Classifier
    space: Space | None = None  # None in MNI space
    participant: str | None = None  # likewise
    background: frozenset[str] = frozenset()  # the event types that are not trials
    items: frozenset[str] = frozenset()
    blind: dict[int, Classifier] = field(default_factory=dict)
    about: dict[str, Any] = field(default_factory=dict)  # what it was trained on, and how well

    def classifier_for(self, item: str) -> Classifier | None:
        """One that has never seen this question; None if too few other trials were left."""
        return self.blind.get(item_fold(item)) if item in self.items else self.classifier

    def save(self, path: Path) -> None:
        classifiers = [self.classifier, *self.blind.values()]
        description = {
            "format": "voxloop model",
            "version": FORMAT_VERSION,
            "participant": self.participant,
            "preset": asdict(self.preset),
            "fwhm": self.grid.fwhm,
            "background": sorted(self.background),
            "items": sorted(self.items),
            "blind_folds": list(self.blind),
            "about": self.about,
        }
        arrays: dict[str, Any] = {
            "description": np.frombuffer(json.dumps(description).encode(), np.uint8),
            "mask": self.grid.mask,
            "grid_affine": self.grid.affine,
            "weights": np.stack([each.weights for each in classifiers]),
            "intercepts": np.stack([each.intercepts for each in classifiers]),
            "thresholds": np.array([each.threshold for each in classifiers]),
        }
        if (space := self.space) is not None:
            arrays |= {"reference": space.reference, "affine": space.affine, "points": space.points}
        with atomic_file(path, sync=True) as file:
            np.savez(file, allow_pickle=False, **arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        if not path.is_file():
            raise UserError(f"There is no model file {path}. Make one with `voxloop train`.")
        try:
            with zipfile.ZipFile(path) as archive:
                if sum(entry.file_size for entry in archive.infolist()) > _MAX_BYTES:
                    raise UserError(f"{path} holds over 1 GB, the limit for a model.")
            with np.load(path, allow_pickle=False) as arrays:
                description = json.loads(arrays["description"].tobytes())
                if description["version"] != FORMAT_VERSION:
                    raise UserError(
                        f"{path} is a model of format {description['version']}, and this voxloop "
                        f"reads format {FORMAT_VERSION}. Upgrade voxloop."
                    )
                return cls._from_parts(description, dict(arrays))
        except UserError:
            raise
        except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, TypeError, EOFError):
            raise UserError(
                f"{path} is not a voxloop model, or is damaged. Copy it again, or make one with "
                "`voxloop train`."
            ) from None

    @classmethod
    def _from_parts(cls, description: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        fields = description["preset"].items()
        preset = Preset(**{k: tuple(v) if isinstance(v, list) else v for k, v in fields})  # type: ignore[arg-type]
        personal = "reference" in arrays
        grid = Grid(arrays["mask"], arrays["grid_affine"], description["fwhm"], not personal)
        if arrays["weights"].shape[1:] != (len(preset.classes), grid.mask.sum()):
            raise ValueError("the weights don't fit the mask")
        parts = zip(
            arrays["weights"], arrays["intercepts"], arrays["thresholds"].tolist(), strict=True
        )
        classifier, *blind = (Classifier(*each) for each in parts)
        space = (
            Space(grid, arrays["reference"], arrays["affine"], arrays["points"])
            if personal
            else None
        )
        return cls(
            preset,
            grid,
            classifier,
            space,
            description["participant"],
            frozenset(description["background"]),
            frozenset(description["items"]),
            dict(zip(description["blind_folds"], blind, strict=True)),
            description["about"],
        )
