"""What the live benchmarks share: a moving head of any size, and a real service to send it to."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from scipy import ndimage

from voxcore import atlas
from voxcore.bids.names import RunName
from voxcore.bids.write import ensure_dataset, write_bold
from voxcore.imaging import rigid_matrix
from voxcore.tables import write_records
from voxloop.processes import Command, addresses_in

TR = 2.0
CENTRE = np.array([0.0, -18.0, 12.0])


def moving_head(
    shape: tuple[int, int, int], voxel_mm: tuple[float, ...], volumes: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """int16 voxels (x, y, z, volumes), their affine, and each volume's true motion (4×4).

    The head drifts and nods, with 2% noise. SciPy does the resampling, not voxloop.
    """
    (grey, fine), (white, _) = atlas.template("gm", 1), atlas.template("wm", 1)
    tissue = (1000 * grey + 750 * white).astype(np.float32)
    tissue = ndimage.gaussian_filter(tissue, np.array(voxel_mm) / 2.355)
    affine = np.diag([*voxel_mm, 1.0])
    affine[:3, 3] = CENTRE - affine[:3, :3] @ (np.array(shape) - 1) / 2
    rng = np.random.default_rng(0)
    steps = rng.normal(0, 0.04, (volumes, 6)) + rng.normal(0, 0.5, (volumes, 6)) * (
        rng.random((volumes, 1)) < 0.04
    )
    steps[0] = 0
    motion = np.array(
        [rigid_matrix(p * [1, 1, 1, 0.02, 0.02, 0.02], CENTRE) for p in steps.cumsum(0)]
    )
    data = np.empty((*shape, volumes), np.int16, order="F")
    for index, matrix in enumerate(motion):
        to_template = np.linalg.inv(matrix @ fine) @ affine
        clean = ndimage.affine_transform(tissue, to_template, output_shape=shape, order=1)
        data[..., index] = np.abs(clean + 18 * rng.standard_normal(shape, np.float32))
    return data, affine, motion


def trial_rows(volumes: int) -> list[dict]:
    onsets = np.arange(10, volumes * TR - 12, 10.0).tolist()
    return [{"onset": t, "duration": 2.0, "trial_type": "ab"[k % 2]} for k, t in enumerate(onsets)]


def trained_model(folder: Path, data: np.ndarray, affine: np.ndarray) -> Path:
    """A whole-brain model with default settings, for sub-01."""
    name, bids = RunName("01", "bench", 1), folder / "training"
    ensure_dataset(bids, "benchmark", simulated=True)
    write_bold(name.path(bids, "bold.nii.gz"), data, affine, TR, {})
    rows = trial_rows(data.shape[3])
    write_records(name.path(bids, "events.tsv"), list(rows[0]), rows)
    with Command("train", bids, folder / "model", "--classes", "a", "b") as training:
        training.wait()
    return folder / "model"


@contextmanager
def serving(out: Path, *options: object) -> Iterator[tuple[Command, list[str]]]:
    """`voxloop serve` on a free port, and the addresses in its first line."""
    with Command("serve", "--out", out, "--listen", "tcp://127.0.0.1:0", *options) as service:
        yield service, addresses_in(service.expect("ready"))
        service.interrupt()
        service.wait()
