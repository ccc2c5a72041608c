"""Nuisance time courses and outliers, under fMRIPrep's names where it has them."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from offline_analysis.preprocess.settings import Settings
from voxcore.imaging import framewise_displacement
from voxcore.imaging.motion import MOTION_COLUMNS


def confounds_table(
    values: np.ndarray,
    regions: Mapping[str, np.ndarray],
    motion: np.ndarray,
    discarded: int,
    lost: Sequence[int],
    settings: Settings,
) -> pd.DataFrame:
    """One row a volume, from realigned `values` (volumes, voxels) and `motion` (volumes, 6).

    Each of `regions` picks voxels whose mean becomes a column; "global_signal" is the brain.
    """
    n_volumes = len(values)
    columns = {
        name: values @ (inside / inside.sum()).astype(np.float32)
        for name, inside in regions.items()
        if inside.any()
    }
    brain = regions["global_signal"].astype(np.float32)
    changes = [np.square(values[t] - values[t - 1]) @ brain for t in range(1, n_volumes)]
    # As in fMRIPrep, on a scale where the brain's typical brightness is 1000.
    scale = 1000 / np.median(values[discarded, brain > 0])
    dvars = np.array([np.nan, *np.sqrt(np.divide(changes, brain.sum())) * scale])
    relative = dvars / (np.median(dvars[discarded + 1 :]) or 1.0)
    displacement = framewise_displacement(motion)
    displacement[0] = np.nan
    columns |= {"dvars": dvars, "relative_dvars": relative, "framewise_displacement": displacement}
    columns |= dict(zip(MOTION_COLUMNS, motion.T, strict=True))
    outliers = (displacement > settings.max_displacement) | (relative > settings.max_dvars)
    flagged = {
        "non_steady_state_outlier": range(discarded),
        "lost_volume": lost,
        "motion_outlier": np.flatnonzero(outliers).tolist(),
    }
    for kind, volumes in flagged.items():
        for number, volume in enumerate(volumes):
            columns[f"{kind}{number:02d}"] = (np.arange(n_volumes) == volume).astype(int)
    return pd.DataFrame(columns)
