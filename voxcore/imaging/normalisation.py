"""The mapping between a person's millimetres and MNI's."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from nibabel.affines import apply_affine

from voxcore.imaging.sampling import resample


@dataclass(frozen=True, eq=False)
class Normalisation:
    """A smooth warp within MNI space, then a matrix. Points are (..., 3) in mm."""

    matrix: np.ndarray  # 4×4, from warped MNI space to the functional image's
    anatomy_matrix: np.ndarray  # the same, to the image that was registered: the T1 if any
    forward: np.ndarray  # (x, y, z, 3) mm, added to a point on its way out of MNI space
    backward: np.ndarray  # likewise on the way in
    grid: np.ndarray  # 4×4, the affine of those two fields
    similarity: float  # correlation of the registered image with its template, in the brain

    def to_native(self, points: np.ndarray) -> np.ndarray:
        """Where points of MNI space lie in the functional image's millimetres."""
        return apply_affine(self.matrix, self._displaced(points, self.forward))

    def to_anatomy(self, points: np.ndarray) -> np.ndarray:
        """Where points of MNI space lie in the T1's millimetres."""
        return apply_affine(self.anatomy_matrix, self._displaced(points, self.forward))

    def to_mni(self, points: np.ndarray) -> np.ndarray:
        """The inverse of `to_native`."""
        return self._displaced(apply_affine(np.linalg.inv(self.matrix), points), self.backward)

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {field.name: np.asarray(getattr(self, field.name)) for field in fields(self)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        values: dict = {field.name: arrays[field.name] for field in fields(cls)}
        values["similarity"] = float(values["similarity"])
        return cls(**values)

    def _displaced(self, points: np.ndarray, field: np.ndarray) -> np.ndarray:
        points = np.asarray(points, float)
        voxels = apply_affine(np.linalg.inv(self.grid), points.reshape(-1, 3))
        steps = [resample(field[..., axis], voxels, cubic=False) for axis in range(3)]
        return points + np.stack(steps, axis=-1).reshape(points.shape)
