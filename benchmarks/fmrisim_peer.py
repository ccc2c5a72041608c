"""Times BrainIAK's fmrisim on one run. It runs in BrainIAK's own environment; see `simulate`."""

import sys
import time

import numpy as np
from brainiak.utils import fmrisim


def main(path: str) -> None:
    """`path` holds the mean image, brain mask, a pattern, onsets, voxel size, TR and length."""
    given = np.load(path)
    mean, mask, tr = given["mean"], given["mask"].astype(float), float(given["tr"])
    volumes = int(given["volumes"])
    noise = {
        "voxel_size": given["voxel_mm"].tolist(),
        "max_activity": float(mean.max()),
        "drift_sigma": 0.5,
        "physiological_sigma": 0.5,
        "matched": 0,  # its default, fitting the noise by trial and error, is slower still
    }
    began = time.process_time()
    stimuli = fmrisim.generate_stimfunction(given["onsets"].tolist(), [2], volumes * tr)
    response = fmrisim.convolve_hrf(stimuli, tr)
    run = fmrisim.generate_noise(
        np.array(mean.shape), stimuli[:: round(100 * tr)], tr, mean / mean.max(), mask, noise
    )
    run += fmrisim.apply_signal(response, given["pattern"])
    assert run.shape == (*mean.shape, volumes)
    print(time.process_time() - began)


if __name__ == "__main__":
    main(sys.argv[1])
