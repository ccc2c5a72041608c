import os
import socket
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The folder of public test data."""
    if "VOXLOOP_TEST_DATA" not in os.environ:
        pytest.skip("set VOXLOOP_TEST_DATA to the folder of public test data")
    return Path(os.environ["VOXLOOP_TEST_DATA"]).resolve()


@pytest.fixture
def address():
    """A free ZeroMQ address on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("VOXLOOP_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"a skip is a failure here: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def feeder_state(tmp_path_factory):
    """Keeps the feeder's memory out of the home folder."""
    os.environ["VOXLOOP_STATE"] = str(tmp_path_factory.mktemp("state"))
