"""Preprocessing one run, from its raw file to its derivative files."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import apply_affine, voxel_sizes
from scipy import ndimage

from offline_analysis.cache import fingerprint
from offline_analysis.preprocess.confounds import confounds_table
from offline_analysis.preprocess.person import Person, image_identity
from offline_analysis.preprocess.realignment import grid_points, mean_image, track
from offline_analysis.preprocess.timing import correct_slice_timing, load_steady
from voxcore import atlas
from voxcore.bids import Run
from voxcore.bids.images import open_image
from voxcore.bids.layout import read_json
from voxcore.bids.write import sidecar_path, write_json, write_nifti
from voxcore.errors import UserError
from voxcore.files import write_atomically
from voxcore.imaging import Realigner, Smoother, motion_parameters, resample
from voxcore.imaging.anatomy import Image, epi_brain

_MARGIN_MM = 8.0  # kept around the brain, for smoothing and for users' own masks
_LEAST_SIMILARITY = 0.6  # of a run's mean with the person's reference
_CARRIED_OVER = ("TaskName", "Completed", "Simulated", "TaskStartedAt")


@dataclass(frozen=True)
class Job:
    """One raw run, and where its derivatives go."""

    run: Run
    person: Person
    root: Path

    def path(self, ending: str, in_space: bool = True) -> Path:
        settings, name = self.person.settings, self.run.name
        stem = re.sub(r"_(echo|part)-[^_]+|_bold\.nii.*", "", self.run.path.name)
        if in_space and settings.space == "mni":
            stem += f"_space-{atlas.SPACE}_res-{settings.resolution:g}".replace(".", "p")
        return name.path(self.root, "bold.nii.gz").with_name(f"{stem}_{ending}")

    @property
    def bold(self) -> Path:
        return self.path("desc-preproc_bold.nii.gz")

    @property
    def mask(self) -> Path:
        return self.path("desc-brain_mask.nii.gz")

    @property
    def confounds(self) -> Path:
        return self.path("desc-confounds_timeseries.tsv", in_space=False)

    def stamp(self) -> str:
        """Changes with the inputs, the settings, and any change to the files written."""
        person = self.person
        inputs = image_identity(self.run), image_identity(person.first), person.settings
        t1 = person.t1 if person.settings.space == "mni" else None
        return fingerprint(inputs, t1, self.mask, self.confounds, self._size())

    def _size(self) -> int:
        return self.bold.stat().st_size if self.bold.exists() else 0

    def result(self) -> Run | None:
        """The finished run, or None if its files are absent or stale."""
        sidecar = read_json(sidecar_path(self.bold))
        if sidecar.get("VoxloopStamp") != self.stamp():
            return None
        image = open_image(self.bold)
        return replace(
            self.run,
            path=self.bold,
            shape=image.shape,
            affine=image.affine,
            sidecar=self.run.sidecar | sidecar,
            space=atlas.SPACE if self.person.settings.space == "mni" else "native",
            confounds_path=self.confounds,
            mask_path=self.mask,
            echoes=(),
        )


@dataclass(frozen=True)
class _Target:
    """The output grid. Voxels outside `kept` are stored as 0."""

    affine: np.ndarray
    kept: np.ndarray
    points: np.ndarray  # (kept voxels, 3): where each lies in the person's reference, mm
    regions: dict[str, np.ndarray]  # (x, y, z) each

    def volume(self, values: np.ndarray) -> np.ndarray:
        volume = np.zeros(self.kept.shape, values.dtype, order="F")
        volume.T[self.kept.T] = values
        return volume


def process(job: Job) -> None:
    """Write a run's derivatives. The sidecar comes last and marks them as complete."""
    run, person, settings = job.run, job.person, job.person.settings
    data, discarded, lost = load_steady(run, settings.discard)
    good = np.setdiff1d(np.arange(discarded, run.n_volumes), lost)
    reference = person.reference()
    own = reference if run.path == person.first.path else mean_image(data, run.affine, good)
    between = np.eye(4) if own is reference else _between_runs(job, reference, own)
    realigner = Realigner(own, run.affine)
    within = track(data, realigner)
    timed = settings.slice_timing and correct_slice_timing(data, run)

    target = _target(person, reference)
    to_voxels = np.linalg.inv(run.affine)
    values = np.empty((run.n_volumes, len(target.points)), np.float32)
    for index, matrix in enumerate(to_voxels @ within @ between):
        values[index] = resample(data[..., index], target.points, matrix)
    del data
    voxels = apply_affine(to_voxels @ between, target.points)
    in_view = np.all((voxels > -0.75) & (voxels < np.array(run.shape[:3]) - 0.25), axis=1)
    values *= in_view
    mean = values.mean(axis=0)
    regions = {name: inside.T[target.kept.T] & in_view for name, inside in target.regions.items()}
    brain = regions["global_signal"]
    brain &= mean > 0.2 * np.median(mean[brain])

    motion = np.array([motion_parameters(matrix, realigner.centre) for matrix in within])
    table = confounds_table(values, regions, motion, discarded, lost, settings)
    noise = values[:, np.flatnonzero(brain)[::7]][good].std(axis=0)
    tsnr = float(np.median(mean[brain][::7] / np.maximum(noise, 1e-6 * mean.max())))
    if settings.fwhm:
        _smooth(values, target, in_view, settings.fwhm)

    sidecar_path(job.bold).unlink(missing_ok=True)
    _write_series(job.bold, values, target, run.tr)
    _write_image(job.mask, target.volume(brain.astype(np.uint8)), target.affine)
    _write_image(job.path("boldref.nii.gz"), target.volume(mean), target.affine)
    _write_image(job.path("desc-coreg_boldref.nii.gz", False), reference, person.first.affine)
    text = table.to_csv(sep="\t", index=False, na_rep="n/a", float_format="%.7g")
    write_atomically(job.confounds, text.encode())
    sidecar: dict[str, Any] = {key: run.sidecar[key] for key in _CARRIED_OVER if key in run.sidecar}
    sidecar |= {
        "RepetitionTime": run.tr,
        "StartTime": run.start_time,
        "SliceTimingCorrected": bool(timed or run.sidecar.get("SliceTimingCorrected")),
        "SkullStripped": False,
        "UnsteadyVolumes": discarded,
        "MissingVolumes": sorted({*range(discarded), *lost}),
        "SmoothingFWHM": settings.fwhm,
        "TemporalSNR": round(tsnr, 1),
        "VoxloopStamp": job.stamp(),
    }
    if settings.space == "mni":
        sidecar["Resolution"] = f"{settings.resolution:g} mm isotropic"
    write_json(sidecar_path(job.bold), sidecar)


def _between_runs(job: Job, reference: np.ndarray, own: np.ndarray) -> np.ndarray:
    """4×4: where a point of the person's reference lies in this run's mean."""
    first, affine = job.person.first, job.run.affine
    realigner = Realigner(reference, first.affine)
    found = realigner.align(realigner.smooth(own, affine), affine)
    if found.similarity < _LEAST_SIMILARITY or found.coverage < 0.3:
        raise UserError(
            f"{job.run.path.name} could not be aligned with {first.path.name} (correlation "
            f"{found.similarity:.2f}, overlap {found.coverage:.0%}). Check that both show the same "
            "head and have the right orientation, or preprocess each task by itself."
        )
    return found.matrix


def _target(person: Person, reference: np.ndarray) -> _Target:
    if person.settings.space == "native":
        affine = person.first.affine
        brain = epi_brain(Image(reference, affine))
        kept = _widened(brain, affine) | (reference > 0.2 * np.median(reference[brain]))
        return _Target(affine, kept, grid_points(kept, affine), {"global_signal": brain})
    shape, affine = atlas.mni_grid(person.settings.resolution)
    brain = atlas.brain_mask(shape, affine)
    grey, white = atlas.tissue_map("gm", shape, affine), atlas.tissue_map("wm", shape, affine)
    deep = ndimage.distance_transform_edt(brain, voxel_sizes(affine)) > 25
    regions = {
        "global_signal": brain,
        "white_matter": white > 0.95,
        "csf": deep & (grey + white < 0.1),
    }
    kept = _widened(brain, affine)
    points = person.normalisation(reference).to_native(grid_points(kept, affine))
    return _Target(affine, kept, np.asfortranarray(points, np.float32), regions)


def _widened(mask: np.ndarray, affine: np.ndarray) -> np.ndarray:
    return ndimage.distance_transform_edt(~mask, voxel_sizes(affine)) <= _MARGIN_MM


def _smooth(values: np.ndarray, target: _Target, in_view: np.ndarray, fwhm: float) -> None:
    """Smooth in place, without darkening the edge of the field of view."""
    smoother = Smoother(target.kept.shape, voxel_sizes(target.affine), fwhm)

    def smoothed(row: np.ndarray) -> np.ndarray:
        return smoother(target.volume(row)).T[target.kept.T]

    gain = in_view / np.maximum(smoothed(in_view.astype(np.float32)), 1e-3)
    for row in values:
        row[:] = smoothed(row) * gain


def _write_series(path: Path, values: np.ndarray, target: _Target, tr: float) -> None:
    slope = np.float32(max(values.max(), -values.min()) / 32_000)
    volumes = (target.volume(np.rint(row / slope).astype(np.int16)) for row in values)
    shape = (*target.kept.shape, len(values))
    write_nifti(path, volumes, shape, np.dtype(np.int16), target.affine, tr, slope=float(slope))


def _write_image(path: Path, volume: np.ndarray, affine: np.ndarray) -> None:
    write_nifti(path, [volume], volume.shape, volume.dtype, affine)
