import numpy as np
import pandas as pd
import pytest
from scipy import stats

from scanner_sim import Participant
from tasks.schedule import Options

RATINGS = ["r_old", "hc_old", "lc_old", "lc_new", "hc_new"]


def cohort(study, people, event):
    rows = []
    for number in range(1, people + 1):
        person = Participant(study, f"{number:02d}")
        for phase in person.plan.runs:
            rows += [r | {"who": number} for r in person.rows(phase) if r["event"] == event]
    return pd.DataFrame(rows)


@pytest.mark.parametrize(
    ("study", "old", "new", "d_prime", "times"),
    [
        (
            "faces",
            [0.178, 0.229, 0.295, 0.247, 0.050],
            [0.011, 0.058, 0.229, 0.519, 0.183],
            1.15,
            [1.804, 2.138, 2.318, 2.168, 1.909],
        ),
        (
            "faces-implicit",
            [0.152, 0.334, 0.313, 0.163, 0.039],
            [0.004, 0.030, 0.181, 0.527, 0.257],
            1.71,
            [1.729, 1.802, 2.017, 1.892, 1.744],
        ),
    ],
)
def test_recognition_follows_the_papers_table(study, old, new, d_prime, times):
    trials = cohort(study, 50, "face").query("judgement == 'recognition'")
    assert 0 < trials.response.isna().mean() < 0.02
    rates = pd.crosstab(trials.trial_type, trials.response, normalize="index")[RATINGS]
    assert np.allclose(rates.loc[["old", "new"]], [old, new], atol=0.05)
    assert np.allclose(trials.groupby("response").response_time.mean()[RATINGS], times, atol=0.15)
    said_old = (trials.felt == "old").groupby([trials.who, trials.trial_type]).mean().unstack()
    each = -np.diff(stats.norm.ppf(said_old[["old", "new"]].clip(0.005, 0.995)))
    assert each.mean() == pytest.approx(d_prime, abs=0.2)
    assert each.std() > 0.25


def test_carrying_follows_the_papers_rates():
    trials = cohort("suitcase", 80, "choice").dropna(subset="response")
    carried = trials.response == "carry"
    rates = carried.groupby([trials.order, trials.guards]).mean()
    assert np.allclose(rates["search-first"], [0.99, 0.97, 0.76, 0.40, 0.29], atol=0.07)
    assert np.allclose(rates["contraband-first"], [1, 0.99, 0.91, 0.59, 0.24], atol=0.07)
    assert carried.groupby(trials.suitcases).mean().loc[[1, 2, 5]].is_monotonic_increasing


def test_most_answers_follow_the_cue():
    trials = cohort("honesty-fast", 30, "question")
    assert trials.correct.mean() == pytest.approx(0.949, abs=0.02)
    assert trials.groupby("who").correct.mean().std() > 0.02
    assert set(trials.truth_source) == {"questionnaire"}


def test_self_paced_trials_follow_the_press():
    person = Participant("suitcase", options=Options(self_paced=True, trials=5))
    done = list(person.perform(person.plan.run(1)))
    assert [trial.onset for trial, _ in done[1:]] == [t.end(answer) for t, answer in done[:-1]]
    assert done[-1][0].onset < person.plan.run(1).trials[-1].onset - 5
