"""Pictures by which to check each step for one person."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from nibabel.affines import apply_affine, voxel_sizes
from scipy import ndimage

from offline_analysis.preprocess.person import Person
from voxcore import atlas
from voxcore.bids import Run
from voxcore.bids.images import open_image, read_voxels
from voxcore.imaging.anatomy import Image, epi_brain
from voxcore.imaging.motion import MOTION_COLUMNS
from voxcore.report import PALETTE, new_figure, png

_CUTS_MM = ((0, -32), (0, 6), (1, -20), (2, -14), (2, 10), (2, 44))  # axis and place, in MNI
_CARPET_ROWS = 300
_OUTLINE, _INNER = "#FF5A4E", "#3FD8F0"


def person_pictures(item: tuple[Person, Sequence[Run]]) -> list[tuple[bytes, str]]:
    """PNGs and their captions."""
    person, runs = item
    samples, snr = zip(*(_sample(run) for run in runs), strict=True)
    figures = [
        (
            _time_courses(person, runs, samples),
            "Motion within each run, framewise displacement, change between volumes (DVARS), and "
            "brain voxels after preprocessing. Red marks outliers; grey, discarded or lost "
            "volumes. Vertical stripes in the last panel are artefacts that remain.",
        ),
        (
            _means(runs, snr[0]),
            "The mean of the first and last runs, which should lie alike within the first one's "
            "brain mask (red), and the first run's temporal signal-to-noise ratio.",
        ),
    ]
    if person.settings.space == "mni":
        figures.append(
            (
                _normalisation(person),
                "The person in MNI space, under the template's brain (red) and white matter "
                "(blue). The red line should follow the cortex, not the skull. Where there is a "
                "T1, the last row checks coregistration, with that T1's own white matter.",
            )
        )
    return [(png(figure, dpi=100), caption) for figure, caption in figures]


def _brain(run: Run) -> np.ndarray:
    assert run.mask_path is not None
    return read_voxels(run.mask_path) > 0


def _sample(run: Run) -> tuple[np.ndarray, np.ndarray]:
    """Some brain voxels' z-scores (voxels, volumes), and temporal SNR (x, y, z)."""
    brain = _brain(run)
    values = run.load_masked(brain)
    mean, spread = values.mean(axis=0), np.maximum(values.std(axis=0), 1e-6)
    snr = np.zeros(brain.shape)
    snr[brain] = mean / spread
    rows = np.linspace(0, len(mean) - 1, _CARPET_ROWS).astype(int)
    return ((values[:, rows] - mean[rows]) / spread[rows]).T, snr


def _time_courses(person: Person, runs: Sequence[Run], samples: Sequence[np.ndarray]) -> Figure:
    figure, axes = new_figure(5, 1, (10, 6.4), sharex=True, height_ratios=(1, 1, 1, 1, 1.8))
    shift, turn, displacement, dvars, carpet = axes
    edges = np.cumsum([0, *(run.n_volumes for run in runs)])
    for run, start in zip(runs, edges, strict=False):
        table, volumes = run.confounds(), start + np.arange(run.n_volumes)
        assert table is not None
        for k, name in enumerate(MOTION_COLUMNS):
            panel, values = (shift, table[name]) if k < 3 else (turn, np.degrees(table[name]))
            panel.plot(volumes, values, color=PALETTE[k % 3], linewidth=0.9, label=name[-1])
        outliers = table.filter(like="motion_outlier").to_numpy().any(axis=1)
        for panel, name in ((displacement, "framewise_displacement"), (dvars, "relative_dvars")):
            values = table[name].where(table.index > run.sidecar["UnsteadyVolumes"])
            panel.plot(volumes, values, color=PALETTE[-1], linewidth=0.8)
            panel.plot(volumes[outliers], values[outliers], ".", color="#D62728", markersize=4)
            for volume in start + np.array(run.missing_volumes):
                panel.axvspan(volume - 0.5, volume + 0.5, color="0.82", linewidth=0)
    limits = person.settings.max_displacement, person.settings.max_dvars
    for panel, limit in zip((displacement, dvars), limits, strict=True):
        panel.axhline(limit, color="0.6", linestyle=":", linewidth=0.8)
    carpet.imshow(np.hstack(samples), cmap="gray", vmin=-2.5, vmax=2.5, aspect="auto")
    labels = ("Shift, mm", "Turn, °", "FD, mm", "Rel. DVARS", "Voxels")
    for panel, label in zip(axes, labels, strict=True):
        panel.set_ylabel(label, fontsize=9)
        for edge in edges[1:-1]:
            panel.axvline(edge - 0.5, color="0.3", linewidth=0.6)
    shift.legend(shift.lines[:3], "xyz", ncols=3, loc=(0, 1), frameon=False, fontsize=9)
    carpet.set_yticks([])
    carpet.set_xticks((edges[:-1] + edges[1:]) / 2, [str(run.name.run or 1) for run in runs])
    carpet.set_xlabel("Run", fontsize=9)
    return figure


def _panels(rows: Sequence[str], columns: int) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(10, 1.75 * len(rows)), facecolor="black")
    axes = figure.subplots(len(rows), columns, squeeze=False)
    figure.subplots_adjust(0.03, 0.01, 0.99, 0.99, 0.03, 0.03)
    for panel in axes.flat:
        panel.set_axis_off()
    for k, label in enumerate(rows):
        place = 1 - (k + 0.5) / len(rows)
        figure.text(0.008, place, label, color="white", rotation=90, va="center", fontsize=9)
    return figure, axes


def _means(runs: Sequence[Run], snr: np.ndarray) -> Figure:
    brain, mm = _brain(runs[0]), voxel_sizes(runs[0].affine)
    means = [
        read_voxels(run.path.with_name(run.path.name.replace("desc-preproc_bold", "boldref")))
        for run in (runs[0], runs[-1])
    ]
    axis = int(np.argmin(brain.shape)) if min(brain.shape) < 6 else 2
    filled = np.unique(np.nonzero(brain)[axis])
    cuts = np.unique(filled[(np.linspace(0.15, 0.85, 6) * len(filled)).astype(int)])
    across, up = np.delete(mm, axis)
    tops = [np.percentile(image[brain], 99) for image in (*means, snr)]
    figure, axes = _panels(("First run", "Last run", f"tSNR, 0 to {tops[2]:.0f}"), len(cuts))
    for row, image, top in zip(axes, (*means, snr), tops, strict=True):
        for panel, cut in zip(row, cuts, strict=True):
            colours = "magma" if image is snr else "gray"
            plane = image.take(cut, axis).T
            panel.imshow(plane, colours, origin="lower", vmin=0, vmax=top, aspect=up / across)
            if image is not snr:
                _outline(panel, brain.take(cut, axis).astype(float), 0.5, _OUTLINE)
    return figure


def _outline(panel: Axes, plane: np.ndarray, level: float, colour: str) -> None:
    if min(plane.shape) > 1 and plane.min() < level < plane.max():
        panel.contour(plane.T, [level], colors=colour, linewidths=0.6)


def _normalisation(person: Person) -> Figure:
    reference = Image(person.reference(), person.first.affine)
    found, epi = (
        person.normalisation(reference.values),
        reference.evenly_lit(epi_brain(reference), 20),
    )
    standard, white = Image(*atlas.template("t1")), atlas.template("wm")[0]
    brain, points = atlas.brain_mask(white.shape, standard.affine), standard.points()
    rows = ["Functional"]
    if person.t1 is not None:
        voxels = read_voxels(person.t1)
        t1 = Image(voxels.reshape(voxels.shape[:3], order="F"), open_image(person.t1).affine)
        t1 = standard.like(np.nan_to_num(t1.at(found.to_anatomy(points)))).evenly_lit(brain)
        own_white = t1.smoothed(2).values * brain
        rows += ["T1", "Coregistration"]
    figure, axes = _panels(rows, len(_CUTS_MM))
    for column, (axis, mm) in zip(axes.T, _CUTS_MM, strict=True):
        cut = round(apply_affine(np.linalg.inv(standard.affine), np.full(3, mm))[axis])
        functional = np.nan_to_num(epi.at(found.to_native(points.take(cut, axis))))
        column[0].imshow(functional.T, "gray", origin="lower", vmin=0.3, vmax=1.4)
        if person.t1 is not None:
            # Only near the brain, since a head's surface can identify a person.
            plane = t1.values.take(cut, axis) * ndimage.binary_dilation(
                brain.take(cut, axis), iterations=4
            )
            column[1].imshow(plane.T, "gray", origin="lower", vmin=0, vmax=1.5)
            column[2].imshow(functional.T, "gray", origin="lower", vmin=0.7, vmax=1.25)
            _outline(column[2], own_white.take(cut, axis), 1.12, PALETTE[4])
        for panel in column[:2]:
            _outline(panel, brain.take(cut, axis).astype(float), 0.5, _OUTLINE)
            _outline(panel, white.take(cut, axis), 0.5, _INNER)
    return figure
