"""Small BIDS data sets of autocorrelated noise, with or without a planted pattern."""

import nibabel as nib
import numpy as np
import pandas as pd
from scipy import signal

from offline_analysis.decoding import decode
from offline_analysis.jobs import Workers
from voxcore.bids.names import RunName
from voxcore.bids.write import ensure_dataset, write_bold
from voxcore.patterns import trial_regressors
from voxcore.tables import write_table

TR = 2.0
AFFINE = np.array([[4.0, 0, 0, 20], [0, 4, 0, 0], [0, 0, 4, -12], [0, 0, 0, 1]])  # right insula
PLANTED = np.s_[:3, :3, :3]


def write_dataset(
    root,
    seed=0,
    effect=0.0,
    people=1,
    runs=4,
    trials=12,
    spacing=12.0,
    duration=4.0,
    order="random",
    classes="ab",
    shape=(6, 6, 6),
    mni=False,
    transfers=True,
):
    """Noise is AR(1) at 0.5 plus a random walk. `effect` is in units of its innovations.

    Trials alternate between the contexts x and y; unless it `transfers`, y's pattern is negated.
    """
    rng = np.random.default_rng(seed)
    ensure_dataset(root, "Synthetic", simulated=True, derivative=mni)
    names = sorted(set(classes))
    signatures = np.zeros((len(names), *shape))
    signatures[(slice(None), *PLANTED)] = rng.normal(size=(len(names), 3, 3, 3))
    onsets = 6 + spacing * np.arange(trials)
    volumes = int((onsets[-1] + duration + 16) / TR)
    responses = trial_regressors(onsets, np.full(trials, duration), (np.arange(volumes) + 0.5) * TR)
    contexts = np.resize(list("xxyy"), trials)
    signs = np.where(transfers | (contexts == "x"), 1, -1)
    for person in range(people):
        for run in range(runs):
            labels = np.resize([names.index(name) for name in classes], trials)
            if order == "random":
                labels = rng.permutation(labels)
            elif order == "halves":
                labels = np.sort(labels)[:: rng.choice([-1, 1])]
            elif order == "threes":
                labels = (np.arange(trials) // 3 + rng.integers(2)) % len(names)
            noise = signal.lfilter([1], [1, -0.5], rng.normal(size=(*shape, volumes)))
            noise += 0.2 * rng.normal(size=noise.shape).cumsum(axis=-1)
            planted = np.moveaxis(signatures[labels], 0, -1) @ (responses * signs).T
            name = RunName(f"{person + 1:02d}", "x", run + 1)
            ending = "space-MNI152NLin2009cAsym_desc-preproc_" * mni + "bold.nii.gz"
            voxels = (100 + noise + effect * planted).astype(np.float32)
            write_bold(name.path(root, ending), voxels, AFFINE, TR, {})
            events = {"onset": onsets, "duration": duration, "trial_type": np.array(names)[labels]}
            write_table(name.path(root, "events.tsv"), pd.DataFrame(events | {"context": contexts}))
    return root


def null_results(root, count, data, options, seed=0):
    """Results for `count` null data sets of one design, stored side by side as atlas regions."""
    shape = (count, 6, 6)
    write_dataset(root, seed, shape=shape, **data)
    labels = np.indices(shape, np.int16)[0] + 1
    nib.Nifti1Image(labels, AFFINE).to_filename(root / "sets.nii")
    options = {"classes": ["a", "b"], "realign": False, "permutations": 200} | options
    return decode(root, workers=Workers(1, quiet=True), atlas=root / "sets.nii", **options).regions
