"""What a person's runs share: a reference image, and the way from it to MNI space."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from offline_analysis.cache import Cache
from offline_analysis.preprocess.realignment import mean_image
from offline_analysis.preprocess.settings import FORMAT, Settings
from offline_analysis.preprocess.timing import load_steady
from voxcore import atlas
from voxcore.bids import Run
from voxcore.bids.images import open_image, read_voxels
from voxcore.errors import UserError
from voxcore.imaging.registration import Normalisation, epi_to_mni, epi_to_mni_by_t1


def image_identity(run: Run) -> tuple:
    """All that a run's voxels depend on. Its events are left out, so editing them costs nothing."""
    timing = ("SliceTiming", "SliceEncodingDirection", "SliceTimingCorrected", "UnsteadyVolumes")
    stated = [run.sidecar.get(key) for key in timing]
    return FORMAT, run.path, run.echoes, run.tr, run.start_time, run.missing_volumes, stated


@dataclass(frozen=True)
class Person:
    """Steps done once for a person and then read from the cache. `first` sets the grid."""

    first: Run
    settings: Settings
    cache_folder: Path

    def reference(self) -> np.ndarray:
        """(x, y, z): the realigned mean of the first run."""

        def compute() -> dict[str, np.ndarray]:
            data, discarded, lost = load_steady(self.first, self.settings.discard)
            good = np.setdiff1d(np.arange(discarded, data.shape[3]), lost)
            return {"image": mean_image(data, self.first.affine, good)}

        inputs = (image_identity(self.first), self.settings.discard)
        return Cache(self.cache_folder).get("reference", inputs, compute)["image"]

    @property
    def t1(self) -> Path | None:
        return self.first.t1 if self.settings.use_t1 else None

    def normalisation(self, reference: np.ndarray | None = None) -> Normalisation:
        image = self.reference() if reference is None else reference
        affine, seed = self.first.affine, self.settings.seed

        def compute() -> dict[str, np.ndarray]:
            if self.t1 is None:
                return epi_to_mni(image, affine, seed=seed).to_arrays()
            anatomy = read_voxels(self.t1), open_image(self.t1).affine
            return epi_to_mni_by_t1(image, affine, *anatomy, seed=seed).to_arrays()

        inputs = (FORMAT, image, affine, self.t1, seed)
        return Normalisation.from_arrays(
            Cache(self.cache_folder).get("normalisation", inputs, compute)
        )


def cache_folder(work_dir: Path | str) -> Path:
    return Path(work_dir).absolute() / "preprocessed" / ".cache"


def mni_mask_to_native(
    values: np.ndarray, affine: np.ndarray, run: Run, work_dir: Path | str
) -> np.ndarray:
    """A mask or labels (x, y, z) in MNI space, on the grid of `run`, by nearest neighbour.

    A person is registered once, through their T1 if there is one, and the result is kept in
    `work_dir`. A run that is in MNI space already needs no registration.
    """
    points = atlas.coordinates(run.shape, run.affine).reshape(-1, 3)
    if not run.in_mni:
        person = Person(run, Settings(), cache_folder(work_dir))
        shared = run.path.with_name(run.path.name.split("_desc-")[0] + "_desc-coreg_boldref.nii.gz")
        reference = read_voxels(shared) if "VoxloopStamp" in run.sidecar else None
        try:
            points = person.normalisation(reference).to_mni(points)
        except UserError as error:
            raise UserError(f"sub-{run.name.subject}: {error}") from error
    voxels = apply_affine(np.linalg.inv(affine), points).T
    found = ndimage.map_coordinates(values, voxels, order=0, mode="grid-constant")
    return found.reshape(run.shape[:3])
