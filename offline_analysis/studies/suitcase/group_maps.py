"""Where activity follows contraband risk, expected value, variance and search risk (model viii)."""

import numpy as np

from offline_analysis.inference import MapTest, cluster_table, sign_flip_test, two_sample_test
from offline_analysis.studies.frame import Context, Method, NotPossible
from offline_analysis.studies.suitcase import figures
from offline_analysis.studies.suitcase.classification import MAP_MODELS, MIN_PEOPLE, betas
from offline_analysis.studies.suitcase.models import MODELS
from offline_analysis.studies.suitcase.trials import GROUPS, cohort

_OVERLAPS = (("value", 1, "higher expected value"), ("variance", -1, "lower variance"))


def _report(context: Context, test: MapTest, method: Method, group: str, name: str, n: int) -> None:
    found, passed = betas(context), test.significant()
    level = name.replace("_", "-")
    for measure, side in (("voxels-positive", 1), ("voxels-negative", -1)):
        p = test.p_cluster[side * test.statistic > 0].min(initial=1.0)
        count = np.sum(side * passed > 0)
        context.result(measure, count, method, group=group, level=level, p_value=p, n=n)
    stem, title = f"{group}_{method}_{level}", f"{level}, {group}, {method}"
    context.map(f"{stem}_t", test.statistic, found.mask, found.affine)
    context.map(f"{stem}_corrected", passed, found.mask, found.affine)
    if passed.any():
        caption = f"{title}: clusters at p ≤ 0.05, family-wise (the paper's Fig. S4)."
        context.figure(stem, figures.brain(passed, found, title, "t"), caption)
    table = cluster_table(passed, found.mask, found.affine, test.p_cluster).drop(columns="cluster")
    context.table(f"{stem}_clusters", table, title, show=method == "unbiased")


def _report_overlaps(
    context: Context, tests: dict[str, MapTest], method: Method, group: str
) -> None:
    """At the cluster-forming height, uncorrected, as in the paper."""
    found, risk = betas(context), tests["contraband_risk"]
    first = risk.statistic > risk.threshold
    for name, side, words in _OVERLAPS:
        second = side * tests[name].statistic > tests[name].threshold
        level, stem = f"contraband-risk and {name}", f"{group}_{method}_overlap-{name}"
        context.result("voxels-shared", np.sum(first & second), method, group=group, level=level)
        context.map(stem, first + 2.0 * second, found.mask, found.affine)
        if first.any() and second.any():
            figure = figures.overlap(first, second, found, ("higher contraband risk", words))
            caption = f"{group}, {method}: overlap at p < 0.001, uncorrected (the paper's Fig. S5)."
            context.figure(stem, figure, caption)


def parametric_maps(context: Context) -> None:
    found, people = betas(context), cohort(context)
    settings = {"permutations": context.options.map_permutations, "two_sided": True}
    settings |= {"seed": context.seed_for("maps"), "cluster_p": 0.002}  # 0.001 on each side
    context.text(
        "The published model strips expected value of contraband risk, and variance of both, as "
        "SPM8 does, so contraband risk is credited with all that they share. In the unbiased "
        "model each gets only what is its own. A map with no significant cluster is not drawn."
    )
    for method, model in MAP_MODELS.items():
        names, stacks = MODELS[model].kept, {}
        for group in GROUPS:
            maps = []
            for subject in people.members(group):
                if len(own := found.maps[subject][model]) == len(names):
                    maps.append([own[name] for name in names])
                else:
                    context.exclude(f"sub-{subject}", "parametric-maps: too few kinds of trial")
            if len(maps) < MIN_PEOPLE:
                context.warn(f"parametric-maps: {group} has fewer than {MIN_PEOPLE} people.")
                continue
            stacks[group] = dict(zip(names, np.stack(maps, axis=1), strict=True))
            tests = {
                name: sign_flip_test(stack, found.mask, **settings)
                for name, stack in stacks[group].items()
            }
            for name, test in tests.items():
                _report(context, test, method, group, name, len(maps))
            _report_overlaps(context, tests, method, group)
        if not stacks:
            raise NotPossible(f"No group has {MIN_PEOPLE} people.")
        for name in names if method == "unbiased" and len(stacks) == 2 else ():
            first, second = (stacks[group][name] for group in GROUPS)
            test = two_sample_test(first, second, found.mask, **settings)
            _report(context, test, method, " minus ".join(GROUPS), name, len(first) + len(second))
    context.methods(
        "Group maps of the parametric regressors were tested by cluster mass (forming at p < 0.001 "
        f"on each side), family-wise over the brain and both signs, with up to "
        f"{context.options.map_permutations} sign flips or regroupings."
    )
