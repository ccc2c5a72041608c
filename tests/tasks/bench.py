"""Real equipment for tests and the benchmark: an X server, its keyboard, a pty, and the command."""

import os
import re
import subprocess
import sys
import threading
import time
import tty
from contextlib import contextmanager

import pandas as pd
from Xlib import XK, X, display
from Xlib.ext import xtest

from tests.waiting import wait_until


def table(path):
    return pd.read_csv(path, sep="\t", dtype={"button": str, "key": str})


@contextmanager
def x_server(size="800x600"):
    """Yields the name of a new virtual display."""
    readable, writable = os.pipe()
    command = ["Xvfb", "-displayfd", str(writable), "-screen", "0", f"{size}x24", "-noreset"]
    with subprocess.Popen(command, pass_fds=[writable], stderr=subprocess.DEVNULL) as server:
        os.close(writable)
        with os.fdopen(readable) as pipe:
            number = pipe.readline().strip()
        try:
            yield f":{number}"
        finally:
            server.terminate()


class Keys:
    """Presses keys as a USB trigger box does: down, then up 2 ms later."""

    def __init__(self, name):
        self.connection = display.Display(name)
        self.lock = threading.Lock()

    def press(self, key, width=0.002):
        """Returns when the key went down, by `time.perf_counter`."""
        with self.lock:
            code = self.connection.keysym_to_keycode(XK.string_to_keysym(key))
            xtest.fake_input(self.connection, X.KeyPress, code)
            pressed = time.perf_counter()
            self.connection.flush()
            time.sleep(width)
            xtest.fake_input(self.connection, X.KeyRelease, code)
            self.connection.sync()
        return pressed


class SerialBox:
    """The far end of a serial cable."""

    def __init__(self):
        self.far, self.near = os.openpty()
        tty.setraw(self.near)
        self.port = os.ttyname(self.near)

    def press(self, key):
        sent = time.perf_counter()
        os.write(self.far, key.encode("latin-1"))
        return sent

    def close(self):
        os.close(self.far)
        os.close(self.near)


def send_pulses(press, count, period, key="5"):
    """Pulses paced to absolute deadlines. Returns when each was sent."""
    start, sent = time.perf_counter(), []
    for number in range(count):
        time.sleep(max(0, start + number * period - time.perf_counter()))
        sent.append(press(key))
    return sent


class Command:
    """A running `voxloop` command and the lines that it has printed."""

    def __init__(self, *arguments, screen=None, python=("-m", "voxloop")):
        environment = {name: value for name, value in os.environ.items() if name != "DISPLAY"}
        self.process = subprocess.Popen(
            [sys.executable, *python, *map(str, arguments)],
            env=environment | ({"DISPLAY": screen} if screen else {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        )
        self.lines = []
        self._read = 0
        self._reader = threading.Thread(target=lambda: self.lines.extend(self.process.stdout))
        self._reader.start()

    @property
    def text(self):
        return "".join(self.lines)

    def next_line(self):
        """The next line not yet looked at, or None once the command has ended."""
        wait_until(lambda: self._read < len(self.lines) or not self._reader.is_alive(), 900)
        self._read += 1
        return self.lines[self._read - 1] if self._read <= len(self.lines) else None

    def expect(self, words):
        while words not in (line := self.next_line() or ""):
            assert line, f"ended without '{words}':\n{self.text}"
        return line

    def finish(self):
        self._reader.join(900)
        return self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.finish()
        self.process.stdout.close()


def act_out(task, keys, press, speed):
    """Be operator, scanner and a participant who keeps pressing one button, to the task's end."""
    over = threading.Event()

    def participant_and_operator():
        while not over.wait(0.01):
            press("1")
            if any("Enter" in line for line in task.lines[-1:]):
                keys.press("Return")

    hands = threading.Thread(target=participant_and_operator)
    hands.start()
    try:
        while line := task.next_line():
            if found := re.search(r"Set the scanner to (\d+) volumes at TR (\S+)", line):
                volumes, tr = int(found[1]), float(found[2])
            elif "waiting for the trigger" in line:
                send_pulses(press, volumes, tr / speed)
    finally:
        over.set()
        hands.join()
