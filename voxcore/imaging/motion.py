"""Rigid motion as matrices and as six parameters."""

import math
from collections.abc import Sequence

import numpy as np

MOTION_COLUMNS = ("trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z")
HEAD_RADIUS_MM = 50.0


def rigid_matrix(
    parameters: Sequence[float] | np.ndarray, centre: np.ndarray | None = None
) -> np.ndarray:
    """4×4 from shifts (mm) and right-handed turns (radians) about x, then y, then z.

    The turns are about `centre` (mm), by default the origin.
    """
    sx, sy, sz = map(math.sin, parameters[3:])
    cx, cy, cz = map(math.cos, parameters[3:])
    matrix = np.array(
        [
            [cy * cz, sx * sy * cz - cx * sz, cx * sy * cz + sx * sz, parameters[0]],
            [cy * sz, sx * sy * sz + cx * cz, cx * sy * sz - sx * cz, parameters[1]],
            [-sy, sx * cy, cx * cy, parameters[2]],
            [0.0, 0.0, 0.0, 1.0],
        ]
    )
    if centre is not None:
        matrix[:3, 3] += centre - matrix[:3, :3] @ centre
    return matrix


def motion_parameters(matrix: np.ndarray, centre: np.ndarray | None = None) -> np.ndarray:
    """The inverse of `rigid_matrix`: (6,) shifts in mm, then turns in radians."""
    shift = matrix[:3, 3] if centre is None else matrix[:3, :3] @ centre + matrix[:3, 3] - centre
    turns = (
        math.atan2(matrix[2, 1], matrix[2, 2]),
        math.atan2(-matrix[2, 0], math.hypot(matrix[2, 1], matrix[2, 2])),
        math.atan2(matrix[1, 0], matrix[0, 0]),
    )
    return np.array([*shift, *turns])


def in_millimetres(parameters: np.ndarray) -> np.ndarray:
    """(..., 6) parameters with each turn as its arc on the surface of the brain."""
    return parameters * np.array([1, 1, 1, *[HEAD_RADIUS_MM] * 3])


def framewise_displacement(parameters: np.ndarray) -> np.ndarray:
    """(volumes,) mm moved since the volume before (Power et al. 2012), from (volumes, 6)."""
    return np.abs(in_millimetres(np.diff(parameters, axis=0, prepend=parameters[:1]))).sum(axis=1)
