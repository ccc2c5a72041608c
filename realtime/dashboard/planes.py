"""Three planes through the head, upright and with its left on the left, as bytes for a canvas."""

import base64
from typing import Any

import numpy as np
from nibabel.affines import apply_affine, voxel_sizes
from scipy.spatial import KDTree

from voxcore.imaging import resample
from voxcore.live.model import Model
from voxcore.live.pipeline import Pipeline, combine_echoes
from voxcore.live.space import Space

_PIXELS = 96
_WIDTH_MM = 200.0
_AXES = ((1, 2), (0, 2), (0, 1))  # rightward and upward: sagittal, coronal, axial
_STRONGEST = 97  # the percentile of weights from which the map is shown


class Planes:
    def __init__(self, space: Space, model: Model | None) -> None:
        self.shows = space, model
        steps = np.linspace(-_WIDTH_MM / 2, _WIDTH_MM / 2, _PIXELS)
        points = np.zeros((3, _PIXELS, _PIXELS, 3))
        for plane, (rightward, upward) in zip(points, _AXES, strict=True):
            plane[..., rightward], plane[..., upward] = steps, steps[::-1, None]
        points[0, ..., 0] = 8  # beside the fissure, where there is brain to see
        self._points = np.asfortranarray(points.reshape(-1, 3) + space.realigner.centre, np.float32)
        self._map = None if model is None else _text(self._weights(space, model))

    def draw(self, voxels: np.ndarray, pipeline: Pipeline) -> dict[str, Any]:
        """The volume as realigned, and the decoder's map: 128 is none, above it the first class."""
        volume = combine_echoes(voxels, pipeline.timing.echo_times)
        values = resample(volume, self._points, pipeline.to_voxels, cubic=False)
        places = apply_affine(pipeline.to_voxels, self._points)
        values[((places < -0.5) | (places > np.array(volume.shape) - 0.5)).any(axis=1)] = 0
        brightest = max(np.percentile(values[::7], 99.5), 1e-6)
        return {"pixels": _PIXELS, "image": _text(255 * values / brightest), "map": self._map}

    def _weights(self, space: Space, model: Model) -> np.ndarray:
        weights = model.classifier.weights[0]
        reach = voxel_sizes(space.grid.affine).max()
        _, nearest = KDTree(space.points).query(self._points, distance_upper_bound=reach)
        floor, top = np.percentile(np.abs(weights), [_STRONGEST, 99.8])
        shown = np.append(weights * (np.abs(weights) >= floor), 0)[nearest]
        return 128 + 127 * np.clip(shown / max(top, 1e-12), -1, 1)


def _text(values: np.ndarray) -> str:
    return base64.b64encode(np.clip(values, 0, 255).astype(np.uint8).tobytes()).decode()
