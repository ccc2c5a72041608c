"""A simulated participant who watches a running task, in a scanner that images their answers."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

from pydantic import ValidationError

from scanner_sim.bold import Scan
from scanner_sim.participant import Participant
from scanner_sim.play.faults import Faults
from scanner_sim.play.performance import Performance, series_of
from scanner_sim.play.player import Player
from tasks.schedule import Options, Phase, Row
from voxcore.errors import UserError
from voxcore.wire import Event, Receiver, TaskEnd, TaskStart

_ANSWER_S = 2.0  # real seconds; a task that has taken the first pulses says so at once
_FAREWELL_S = 5.0
_LAG_S = 0.3  # real seconds that a busy computer may add to a message


class ClosedLoop:
    """One run. The task says which, if it is not the `likely` one, and reports each screen."""

    def __init__(
        self,
        person: Participant,
        likely: Phase,
        player: Player,
        receiver: Receiver,
        say: Callable[[str], None] = print,
    ) -> None:
        assert player.box is not None
        self._person, self._player, self._receiver, self._say = person, player, receiver, say
        self._box, self._timeline, self._tr = player.box, player.timeline, person.scanner.tr
        self._timeline.idle = self._listen
        self._start: TaskStart | None = None
        self._task_zero = math.nan  # by the timeline's clock
        self._next_pulse = 0
        self._task_late = 0.0  # protocol seconds, if it missed the first pulses
        self._watching: tuple[Phase, Scan] | None = None
        self._unseen: list[Row] = []
        self._answered: set[int] = set()
        self._ended = False
        # Whatever can be done ahead of time is: an accelerated task won't wait.
        next(iter(Scan(person.scanner, 0, 1)))
        self._likely = likely
        self._scan = cache(partial(Scan, person.scanner, effect=person.effect))
        self._scan(likely.run or 0, likely.volumes)

    def run(
        self, requests: Sequence[str], fault_seed: int, patience: float, heard: bool
    ) -> Performance:
        """Scan one run. `heard` says that the task is known to be listening for pulses."""
        missed = Faults.draw(requests, self._likely.volumes, fault_seed)["missed-trigger"]
        start = self._start_task(missed, patience)
        phase = self._phase(start)
        faults = Faults.draw(requests, phase.volumes, fault_seed)
        if requests:
            self._say(f"Faults: {faults}.")
        self._box.buttons = start.sidecar.get("Buttons", self._box.buttons)
        self._task_late = self._tr * next(n for n in itertools.count() if n not in missed)
        # Pulses that came before the task could hear them are taken to be dummy volumes.
        unheard = self._task_zero - self._timeline.zero - self._task_late / self._timeline.speed
        if not heard and unheard > _LAG_S:
            pulses = round(unheard * self._timeline.speed / self._tr)
            self._timeline.zero += pulses * self._tr / self._timeline.speed
            self._next_pulse -= pulses
        scan = self._scan(phase.run or 0, phase.volumes)
        self._watching = phase, scan
        run = Performance(start.name, series_of(self._person, start.name, phase.volumes), scan)
        self._say(f"Scanning {start.name.stem}: {phase.volumes} volumes.")
        self._player.carry_on(run, faults, self._next_pulse)
        if faults.acquired(run.count) == run.count:
            self._wait(_FAREWELL_S + self._task_late / self._timeline.speed, lambda: self._ended)
        return run

    def _start_task(self, missed: frozenset[int], patience: float) -> TaskStart:
        """Send pulses; if the task was not ready for them, stop and start again, as one would."""
        timeline, tr, dummies = self._timeline, self._tr, self._box.dummies
        give_up = timeline.clock() + patience

        def pulse(index: int) -> None:
            self._next_pulse = index + 1
            if index not in missed:
                self._box.pulse()

        while True:
            timeline.start(at=-dummies * tr)
            count = self._person.paradigm.acquisition.unsteady + 2
            for index in range(-dummies, count + math.ceil(_ANSWER_S * timeline.speed / tr)):
                timeline.at(index * tr, partial(pulse, index))
            timeline.run(until=lambda: self._start)
            timeline.clear()
            self._wait(max(1, 3 * tr / timeline.speed), lambda: self._start)
            if self._start:
                return self._start
            if timeline.clock() > give_up:
                raise UserError(
                    f"no task has started in {patience:g} s. Run it with --trigger "
                    f"{self._box.port.name} --to {self._receiver.address} "
                    f"--speed {timeline.speed:g}."
                )
            self._say("The task did not take the triggers. Starting the scan again.")

    def _phase(self, start: TaskStart) -> Phase:
        person, name = self._person, start.name
        if (name.subject, name.task) != (person.subject, person.paradigm.task):
            raise UserError(
                f"the task is running {name.task} for sub-{name.subject}, but this scanner holds "
                f"sub-{person.subject} for {person.paradigm.name}. Give both the same study and "
                "--subject."
            )
        ours = {"Speed": self._timeline.speed, "RepetitionTime": self._tr}
        for setting, value in ours.items():
            if start.sidecar.get(setting, value) != value:
                raise UserError(
                    f"the task's {setting} is {start.sidecar[setting]}, but the scanner's is "
                    f"{value:g}. Give both the same."
                )
        try:
            options = Options.model_validate(start.sidecar.get("Design", person.options))
        except ValidationError:
            raise UserError("the task's design can't be read. Use one voxloop for both.") from None
        plan = person.plan if options == person.options else person.plan_for(options)
        return plan.run(name.run or 1)

    def _wait(self, seconds: float, until: Callable[[], object]) -> None:
        deadline = self._timeline.clock() + seconds
        while not until() and self._timeline.clock() < deadline:
            self._listen(0.05)

    def _listen(self, seconds: float) -> None:
        while delivery := self._receiver.receive(seconds):
            self._receiver.acknowledge(delivery)
            message, seconds = delivery.message, 0.0
            if isinstance(message, TaskStart) and self._start is None:
                self._start, self._task_zero = message, delivery.received - message.age
            elif self._start is None or message.stream != self._start.stream:
                continue
            elif isinstance(message, Event):
                self._unseen.append(message.row)
            elif isinstance(message, TaskEnd):
                self._ended = True
                if message.aborted:
                    self._timeline.clear()
        while self._watching and self._unseen:
            self._see(self._unseen.pop(0), *self._watching)

    def _see(self, row: Row, phase: Phase, scan: Scan) -> None:
        """Make up the participant's mind at a trial's first screen."""
        number = row.get("trial", 0)
        if number in self._answered or number not in range(1, len(phase.trials) + 1):
            return
        self._answered.add(number)
        planned = phase.trials[int(number) - 1]
        expected = planned.timeline().get(row.get("event", ""), (planned.onset,))[0]
        trial = replace(
            planned,
            onset=planned.onset + row["onset"] - expected + self._task_late,
            facts={name: row.get(name, value) for name, value in planned.facts.items()},
        )
        response = self._person.respond(phase, trial)
        scan.add(self._person.activity(phase, trial, response))
        if response:
            press = partial(self._box.press, response.button)
            self._timeline.at(trial.window_opens + response.time, press)
