"""Fast operations on single volumes (x, y, z). They are quickest on Fortran-ordered arrays."""

from voxcore.imaging.masks import brain_mask
from voxcore.imaging.motion import framewise_displacement, motion_parameters, rigid_matrix
from voxcore.imaging.realign import Alignment, Realigner
from voxcore.imaging.sampling import resample
from voxcore.imaging.smoothing import Smoother

__all__ = [
    "Alignment",
    "Realigner",
    "Smoother",
    "brain_mask",
    "framewise_displacement",
    "motion_parameters",
    "resample",
    "rigid_matrix",
]
