"""How simulated people answer: the papers' rates and times, with lapses and personal habits."""

from collections.abc import Mapping
from functools import cache

import numpy as np
from scipy import optimize, special

from tasks.paradigms.suitcase import CAUGHT, DELIVERED, EMPTY, TUNNELS
from tasks.schedule import Response, Trial

Answer = tuple[str, float]  # what is answered, and this person's mean time for it before `pace`


class Responder:
    """Someone in a study that has no model of its own.

    They give a trial's `expected_response` or `trial_type`, where that is one of its answers,
    with their own accuracy. Otherwise they choose at random.
    """

    usual_errors = 0.05
    usual_lapses = 0.01

    def __init__(self, study: str, rng: np.random.Generator) -> None:
        self.pace = float(rng.lognormal(-0.015, 0.17))
        self.lapses = self.usual_lapses * float(rng.lognormal(-0.3, 0.8))
        self.errors = min(0.25, self.usual_errors * float(rng.lognormal(-0.4, 0.9)))

    def respond(self, trial: Trial, run: int, rng: np.random.Generator) -> Response | None:
        """A press, or None for a lapse. `run` is 0 outside the scanner."""
        if not trial.choices:
            return None
        answer, mean_time = self.decide(trial, run, rng)
        time = 0.2 + (mean_time * self.pace - 0.2) * rng.lognormal(-0.045, 0.3)
        lapsed = rng.random() < self.lapses and np.isfinite(trial.window)
        return None if lapsed or time >= trial.window else trial.respond(answer, round(time, 4))

    def decide(self, trial: Trial, run: int, rng: np.random.Generator) -> Answer:
        right = trial.facts.get("expected_response", trial.facts.get("trial_type"))
        return self.mostly(right, trial, self.errors, rng), min(0.8, 0.5 * trial.window)

    @staticmethod
    def mostly(right: object, trial: Trial, errors: float, rng: np.random.Generator) -> str:
        """The right answer, but for errors; any answer, if none is right."""
        wrong = sorted(set(trial.choices.values()) - {right})
        if right in trial.choices.values() and (not wrong or rng.random() >= errors):
            return str(right)
        return wrong[rng.integers(len(wrong))]


class FaceResponder(Responder):
    """Unequal-variance signal detection, fitted to Table S1 of Rissman et al. (2010)."""

    RATINGS = ("hc_new", "lc_new", "lc_old", "hc_old", "r_old")
    # The strength of old faces, the criteria between ratings, and each rating's mean time.
    EXPLICIT = (1.20, (-0.98, 0.56, 1.52, 2.42), (1.909, 2.168, 2.318, 2.138, 1.804))
    IMPLICIT = (1.95, (-0.78, 0.80, 1.92, 3.35), (1.744, 1.892, 2.017, 1.802, 1.729))
    usual_lapses = 0.005

    def __init__(self, study: str, rng: np.random.Generator) -> None:
        super().__init__(study, rng)
        strength, criteria, self.times = self.EXPLICIT if study == "faces" else self.IMPLICIT
        self.strength = strength * float(rng.lognormal(-0.06, 0.35))
        gaps = np.diff(criteria) * rng.lognormal(-0.04, 0.28, 3)
        old_or_new = criteria[1] + 0.45 * (self.strength - strength) + rng.normal(0, 0.22)
        self.criteria = old_or_new + np.array([-gaps[0], 0, gaps[1], gaps[1] + gaps[2]])

    def decide(self, trial: Trial, run: int, rng: np.random.Generator) -> Answer:
        if trial.facts["judgement"] == "gender":
            return self.mostly(trial.facts["gender"], trial, 0.007, rng), 0.95
        if trial.facts["judgement"] != "recognition":
            return self.mostly(None, trial, 0, rng), 1.6
        fading = 1 - 0.02 * (min(run, 10) - 5.5)
        old = trial.facts["trial_type"] == "old"
        memory = rng.normal(self.strength * fading, 1.22) if old else rng.normal()
        rating = int(np.searchsorted(self.criteria, memory))
        return self.RATINGS[rating], self.times[rating]

    def respond(self, trial: Trial, run: int, rng: np.random.Generator) -> Response | None:
        if trial.facts["judgement"] == "study":  # the space bar, once the face has gone
            time = trial.steps[0].duration + rng.uniform(0.25, 0.8)
            return None if rng.random() < self.lapses else trial.respond("seen", round(time, 4))
        return super().respond(trial, run, rng)


class SuitcaseResponder(Responder):
    """Weighs the gamble with a dislike of loss, and a wariness that grows with the guards.

    The wariness is set so that a cohort carries as often as in Vilares et al. (2017).
    """

    CARRY_RATES: Mapping[str, tuple[float, ...]] = {
        "search-first": (0.99, 0.97, 0.76, 0.40, 0.29),
        "contraband-first": (0.998, 0.99, 0.91, 0.59, 0.24),
    }
    BOLDNESS_SD = 1.2  # log odds
    usual_lapses = 0.005

    def __init__(self, study: str, rng: np.random.Generator) -> None:
        super().__init__(study, rng)
        self.boldness = rng.normal(0, self.BOLDNESS_SD)

    def decide(self, trial: Trial, run: int, rng: np.random.Generator) -> Answer:
        facts = trial.facts
        log_odds = self.boldness + self._appeal(1 / facts["suitcases"], facts["guards"])
        carry = special.expit(log_odds - self._wariness(facts["order"], facts["guards"]))
        hesitation = 4 * carry * (1 - carry)
        return "carry" if rng.random() < carry else "decline", 0.85 + 0.45 * hesitation

    @staticmethod
    def _appeal(contraband_risk: float, guards: int) -> float:
        search_risk, loss_aversion = guards / TUNNELS, 2.5
        gain, loss = (1 - search_risk) * (DELIVERED - EMPTY), search_risk * (EMPTY - CAUGHT)
        return contraband_risk * (gain - loss_aversion * loss) / 1000

    @classmethod
    @cache
    def _wariness(cls, order: str, guards: int) -> float:
        people = cls.BOLDNESS_SD * special.ndtri((np.arange(200) + 0.5) / 200)
        log_odds = people[:, None] + [cls._appeal(1 / count, guards) for count in range(1, 6)]
        rate = cls.CARRY_RATES[order][guards // 2]
        return optimize.brentq(lambda x: special.expit(log_odds - x).mean() - rate, -20, 20)


class HonestyResponder(Responder):
    """Follows the cue on 94.9% of trials, as in Yang et al. (2014), and is slower to lie."""

    usual_errors = 0.043

    def decide(self, trial: Trial, run: int, rng: np.random.Generator) -> Answer:
        expected = trial.facts["expected_response"]
        if "intention" not in trial.facts:  # the questionnaire
            return self.mostly(expected, trial, 0, rng), 1.8
        lying = trial.facts["intention"] == "dishonest"
        errors = self.errors * (1.25 if lying else 0.75)
        return self.mostly(expected, trial, errors, rng), 0.85 if lying else 0.78


_RESPONDERS: Mapping[str, type[Responder]] = {
    "faces": FaceResponder,
    "faces-implicit": FaceResponder,
    "suitcase": SuitcaseResponder,
    "honesty-fast": HonestyResponder,
    "honesty-slow": HonestyResponder,
}


def responder_for(study: str, rng: np.random.Generator) -> Responder:
    return _RESPONDERS.get(study, Responder)(study, rng)
