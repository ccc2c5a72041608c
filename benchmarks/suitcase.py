"""one-vs-five against the same procedure on cv.glmnet, and against nilearn and scikit-learn.

Times are CPU seconds. The peers would need most of an hour, so a share of their work is timed and
scaled up; ours runs in full.
"""

import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from nilearn.glm.first_level import FirstLevelModel
from nilearn.masking import apply_mask
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import GroupKFold
from sklearn.preprocessing import scale

from benchmarks.glmnet_peer import brain_like, run_r
from benchmarks.harness import Row, show, timed
from offline_analysis.cache import Cache
from offline_analysis.jobs import Workers
from offline_analysis.studies.runner import analyze
from offline_analysis.studies.suitcase.models import model_events
from offline_analysis.studies.suitcase.options import SuitcaseOptions
from offline_analysis.studies.suitcase.procedures import UNBIASED_L1_RATIOS, Validator
from offline_analysis.studies.suitcase.trials import read_trials
from scanner_sim import write_cohort
from voxcore.bids import find_runs
from voxcore.imaging.motion import MOTION_COLUMNS
from voxcore.learning import elastic_net_path

PEOPLE, RUNS = 6, 3
SERIAL = Workers(1, quiet=True)


def _seconds(work: Callable[[], object]) -> float:
    return timed(work)[0] / 1000


def _published_procedure() -> Row:
    (X, y), options = brain_like(seed=11), SuitcaseOptions()
    for alpha in (0.5, 1):
        elastic_net_path(X.astype(np.float32), y, alpha)  # loads the compiled kernels
    validator = Validator(options, SERIAL, Cache(None))
    ours = _seconds(lambda: validator.published(X.astype(np.float32)).p_value("auc"))
    search, shuffled = run_r(
        """suppressMessages(library(glmnet)); set.seed(1)
        timed <- function(y, alpha) sum(system.time(cv.glmnet(
            X, y, family = "binomial", alpha = alpha, nfolds = 5, keep = TRUE), FALSE)[1:2])
        invisible(timed(y, 0.5))
        emit(sapply(0:20 / 20, function(alpha) timed(y, alpha)))
        emit(replicate(12, timed(sample(y), 0.5)))""",
        X=X,
        y=y,
    )
    theirs = options.repeats * (search.sum() + (options.permutations + 1) * shuffled.mean())
    note = "cv.glmnet: 33 of its 8,880 calls timed"
    return Row("Published one-vs-five, full settings", ours, "s", "cv.glmnet", theirs, 10, note)


def _plain_script_seconds(bids: Path) -> float:
    """nilearn on one person, and scikit-learn on one outer fold, scaled to all of each."""
    runs = find_runs(bids, space="mni")[:RUNS]

    def first_level() -> None:
        model = FirstLevelModel(
            2.0, 0.5, "spm", high_pass=1 / 128, smoothing_fwhm=8, mask_img=runs[0].mask_path
        )
        events = [model_events("i", read_trials(run)).assign(duration=0) for run in runs]
        motion = [run.confounds()[list(MOTION_COLUMNS)] for run in runs]
        model.fit([run.path for run in runs], events, motion)
        for name in ("1", "5"):
            weights = [(design.columns == name) * 1.0 for design in model.design_matrices_]
            effect = model.compute_contrast(weights, output_type="effect_size")
            apply_mask(effect, runs[0].mask_path)

    X, y = brain_like(PEOPLE - 1, (31, 31, 30))
    inner = list(GroupKFold(4).split(X, y, np.arange(len(y)) // 2))
    net = LogisticRegressionCV(Cs=3, l1_ratios=UNBIASED_L1_RATIOS, solver="saga", cv=inner)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return PEOPLE * _seconds(first_level) + 5 * _seconds(lambda: net.fit(scale(X), y))


def _files_to_table() -> Row:
    with tempfile.TemporaryDirectory() as folder:
        bids, search_first = Path(folder, "bids"), [f"{2 * k + 2:02d}" for k in range(PEOPLE)]
        write_cohort("suitcase", bids, search_first, space="mni", runs=RUNS, jobs=1, t1=False)
        theirs = _plain_script_seconds(bids)
        how = {"only": ["one-vs-five"], "quick": True, "settings": {"permutations": 0}}
        ours = _seconds(
            lambda: analyze("suitcase", bids, Path(folder, "out"), workers=SERIAL, **how)
        )
    job = f"one-vs-five, files to report, {PEOPLE} people × {RUNS} runs, no permutations"
    note = "the script fits one form with 3 penalties, not three forms with 100, and draws nothing"
    return Row(job, ours, "s", "nilearn + scikit-learn", theirs, 5, note)


def measure() -> list[Row]:
    return [_published_procedure(), _files_to_table()]


if __name__ == "__main__":
    show(measure())
