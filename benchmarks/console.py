"""Triggers received, their timestamps, and stimulus onsets, under Xvfb with a pty.

`--full` presents a whole face run (seven minutes) in place of its first six trials.
"""

import multiprocessing
import os
import socket
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from Xlib import X, display

from benchmarks.harness import Row, show
from tasks.console.rig import Rig, open_rig
from tasks.console.site import Site
from tasks.console.wiring import wire
from tasks.paradigms import get_paradigm
from tasks.schedule import Options
from tests.tasks.bench import Command, Keys, SerialBox, send_pulses, table, x_server

PULSES, PERIOD = 1000, 0.0113  # no multiple of a frame, so pulses fall all over it
FRAME = 1 / 60
SCANNER_RATE = 1.001
_BANNER = (400, 438)  # a pixel that is red while a placeholder face is up, on 800 × 600


def _pulse_box(screen: str, box: SerialBox | None, sent: Any) -> None:
    sent[:] = send_pulses(box.press if box else Keys(screen).press, len(sent), PERIOD)


def _while_drawing(rig: Rig, screen: str, box: SerialBox | None, poll: Any) -> np.ndarray:
    """Have another process send the pulses while this one redraws and polls at 60 Hz."""
    context = multiprocessing.get_context("fork")
    sent = context.RawArray("d", PULSES)
    sender = context.Process(target=_pulse_box, args=(screen, box, sent))
    picture = get_paradigm("suitcase").plan("01").run(1).trials[0].steps[2].screen
    rig.show(picture)
    sender.start()
    while sender.is_alive():
        rig.show(picture)
        poll()
        time.sleep(FRAME - time.perf_counter() % FRAME)
    time.sleep(0.2)
    poll()
    return np.array(sent)


def _trigger_rows(link: str, sent: np.ndarray, stamps: list[float], note: str = "") -> list[Row]:
    count = f"{len(stamps)} of {PULSES} received. {note}".strip()
    rows = [Row(f"Triggers lost, {link}", PULSES - len(stamps), "pulses", note=count)]
    if len(stamps) == PULSES:
        errors = np.abs(np.array(stamps) - sent) * 1000
        spread = f"99th percentile {np.percentile(errors, 99):.2f} ms, worst {errors.max():.2f} ms"
        rows.append(Row(f"Median timestamp error, {link}", float(np.median(errors)), note=spread))
    return rows


def _triggers(screen: str) -> list[Row]:
    os.environ["DISPLAY"] = screen
    with closing(SerialBox()) as box:
        wiring = wire(Site(), f"serial:{box.port}")
        wiring.ports["keyboard"].roles["5"] = ("trigger",)
        with open_rig(Site(), wiring) as rig:
            rows = _trigger_rows("serial", _while_drawing(rig, screen, box, rig.poll), rig.pulses)
            rig.pulses.clear()
            sent = _while_drawing(rig, screen, None, rig.poll)

            from psychopy.hardware.keyboard import Keyboard

            usual, keys = Keyboard(), []
            _while_drawing(rig, screen, None, lambda: keys.extend(usual.getKeys(waitRelease=False)))
            note = f"PsychoPy's getKeys(waitRelease=False): {len({id(key) for key in keys})}."
            return _trigger_rows("2 ms key", sent, rig.pulses, note) + rows


def _watch_for_face(screen: display.Display, due: float) -> float:
    """When the face reached the X server's own pixels."""
    time.sleep(max(0.0, due - 0.6 - time.perf_counter()))
    while time.perf_counter() < due + 1:
        if screen.screen().root.get_image(*_BANNER, 1, 1, X.ZPixmap, 0xFFFFFF).data[0] < 128:
            return time.perf_counter()
        time.sleep(0.0005)
    raise RuntimeError("a face never appeared")


def _onsets(screen: str, trials: int) -> list[Row]:
    run = get_paradigm("faces").plan("01", Options(trials=trials)).run(1)
    keys, watcher = Keys(screen), display.Display(screen)
    with (
        tempfile.TemporaryDirectory() as out,
        socket.create_server(("127.0.0.1", 0)) as hung_service,
        Command(
            *("task", "faces", "--subject", "01", "--run", 1, "--out", out, "--no-prompt"),
            *("--trials", trials, "--to", f"tcp://127.0.0.1:{hung_service.getsockname()[1]}"),
            screen=screen,
        ) as task,
    ):
        task.expect("waiting for the trigger")
        pulses = (keys.press, run.volumes, 2 * SCANNER_RATE)
        scanner = threading.Thread(target=send_pulses, args=pulses)
        zero = time.perf_counter()
        scanner.start()
        due = zero + np.array([trial.onset for trial in run.trials]) * SCANNER_RATE
        seen = np.array([_watch_for_face(watcher, onset) for onset in due])
        scanner.join()
        task.finish()
        logged = zero + table(next(Path(out).rglob("*_events.tsv"))).onset * SCANNER_RATE
    errors, misreports = np.abs(seen - due) * 1000, np.abs(seen - logged) * 1000
    return [
        Row(
            f"Worst onset error, {run.volumes} volumes, scanner clock 0.1% slow",
            float(errors.max()),
            peer="one 60 Hz frame",
            theirs=FRAME * 1000,
            target=1,
            note=f"median {np.median(errors):.2f} ms over {trials} faces; the clocks drift "
            f"{(SCANNER_RATE - 1) * run.trials[-1].onset * 1000:.0f} ms apart",
        ),
        Row("Worst onset error by the logged flips", float(np.abs(logged - due).max() * 1000)),
        Row(
            "Worst gap between logged and seen onset",
            float(misreports.max()),
            note=f"median {np.median(misreports):.2f} ms",
        ),
    ]


def measure(full: bool = False) -> list[Row]:
    with x_server("800x600") as screen:
        onsets = _onsets(screen, trials=40 if full else 6)
        # PsychoPy never lets go of its display, so it gets a process that ends before Xvfb does.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(_triggers, screen).result() + onsets


if __name__ == "__main__":
    show(measure(full="--full" in sys.argv))
