import pytest

from tests import heads
from tests.realtime import rig
from voxcore.bids import find_runs
from voxcore.live.training import train
from voxcore.preset import Preset


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    bids = heads.write_runs(tmp_path_factory.mktemp("training"), [heads.run(k) for k in range(3)])
    return train(find_runs(bids), Preset(("a", "b"), estimator="glm"))


@pytest.fixture(scope="session")
def model_file(model, tmp_path_factory):
    model.save(path := tmp_path_factory.mktemp("model") / "model")
    return path


@pytest.fixture(scope="session")
def clean(model, tmp_path_factory):
    """A run, and the folder in which it was recorded with nothing going wrong."""
    run, out = heads.run(9, volumes=120, effect=1.5), tmp_path_factory.mktemp("clean")
    with rig.serving(out, model) as service:
        rig.send(service.sender, *rig.messages(*run))
    return *run, out
