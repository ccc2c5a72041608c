import logging
import time

import pytest

from realtime.sources import ExportSettings, FolderSource, folder, watcher


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "realtime.sources")
    monkeypatch.setenv("VOXLOOP_STATE", str(tmp_path / "state"))
    return tmp_path / "state"


class Clock:
    """Stands in for the `time` module. Only sleeping makes time pass, and takes none."""

    def __init__(self):
        self.now = 1000.0
        self.skipped = 0.0

    def monotonic(self):
        return self.now

    def time(self):
        return time.time() + self.skipped

    def sleep(self, seconds):
        self.now += max(seconds, 0.02)

    def __getattr__(self, name):
        return getattr(time, name)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (folder, watcher):
        monkeypatch.setattr(module, "time", clock)
    return clock


class Watch:
    """A folder source whose messages are gathered, and acknowledged unless the service is down."""

    def __init__(self, root, clock, **settings):
        self.source = FolderSource(root, ExportSettings(**settings))
        self.clock = clock
        self.messages = []

    def run(self, seconds=0.3, acknowledge=True):
        end = self.clock.now + seconds
        while self.clock.now < end:
            for message in self.source.poll(end - self.clock.now):
                self.messages.append(message)
                if acknowledge:
                    self.source.acknowledged(message)
        return self.messages


@pytest.fixture
def export(tmp_path):
    (tmp_path / "export").mkdir()
    return tmp_path / "export"


@pytest.fixture
def watch(export, clock):
    """Starts watching `export`."""
    started = []

    def start(**settings):
        started.append(Watch(export, clock, **settings))
        return started[-1]

    yield start
    for each in started:
        each.source.close()
