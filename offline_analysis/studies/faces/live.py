"""The across-participant model, saved for `voxloop serve`."""

from dataclasses import replace

import numpy as np

from offline_analysis.studies.faces.cohort import cohort
from offline_analysis.studies.frame import Context, NotPossible
from tasks.paradigms import get_paradigm
from voxcore.bids import Run

FILE_NAME = "across-participants.model"


def live_model(context: Context) -> None:
    """A model of felt old or new for anyone, trained through the live pipeline."""
    from voxcore.live.training import train

    options, people = context.options, cohort(context).people
    if len(people) < 2:
        raise NotPossible("It needs at least two people. For one, use `voxloop train`.")
    trials_a_run = np.mean([len(cohort(context).trials[p.subject]) / len(p.runs) for p in people])
    each = max(1, round(options.model_trials / trials_a_run / len(people)))
    runs = [run for person in people for run in _spread(person.runs, each)]
    if not all("felt" in run.events() for run in runs):
        raise NotPossible("The events need a column `felt` (old or new), as `voxloop task` writes.")
    preset = replace(get_paradigm(context.study.name).preset, label_column="felt")
    model = train(runs, preset, mask=options.mask)
    model.save(context.out / FILE_NAME)

    tested = model.about["validation"]
    for measure in ("accuracy", "coverage", "accuracy_when_decided"):
        if tested[measure] is not None:
            context.result(measure, tested[measure], n=len(people))
    context.text(
        f"{FILE_NAME} tells whether a face feels old or new. It learnt from {len(runs)} runs of "
        f"{len(people)} people, passed through the live pipeline, and was right in "
        f"{tested['correct']} of {tested['trials']} trials of people whom it had not seen. Use it "
        f"with: voxloop serve --model {FILE_NAME} --out DIR"
    )


def _spread(runs: tuple[Run, ...], count: int) -> list[Run]:
    """Up to `count` runs, evenly spaced over the session."""
    count = min(count, len(runs))
    return [runs[(2 * k + 1) * len(runs) // (2 * count)] for k in range(count)]
