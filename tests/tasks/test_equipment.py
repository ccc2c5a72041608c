"""The commands in real PsychoPy under Xvfb, driven by real key presses and a pty."""

import json
import re
import socket
import subprocess
import threading
import time
from contextlib import closing

import numpy as np
import pytest
from PIL import ImageGrab

from tasks.console.inputs import Clock, SerialInput
from tasks.console.painter import Painter
from tasks.console.site import ScreenSettings
from tasks.console.wiring import Port
from tasks.paradigms import get_paradigm
from tasks.schedule import Options
from tasks.screens import Picture, Screen, message
from tests.tasks.bench import (
    Command,
    Keys,
    SerialBox,
    act_out,
    send_pulses,
    table,
    x_server,
)
from tests.waiting import wait_until
from voxcore.errors import UserError
from voxcore.wire import Receiver


@pytest.fixture(scope="module")
def screen():
    with x_server("640x480") as name:
        yield name


@pytest.fixture
def keys(screen):
    keys = Keys(screen)
    yield keys
    keys.connection.close()


@pytest.fixture
def box():
    with closing(SerialBox()) as box:
        yield box


@pytest.mark.parametrize(
    ("study", "link", "extra"),
    [
        ("suitcase", "key", []),
        ("faces", "serial", ["--faces", "REAL"]),
        ("faces-implicit", "key", ["--faces", "placeholder"]),
        ("honesty-fast", "key", ["--language", "zh"]),
        ("honesty-slow", "serial", []),
    ],
)
def test_each_protocol_from_first_screen_to_last(
    screen, keys, box, tmp_path, request, study, link, extra
):
    extra = [request.getfixturevalue("data") / "faces" if one == "REAL" else one for one in extra]
    trigger, press = ("key:5", keys.press) if link == "key" else (f"serial:{box.port}", box.press)
    design = ["--runs", 2, "--trials", 4, "--speed", 40, "--trigger", trigger, *extra]
    with Command(
        "task", study, "--subject", "01", "--out", tmp_path, *design, screen=screen
    ) as task:
        act_out(task, keys, press, speed=40)
        assert task.finish() == 0, task.text
    assert "All done" in task.text, task.text
    paradigm = get_paradigm(study)
    sidecars = {path: json.loads(path.read_bytes()) for path in tmp_path.rglob("*_events.json")}
    takes = sorted(sidecars, key=lambda path: sidecars[path]["Sequence"])
    plan = paradigm.plan("01", Options(**sidecars[takes[0]]["Design"]))
    for path, phase in zip(takes, plan.phases, strict=True):
        events = table(path.with_suffix(".tsv"))
        assert (sidecars[path]["Phase"], sidecars[path]["Completed"]) == (phase.name, True)
        assert set(events.columns) <= set(sidecars[path])
        assert list(events.trial.unique()) == [trial.number for trial in phase.trials]
        if phase.run:
            assert events.response.notna().any()
            assert len(table(str(path).replace("events.json", "triggers.tsv"))) == phase.volumes
            if "honesty" in study:
                assert set(events.truth_source) == {"questionnaire"}
                assert set(events.truth) == {"no"}  # the left button, pressed throughout
    assert ("Payout" in task.text) == (study == "suitcase")
    if study == "honesty-fast":
        report = subprocess.run(["bids-validator-deno", tmp_path], capture_output=True, text=True)
        assert report.returncode == 0, report.stdout


def test_the_plain_command_takes_every_pulse_and_survives_a_kill(screen, keys, tmp_path):
    arguments = ["--subject", "01", "--run", 1, "--out", tmp_path, "--trigger", "key:5"]
    stem = tmp_path / "sub-01/func/sub-01_task-faces_run-01"
    with Command("task", "faces", *arguments, "--no-prompt", screen=screen) as task:
        task.expect("waiting for the trigger")
        send_pulses(keys.press, 99, 0.01)
        keys.press("KP_Begin", width=0.1)  # the keypad's 5, held across many polls
        wait_until(lambda: len(table(f"{stem}_events.tsv")))
        keys.press("6")
        task.expect("Trial 1 of 40")
        task.process.kill()
    assert "REHEARSAL" in task.text
    assert len(table(f"{stem}_triggers.tsv")) == 100
    assert table(f"{stem}_events.tsv").response[0] == "hc_new"
    sidecar = json.loads(stem.with_name(f"{stem.name}_events.json").read_bytes())
    assert (sidecar["Completed"], sidecar["PlaceholderFaces"]) == (False, True)


def test_without_a_window_or_psychopy_over_a_socket(tmp_path, address):
    bare = "import sys; sys.modules['psychopy'] = None; from voxloop.cli import main; main()"
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        Receiver(address) as first,
        Receiver("tcp://127.0.0.1:0") as second,
        Command(
            *("task", "faces", "--subject", "01", "--run", 1, "--out", tmp_path, "--no-window"),
            *("--trigger", f"serial:socket://127.0.0.1:{server.getsockname()[1]}"),
            *("--to", address, "--to", second.address, "--speed", 2),
            python=("-c", bare),
        ) as task,
    ):
        task.expect("waiting for the trigger")
        with server.accept()[0] as cable:
            cable.sendall(b"5")
            heard = {first: [], second: []}
            while any(kinds[-1:] != ["task_end"] for kinds in heard.values()):
                for receiver, kinds in heard.items():
                    if delivery := receiver.receive(0.01):
                        kinds.append(delivery.message.kind)
                        receiver.acknowledge(delivery)
                        if receiver is first and kinds[-1] == "event":
                            task.process.terminate()
        assert task.finish() == 0
    assert heard[first] == heard[second] == ["task_start", "trigger", "event", "task_end"]
    assert "ABORTED" in task.text


def test_check_measures_the_tr_and_finds_a_crossed_button(screen, box, tmp_path, address):
    site = tmp_path / "site.toml"
    site.write_text(
        f"[screen]\nmirror = 'horizontal'\n[scanner]\ntr = 0.5\n[service]\naddress = '{address}'\n"
        f"[trigger]\ndevice = 'syncbox'\nport = '{box.port}'\n"
    )
    done = threading.Event()
    with (
        Receiver(address) as service,
        Command("check", "--site", site, "--out", tmp_path, "--wait", 60, screen=screen) as check,
    ):
        while "Start a test scan" not in check.text:
            assert check.process.poll() is None, check.text
            service.receive(0.02)
        seen = np.asarray(ImageGrab.grab(xdisplay=screen))

        def scan():
            start, count = time.perf_counter(), 0
            while not done.wait(start + (count := count + 1) * 0.5 - time.perf_counter()):
                box.press("s")

        threading.Thread(target=scan).start()
        try:
            for key in "abdd":
                check.expect("Press button")
                box.press(key)
        finally:
            done.set()
        assert check.finish() == 1
    assert float(re.search(r"measured TR (\S+) s", check.text)[1]) == pytest.approx(0.5, abs=0.05)
    verdicts = dict(re.findall(r"^ (\S.*?)  +(ok|failed|warning)", check.text, re.MULTILINE))
    assert [part for part, verdict in verdicts.items() if verdict == "failed"] == ["button 3"]
    assert verdicts["service"] == verdicts["fonts"] == verdicts["button 4 / right"] == "ok"
    # "RIGHT" is longer than "LEFT", and the mirror puts it on the left.
    middle = seen[230:250, :, 2] > 128
    assert middle[:, 10:110].sum() > middle[:, -110:-10].sum() > 0


@pytest.mark.parametrize(
    ("has_display", "message"), [(False, "no display"), (True, "there is no screen 3")]
)
def test_a_missing_screen_is_refused(screen, tmp_path, has_display, message):
    (tmp_path / "site.toml").write_text("[screen]\nnumber = 3")
    arguments = ["suitcase", "--subject", "01", "--out", tmp_path, "--site", tmp_path / "site.toml"]
    with Command("task", *arguments, screen=screen if has_display else None) as task:
        assert task.finish() == 1
    assert message in task.text
    assert "Traceback" not in task.text


def collect(source, count):
    signals = []
    wait_until(lambda: signals.extend(source.poll()) or len(signals) >= count)
    return [signal.roles[0] for signal in signals]


def test_a_bit_mask_box_counts_a_held_button_once(box):
    port = Port(bit_mask=True, roles={"0x10": ("trigger",), "0x01": ("1",)})
    with closing(SerialInput(box.port, port, Clock())) as source:
        box.press("\x01\x11\x01\x00\x10\x10\x00\x01")
        assert collect(source, 5) == ["1", "trigger", "trigger", "trigger", "1"]


def test_an_unplugged_port_is_reported_and_reopened():
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"socket://127.0.0.1:{server.getsockname()[1]}"
        with closing(SerialInput(url, Port(roles={"s": ("trigger",)}), Clock())) as source:
            server.accept()[0].close()
            wait_until(lambda: source.problem)
            with server.accept()[0] as cable:
                wait_until(lambda: not source.problem)
                cable.sendall(b"Ss")
                assert collect(source, 1) == ["trigger"]


def test_what_cannot_be_drawn_is_found_before_the_run(tmp_path):
    painter = Painter((800, 600), ScreenSettings())
    (tmp_path / "face.jpg").write_text("not an image")
    with pytest.raises(UserError, match="can't read the image"):
        painter.verify([Screen((Picture(str(tmp_path / "face.jpg"), 0.4, 0.5),))])
    with pytest.raises(UserError, match="no font"):
        painter.verify([message("Is \U000f1234 a letter?")])


def test_long_questions_wrap_and_chinese_is_not_boxes():
    painter = Painter((800, 600), ScreenSettings())
    for text in ("word " * 40, "W" * 200, "冰是冷的吗？" * 33):
        width, height = painter.paint(message(text)).size
        assert width <= 800
        assert 100 < height <= 600
    assert painter.paint(message("冰")).tobytes() != painter.paint(message("火")).tobytes()
