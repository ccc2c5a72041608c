"""The real command, killed, cut off and out of disk."""

import contextlib
import socket
import threading
from collections import Counter

import numpy as np
import pandas as pd
import pytest

from realtime.recording.journal import Journal
from tests.realtime.rig import NAME, messages, recorded, send, table, tell
from voxcore.wire import Sender, Volume
from voxcore.wire.security import split_address
from voxloop.processes import Command


class Cable:
    """A TCP relay whose connections can be cut in the middle of a message."""

    def __init__(self, address):
        self.target, self.cut_after = split_address(address), None
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with contextlib.suppress(OSError):
            while near := self.listener.accept()[0]:
                try:
                    far = socket.create_connection(self.target)
                except OSError:
                    near.close()
                    continue
                for ends in ((near, far), (far, near)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self.carry, args=ends, daemon=True).start()

    def carry(self, source, sink):
        with contextlib.suppress(OSError), source:
            while chunk := source.recv(1 << 16):
                if self.cut_after is not None and len(chunk) > self.cut_after:
                    sink.sendall(chunk[: self.cut_after])
                    self.cut_after = None
                    break
                sink.sendall(chunk)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


def on_disk(out, copy):
    copy.write_bytes(next(out.glob("sourcedata/voxloop/scan-*/journal")).read_bytes())
    with contextlib.closing(Journal(copy)) as journal:
        return {message.index for _, message, _ in journal.recover()}


def test_two_hundred_faults_lose_nothing_and_change_nothing(clean, model_file, tmp_path, address):
    data, rows, expected = clean
    out, rng = tmp_path / "out", np.random.default_rng(5)
    task, queue, ends = messages(data, rows)
    faults = Counter(kill=5, cut=8, sender_restart=17, repeat=80, swap=70, late=20)
    for kind in ("swap", "late"):
        for place in rng.integers(1, 110, faults[kind]):
            queue.insert(place + (1 if kind == "swap" else rng.integers(4, 40)), queue.pop(place))
    for place in rng.integers(1, 120, faults["repeat"]):
        queue.insert(place, [*task, *queue][rng.integers(len(task) + place)])
    kinds = [kind for kind in ("kill", "cut", "sender_restart") for _ in range(faults[kind])]
    strikes = dict(zip(rng.choice(np.arange(3, 195), len(kinds), False), kinds, strict=True))
    assert faults.total() >= 200
    acknowledged = set()

    def note(message):
        if isinstance(message, Volume):
            acknowledged.add(message.index)

    with contextlib.ExitStack() as stack:

        def start():
            command = Command("serve", "--out", out, "--model", model_file, "--listen", address)
            stack.enter_context(command).expect("ready")
            return command

        service, cable = start(), Cable(address)
        stack.callback(cable.listener.close)
        sender = stack.enter_context(Sender(cable.address, on_ack=note))
        send(sender, task)
        for place, message in enumerate(queue):
            strike = strikes.get(place)
            if strike == "cut":
                cable.cut_after = int(rng.integers(1, 60))
            sender.send(message)
            if strike in ("kill", "sender_restart"):
                sender.flush(rng.uniform(0, 0.003))  # somewhere in the handling of that message
            if strike == "kill":
                service.process.kill()
                service.process.wait()
                assert acknowledged <= on_disk(out, tmp_path / "copy")
                service = start()
            elif strike == "sender_restart":
                sender.close()
                sender = stack.enter_context(Sender(cable.address, on_ack=note))
                send(sender, queue[place - 2 : place + 1])
            assert sender.flush(120)
        send(sender, ends)
        service.interrupt()
        service.wait()
    np.testing.assert_array_equal(recorded(out), data)
    assert len(list(out.rglob("*_bold.nii.gz"))) == 1
    pd.testing.assert_frame_equal(table(out, "decoded"), table(expected, "decoded"))
    found, clean_volumes = (
        table(each, "volumes").drop(columns="latency_ms") for each in (out, expected)
    )
    pd.testing.assert_frame_equal(found, clean_volumes)
    assert "<h1" in NAME.path(out, "report.html").read_text("utf-8")


def test_a_full_disk_is_an_alarm_and_no_volume_is_lost(clean, model_file, tmp_path):
    resource = pytest.importorskip("resource")
    data, rows, expected = clean
    serve = ("serve", "--out", tmp_path, "--model", model_file, "--listen", "tcp://127.0.0.1:0")
    with Command(*serve) as service, Sender(tell(service)[0]) as sender:
        unlimited = resource.RLIM_INFINITY
        resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (500_000, unlimited))
        for batch in messages(data, rows):
            for message in batch:
                sender.send(message)
        assert "Free some disk space" in service.expect("ALARM: Can't write")
        assert sender.pending > 90
        resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
        assert sender.flush(120)
    np.testing.assert_array_equal(recorded(tmp_path), data)
    pd.testing.assert_frame_equal(table(tmp_path, "decoded"), table(expected, "decoded"))
