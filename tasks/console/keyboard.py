"""The keyboard, and the boxes that act as one, through PsychoPy."""

from psychopy import logging
from psychopy.hardware import keyboard

from tasks.console.inputs import Clock, Signal
from tasks.console.wiring import Port, key_name
from voxcore.errors import UserError, suggest

_QUEUE_DELAY = 0.05  # the longest that a key is expected to take to reach the queue


class KeyboardInput:
    """Every key that has a role, however briefly it is down and whichever window has the focus."""

    problem: str | None = None
    unknown: str | None = None

    def __init__(self, port: Port, clock: Clock) -> None:
        if not keyboard.havePTB:
            raise UserError(
                "PsychoPy can't load Psychtoolbox, and without it short triggers are lost. Run "
                "`pip install psychtoolbox`; on Debian also install libjack-jackd2-0."
            )
        names = sorted({key_name(name) for name in keyboard.keyNames.values()})
        for code in port.roles:
            if code not in names:
                raise UserError(f"there is no key '{code}'. {suggest(code, names)}")
        self._roles, self._clock = port.roles, clock
        self._device = keyboard.KeyboardDevice(backend="ptb", muteOutsidePsychopy=False)
        self._device.clearEvents()
        self._down: list[keyboard.KeyPress] = []
        self._polled = clock.now()

    def poll(self) -> list[Signal]:
        # The first call misses keys already released and the second those still down. A key held
        # across polls comes from both, and == compares only names, so repeats go by identity.
        down = self._device.getKeys(waitRelease=False)
        released = self._device.getKeys(waitRelease=True)
        known = {id(key) for key in self._down}
        fresh = {id(key): key for key in (*down, *released) if id(key) not in known}
        gone = {id(key) for key in released}
        self._down = [key for key in (*self._down, *down) if id(key) not in gone]

        # PsychoPy's clock may be wall time, so only a key's age is taken from it, and an
        # adjustment of that clock can't move a key out of the time since the last poll.
        their_now, now = logging.defaultClock.getTime(), self._clock.now()
        earliest = self._polled - _QUEUE_DELAY * self._clock.speed
        self._polled = now
        signals = []
        for key in sorted(fresh.values(), key=lambda key: key.tDown):
            if roles := self._roles.get(code := key_name(key.name)):
                pressed = now - (their_now - key.tDown) * self._clock.speed
                signals.append(Signal(pressed if earliest <= pressed <= now else now, code, roles))
            else:
                self.unknown = code
        return signals

    def close(self) -> None:
        self._device.stop()
