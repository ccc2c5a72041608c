"""Finding the brain in a functional image."""

import numpy as np
from scipy import ndimage

THIN = 6  # an axis with fewer voxels than this is treated as a single plane


def brain_mask(image: np.ndarray) -> np.ndarray:
    """Boolean (x, y, z): the brain in an EPI volume, whether or not its background was zeroed."""
    image = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    head = image > max(image.mean() / 2, 0)
    if not head.any():
        return head
    bright = image > 0.45 * np.median(image[image > image[head].mean() / 2])
    neighbours = ndimage.generate_binary_structure(3, 1)
    neighbours = neighbours[tuple(slice(None) if n >= THIN else slice(1, 2) for n in image.shape)]
    # Eroding first cuts the thin bridges to scalp and eyes.
    pieces, count = ndimage.label(ndimage.binary_erosion(bright, neighbours, 2, border_value=1))
    if count == 0:
        return bright
    sizes = np.bincount(pieces.ravel())
    sizes[0] = 0
    core = (sizes >= 0.2 * sizes.max())[pieces]
    brain = ndimage.binary_dilation(core, neighbours, 3, mask=bright)
    return ndimage.binary_fill_holes(brain, neighbours)
