"""Running antsRegistration in a process of its own, on images that share one RAS+ grid.

ITK holds the GIL, gives the same answer twice only on one thread, and can abort. None of that
may reach a caller that is recording a scan.
"""

import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import nibabel as nib
import numpy as np

from voxcore.errors import UserError
from voxcore.extras import how_to_install

_LONGEST_SECONDS = 1800
_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])  # ITK's axes point left and back where NIfTI's don't
# Importing the package takes seconds, for plots and statistics, so try its compiled part alone.
_PROGRAM = """
import importlib.util, sys
sys.modules["ants"] = importlib.util.module_from_spec(importlib.util.find_spec("ants"))
try:
    import ants.lib as lib
except ImportError:
    del sys.modules["ants"]
    from ants import lib
sys.exit(lib.antsRegistration(sys.argv[1:]))
"""


class RegistrationError(UserError):
    """Two images could not be brought into register."""


class NoOverlap(RegistrationError):
    """The search led one image out of the other."""


def require_ants() -> None:
    if importlib.util.find_spec("ants") is None:
        raise UserError(
            "Registration to MNI space needs ANTs, which is not installed. "
            + how_to_install("analysis")
        )


def run_ants(
    images: Mapping[str, np.ndarray], affine: np.ndarray, stages: Sequence[str], seed: int
) -> np.ndarray:
    """Run `stages`, which call each image NAME.nii, and return what they found, in RAS mm.

    Linear stages give one 4×4, from a point of the fixed image to its match in the moving one.
    SyN gives displacements (x, y, z, 3) in the same direction.
    """
    require_ants()
    with tempfile.TemporaryDirectory(prefix="voxloop-") as name:
        folder = Path(name)
        for label, values in images.items():
            image = nib.Nifti1Image(values.astype(np.float32), affine)
            image.set_qform(affine, "scanner")
            nib.save(image, folder / f"{label}.nii")
        arguments = f"-d 3 --float 1 -z 1 -u 0 -v 1 -o out --random-seed {seed} {' '.join(stages)}"
        try:
            done = subprocess.run(
                [sys.executable, "-c", _PROGRAM, *arguments.split()],
                cwd=folder,
                env=os.environ | {"ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_LONGEST_SECONDS,
            )
        except subprocess.TimeoutExpired as error:
            raise RegistrationError(f"ANTs gave no answer in {_LONGEST_SECONDS} s.") from error
        if done.returncode:
            said = " ".join((done.stdout + done.stderr).decode(errors="replace").split())
            raise (NoOverlap if "outside moving image" in said else RegistrationError)(
                f"ANTs stopped with code {done.returncode}. Check that the image shows a whole "
                f"head and that its orientation and voxel size are right. {said[-300:]}"
            )
        if (linear := folder / "out0GenericAffine.mat").exists():
            return _read_matrix(linear)
        return _read_field(folder / "out0Warp.nii.gz")


def _read_matrix(path: Path) -> np.ndarray:
    from scipy.io import loadmat

    stored = loadmat(path)
    values = next(stored[key] for key in stored if key.startswith("Affine")).ravel()
    linear, centre = values[:9].reshape(3, 3).astype(float), stored["fixed"].ravel()
    return _LPS @ nib.affines.from_matvec(linear, values[9:] + centre - linear @ centre) @ _LPS


def _read_field(path: Path) -> np.ndarray:
    field = np.asarray(nib.Nifti1Image.from_filename(path).dataobj)[:, :, :, 0]
    return (field * np.diag(_LPS)[:3]).astype(np.float32)
