"""Learning during the scan: each run is decoded by a model of the person's earlier runs."""

import logging
from dataclasses import replace
from pathlib import Path

from realtime.models import Assignment
from realtime.presets import Question
from realtime.recording import Scan
from voxcore.bids import Run, find_runs
from voxcore.bids.names import RunName
from voxcore.errors import UserError
from voxcore.live.training import Trainer

log = logging.getLogger(__name__)


class Learner:
    """Trains on the recording itself, so a restart, or another day, carries on where it was."""

    def __init__(self, root: Path, question: Question, mask: Path | None, target: float) -> None:
        self._root = root
        self._question = question
        self._mask, self._target = mask, target
        self._trainers: dict[tuple[str, str], Trainer] = {}
        self._latest: tuple[list[str], Assignment] | None = None
        self._assigned: dict[tuple[str, RunName], Assignment] = {}

    def assign(self, scan: Scan, wait: bool = False) -> Assignment:
        if (name := scan.name) is None or "wanted" not in scan.notes:
            return Assignment(reason="Waiting for the task.")
        if (scan.stream, name) not in self._assigned:
            # Another take of this run shows the same trials, or is the very same recording.
            runs = [
                run
                for run in self._recorded(name)
                if replace(run.name, take=1) != replace(name, take=1)
            ]
            key = f"learnt from, as {name.stem}"
            if key not in scan.notes:
                scan.notes[key] = [run.name.stem for run in runs]
            runs = [run for run in runs if run.name.stem in scan.notes[key]]
            self._assigned[scan.stream, name] = self._trained(name, runs)
        return self._assigned[scan.stream, name]

    def learn(self, scan: Scan) -> None:
        for key in list(self._assigned)[:-4]:
            del self._assigned[key]
        if scan.task is None or (name := scan.name) is None:
            return
        self._latest = None
        outcome = self._trained(name, self._recorded(name))
        if (model := outcome.model) is None:
            log.warning("%s", outcome.reason)
            return
        path = self._root / "sourcedata" / "models" / f"sub-{name.subject}_task-{name.task}.model"
        model.save(path)
        log.info("Learnt from %d trials. The model is in %s", sum(model.about["trials"]), path)

    def _recorded(self, name: RunName) -> list[Run]:
        try:
            runs = find_runs(self._root, name.task, [name.subject])
        except UserError:
            return []
        return [run for run in runs if run.events_path is not None]

    def _trained(self, name: RunName, runs: list[Run]) -> Assignment:
        stems = [run.name.stem for run in runs]
        if not runs:
            return Assignment(reason="No model yet: it learns from this run.")
        if self._latest is None or self._latest[0] != stems:
            try:
                if (person := (name.subject, name.task)) not in self._trainers:
                    preset = self._question.preset(name.task)
                    trainer = Trainer(
                        preset, self._mask, target_accuracy=self._target, strict=False
                    )
                    self._trainers = {person: trainer}
                model = self._trainers[person].train(runs, validated=False)
                outcome = Assignment(model, model.space)
            except UserError as error:
                outcome = Assignment(reason=f"No model yet. {error}", code="no_model")
            except ModuleNotFoundError as error:
                reason = f"No model: {error}. Install the analysis extra, or give --mask."
                outcome = Assignment(reason=reason, code="no_model")
            self._latest = stems, outcome
        return self._latest[1]
