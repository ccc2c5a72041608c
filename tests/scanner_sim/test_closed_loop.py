import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import serial

from scanner_sim import Participant
from scanner_sim.play.ports import Keyboard, open_serial
from scanner_sim.play.session import Setup, play_closed_loop
from tasks.schedule import Options
from voxcore.bids import read_events
from voxcore.bids.names import RunName
from voxcore.errors import UserError
from voxcore.wire import Event, RunEnd, Sender, TaskEnd, TaskStart, Volume

SHORT = Options(runs=2, trials=2)


@pytest.mark.parametrize("name", ["pty", "socket://127.0.0.1:0"])
def test_serial_lines_carry_every_byte(name):
    with closing(open_serial(name, 57600)) as port:
        with serial.serial_for_url(port.name.removeprefix("serial:"), timeout=30) as line:
            port.connect(30)
            for code in ("5", "0x10", "0x0d", "a"):
                port.send(code)
            assert line.read(4) == b"5\x10\ra"
        for _ in range(3):
            port.send("5")  # a task that has gone must not stop the scanner


WINDOW = """
import pyglet
window, keys = pyglet.window.Window(fullscreen=True), []
window.on_key_press = lambda symbol, modifiers: keys.append(chr(symbol))
window.dispatch_events()
window.activate()
print("open", flush=True)
while len(keys) < 3:
    window.dispatch_events()
    __import__("time").sleep(0.01)
print("".join(keys))
"""


def test_keys_reach_a_window(monkeypatch):
    command = ["Xvfb", "-displayfd", "1", "-screen", "0", "320x240x24", "-nolisten", "tcp"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            monkeypatch.setenv("DISPLAY", f":{server.stdout.readline().strip()}")
            with (
                subprocess.Popen([sys.executable, "-c", WINDOW], stdout=subprocess.PIPE) as window,
                closing(Keyboard("5")) as keyboard,
            ):
                try:
                    assert window.stdout.readline().strip() == b"open"
                    for key in ("5", "t", "equal"):
                        keyboard.send(key)
                    assert window.communicate(timeout=60)[0].strip() == b"5t="
                finally:
                    window.kill()
        finally:
            server.terminate()


def start_scanner(pool, person, service, speed, **options):
    """The scan under way, and what it says to give the task."""
    lines = queue.Queue()
    setup = Setup(service.address, serial="socket://127.0.0.1:0", speed=speed, **options)
    scan = pool.submit(play_closed_loop, person, 1, "tcp://127.0.0.1:0", setup, lines.put)
    while "Give the task:" not in (line := lines.get(timeout=120)):
        pass
    return scan, line.partition("task:")[2].split()


def test_the_real_task_gets_the_persons_answers_and_the_volumes_follow(tmp_path, service):
    person = Participant("faces", "04", effect=20, resolution=10)
    with ThreadPoolExecutor() as pool:
        scan, arguments = start_scanner(pool, person, service, speed=4, timeout=120)
        task = "task faces --subject 04 --run 2 --runs 2 --trials 2 --no-window"
        command = [sys.executable, "-m", "voxloop", *task.split(), "--out", tmp_path, *arguments]
        subprocess.run(command, check=True)
        scan.result()
    expected, null = (
        Participant("faces", "04", effect=effect, resolution=10, options=SHORT).run(2)
        for effect in (20, 0)
    )
    events = read_events(expected.name.path(tmp_path, "events.tsv"))
    assert events.response.tolist() == expected.events.response.tolist()
    volumes = np.stack([volume.voxels for volume in service.of(Volume)], axis=-1).astype(float)
    assert np.linalg.norm(volumes - expected.data) < 0.5 * np.linalg.norm(volumes - null.data)
    assert service.of(Volume)[0].series.name == expected.name


def fake_task(arguments):
    return serial.serial_for_url(arguments[1][7:], timeout=60), Sender(arguments[3])


def test_a_task_that_is_not_ready_gets_a_new_start_and_its_abort_ends_the_scan(service):
    person = Participant("faces", resolution=12)
    with ThreadPoolExecutor() as pool:
        scan, arguments = start_scanner(pool, person, service, speed=20, delay=0)
        line, sender = fake_task(arguments)
        with line, sender:
            assert line.read(28 + 2) == b"5" * 30  # the whole first attempt is ignored
            sender.send(TaskStart(stream="a", name=person.name(1), age=0.1))
            trial = person.plan.run(1).trials[1]
            sender.send(Event(stream="a", number=0, row=person.paradigm.events(trial)[0]))
            while (key := line.read(1)) == b"5":
                pass
            sender.send(TaskEnd(stream="a", aborted=True))
            scan.result()
    assert key.decode() == "12346"[int(person.respond(person.plan.run(1), trial).button) - 1]
    assert service.of(RunEnd)[0].aborted and len(service.of(Volume)) < 206


def test_another_persons_task_is_refused(service):
    with ThreadPoolExecutor() as pool:
        scan, arguments = start_scanner(pool, Participant("faces", resolution=12), service, 20)
        line, sender = fake_task(arguments)
        with line, sender, pytest.raises(UserError, match="holds sub-01"):
            sender.send(TaskStart(stream="a", name=RunName("02", "faces", 1)))
            scan.result()
    assert not service.messages
