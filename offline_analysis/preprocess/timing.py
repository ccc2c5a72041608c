"""Corrections along time. No volume is ever removed, so onsets keep their meaning."""

from dataclasses import replace

import numba
import numpy as np

from voxcore.bids import Run
from voxcore.errors import UserError

_FEWEST_VOLUMES = 3
_MOST_DETECTED = 10
_LOBES = 4


def load_steady(run: Run, discard: int | None) -> tuple[np.ndarray, int, list[int]]:
    """Voxels (x, y, z, volumes), how many leading volumes are discarded, and those lost.

    Discarded volumes hold a copy of the first one kept. Lost ones, which are those that the
    sidecar lists and any that are blank, are interpolated.
    """
    data, _ = run.load()
    signal = data[::2, ::2].mean(axis=(0, 1, 2), dtype=float)
    if not signal.max() > 0:
        raise UserError(f"{run.path} holds no signal. Convert or copy it again.")
    blank = np.flatnonzero(signal < 0.05 * np.median(signal[signal > 0])).tolist()
    lost = sorted({*run.missing_volumes, *blank})
    if blank:
        data, _ = replace(run, sidecar=run.sidecar | {"MissingVolumes": lost}).load()
        signal = data[::2, ::2].mean(axis=(0, 1, 2), dtype=float)
    if discard is None:
        discard = max(int(run.sidecar.get("UnsteadyVolumes", 0)), unsteady_volumes(signal))
    left = len(set(range(discard, run.n_volumes)) - set(lost))
    if left < _FEWEST_VOLUMES:
        raise UserError(
            f"{run.path.name} has {left} usable volumes of {run.n_volumes} ({discard} discarded, "
            f"{len(lost)} lost). Discard fewer, or move the run out of the data set."
        )
    data[..., :discard] = data[..., discard, None]
    return data, discard, lost


def unsteady_volumes(signal: np.ndarray) -> int:
    """How many volumes at the start are brighter than the steady state, from their means."""
    settled = signal[min(_MOST_DETECTED, len(signal) // 2) :][:20]
    level = np.median(settled)
    spread = 1.4826 * np.median(np.abs(settled - level))
    bright = signal[: min(_MOST_DETECTED, len(signal) // 2)] > level + max(5 * spread, level / 100)
    return int(np.cumprod(bright).sum())


def correct_slice_timing(data: np.ndarray, run: Run) -> bool:
    """Shift each slice, in place, to `run.start_time`. False if the slice times are unknown."""
    times, axis = run.slice_times, run.slice_axis
    if times is None:
        return False
    if len(times) != data.shape[axis]:
        raise UserError(
            f"{run.path.name} has {data.shape[axis]} slices, but its sidecar's SliceTiming lists "
            f"{len(times)}. Correct SliceTiming or SliceEncodingDirection."
        )
    for plane, time in zip(np.moveaxis(data, axis, 0), times, strict=True):
        series = np.ascontiguousarray(plane.T).reshape(run.n_volumes, -1)
        shift = (run.start_time % run.tr - time) / run.tr
        plane.T[:] = _filter(series, _lanczos(shift)).reshape(plane.T.shape)
    return True


def _lanczos(shift: float) -> np.ndarray:
    """Windowed-sinc weights that read a series `shift` volumes later."""
    distance = np.arange(-_LOBES, _LOBES + 1) - shift
    weights = np.sinc(distance) * np.sinc(distance / _LOBES) * (np.abs(distance) < _LOBES)
    return (weights / weights.sum()).astype(np.float32)


@numba.njit(cache=True, nogil=True, fastmath=True)
def _filter(series: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Filter (volumes, voxels) along time; the first and last volumes carry on beyond the run."""
    result = np.zeros_like(series)
    for t in range(len(series)):
        out = result[t]
        for k, weight in enumerate(weights):
            source = series[min(max(t + k - len(weights) // 2, 0), len(series) - 1)]
            for v in range(len(out)):
                out[v] += weight * source[v]
    return result
