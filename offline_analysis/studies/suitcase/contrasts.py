"""The study's classifications, and what the paper found in each."""

from dataclasses import dataclass
from typing import Literal

from offline_analysis.studies.suitcase.trials import CONTRABAND_FIRST, GUARDS, SEARCH_FIRST

_WHY = (
    "The published folds split a person's two maps, so each test map's twin is in training under "
    "the other label, which can drag the AUC below 0.5; α and λ are chosen on the folds "
    "that are scored, which lifts it. The unbiased folds keep people whole and tune inside them. "
    "The matched rows use trials with the same search risks in both classes."
)
_WHY_CONTROL = (
    "The published modulator is centred within each condition, so it can't remove a difference "
    "between them; the unbiased model has one covariate across conditions. That costs power "
    "where the covariate nearly tells the conditions apart, so a low AUC does not show that it "
    "explains the effect. The folds and tuning differ as in one-vs-five."
)
_WHY_OCCIPITAL = (
    "The published form drops the occipital voxels that one-vs-five selected, after seeing every "
    "label, and their neighbours can take over; the unbiased form removes visual cortex and a "
    "margin around it beforehand. The folds and tuning differ as in one-vs-five."
)
_WHY_DOUBLE = (
    "Both forms test on people who took no part in training. The published form tunes on folds "
    "that split a person, and shuffles labels across people with α fixed; the unbiased form "
    "keeps people whole throughout and repeats the whole procedure for each permutation."
)


@dataclass(frozen=True)
class Contrast:
    """Class 0 against class 1, which are regressors of `model`."""

    about: str
    classes: tuple[str, str] = ("1", "5")
    model: str = "i"
    unbiased_model: str = ""  # if it is another
    outer_folds: int | Literal["people"] | None = None  # for the stricter validations
    without_vision: bool = False
    thorough: bool = False  # the matched form and the groups' difference get permutation tests
    figure: str = ""  # the paper's, if it drew this one
    why: str = ""  # the forms differ, beyond how they do in one-vs-five

    @property
    def has_matched_form(self) -> bool:
        return self.model in ("i", "xi") and not self.unbiased_model and not self.outer_folds

    @property
    def models(self) -> set[str]:
        matched = {"i-matched"} if self.has_matched_form else set()
        return {self.model, self.unbiased_model or self.model} | matched


def _control(what: str, model: str, figure: str) -> Contrast:
    about = f"One suitcase against five, allowing for {what}."
    return Contrast(about, ("1", "5"), model, f"{model}-across", figure=figure, why=_WHY_CONTROL)


def _stricter(how: str, outer_folds: int | Literal["people"]) -> Contrast:
    return Contrast(f"One suitcase against five, {how}.", outer_folds=outer_folds, why=_WHY_DOUBLE)


CONTRASTS = {
    "one-vs-five": Contrast(
        "Knowing (one suitcase) against reckless (five).",
        thorough=True,
        figure="Figs. 2 and 3",
        why=_WHY,
    ),
    "one-vs-two": Contrast("Knowing (one suitcase) against reckless (two).", ("1", "2")),
    "one-vs-three": Contrast("Knowing (one suitcase) against reckless (three).", ("1", "3")),
    "one-vs-four": Contrast("Knowing (one suitcase) against reckless (four).", ("1", "4")),
    "two-vs-five": Contrast("Two suitcases against five: both are reckless.", ("2", "5")),
    "one-vs-any": Contrast("One suitcase against any other number.", ("1", "several"), "xi"),
    "no-search-risk": Contrast(
        "One suitcase against five, with no guards.", ("1/0", "5/0"), "iii", figure="Fig. S3A"
    ),
    "no-occipital": Contrast(
        "One suitcase against five without visual cortex, which sees the number of suitcases in "
        "both groups. Judge the groups on this one.",
        without_vision=True,
        thorough=True,
        why=_WHY_OCCIPITAL,
    ),
    "control-variance": _control("the variance of the reward", "vi", "Fig. S3B"),
    "control-value": _control("expected value", "vii", "Fig. S3C"),
    "control-caught": _control("the chance of being caught", "ix", "Fig. S6"),
    "control-reward": _control("the chance of the highest reward", "x", "Fig. S7"),
    "at-search": Contrast("One suitcase against three, as the tunnels appear.", ("1", "3"), "iv"),
    "at-choice": Contrast("One suitcase against three, at the press.", ("1", "3"), "v"),
    "choice": Contrast("Declining against carrying, at the press.", ("no", "yes"), "ii"),
    "choice-screen": Contrast(
        "Declining against carrying, at the prompt.", ("no", "yes"), "ii-prompt"
    ),
    "leave-one-out": _stricter("testing on each person in turn", "people"),
    "half-split": _stricter("training on half of the people and testing on the rest", 2),
    "nested": _stricter("training on four fifths of the people and testing on the rest", 5),
}

# AUC and accuracy in the search-first group, then in the contraband-first group.
_CLASSIFIED: dict[str, tuple[float, ...]] = {
    "one-vs-five": (0.789, 0.71, 0.287, 0.321),
    "one-vs-two": (0.678, 0.553, 0.259, 0.322),
    "one-vs-three": (0.924, 0.796, 0.38, 0.353),
    "one-vs-four": (0.82, 0.757),
    "two-vs-five": (0.243, 0.306),
    "one-vs-any": (0.872, 0.759),
    "no-search-risk": (0.832, 0.709),
    "no-occipital": (0.834, 0.706),
    "control-variance": (0.791, 0.714),
    "control-value": (0.792, 0.717),
    "control-caught": (0.792, 0.718),
    "control-reward": (0.792, 0.717),
    "at-search": (0.384, 0.357, 0.475, 0.372),
    "at-choice": (0.5, 0.428, 0.448, 0.383),
    "choice": (1, 0.998, 0.968, 0.909),
    "choice-screen": (1, 1, 1, 0.994),
    "leave-one-out": (0.944, 0.818, 0.499, 0.5),
    "half-split": (0.765, 0.739, 0.503, 0.505),
    "nested": (0.803, 0.733),
}
_F = {"contraband": 20.7, "search": 131.8, "contraband:search": 10.2, "search:order": 3.27}
_F |= {"contraband:order": 1.23, "contraband:search:order": 3.39}
_CARRIED = {SEARCH_FIRST: (99, 97, 76, 40, 29), CONTRABAND_FIRST: (100, 99, 91, 59, 24)}
_COLUMNS = [(measure, group) for group in _CARRIED for measure in ("auc", "accuracy")]

PAPER_VALUES: dict[tuple, float] = {
    **{
        (name, *column): value
        for name, values in _CLASSIFIED.items()
        for column, value in zip(_COLUMNS, values, strict=False)
    },
    **{("behaviour-anova", "F", "", "", term): value for term, value in _F.items()},
    **{
        ("behaviour-anova", "carry-percent", group, "", guards / 10): percent
        for group, percents in _CARRIED.items()
        for guards, percent in zip(GUARDS, percents, strict=True)
    },
}
