"""A real service on a real socket, in a thread, and what a scanner and a task would send it."""

import threading
import uuid
from contextlib import contextmanager

import nibabel as nib
import numpy as np
import pandas as pd

from realtime.service import Service
from tests import heads
from voxcore.bids.names import RunName
from voxcore.wire import Event, RunEnd, Sender, Series, TaskEnd, TaskStart, Volume
from voxloop.processes import addresses_in

NAME = RunName("01", "test", 9)


@contextmanager
def serving(out, model=None, **options):
    """Yields the service. It has a `sender` to it, and a list of its `results`."""
    with Service(out, "tcp://127.0.0.1:0", model, reports=False, **options) as service:
        service.results, stop = [], threading.Event()
        service.publisher.outlets.append(lambda result, _: service.results.append(result))
        thread = threading.Thread(target=service.run, args=(stop,))
        thread.start()
        try:
            with Sender(service.receiver.address) as service.sender:
                yield service
        finally:
            stop.set()
            thread.join()


def messages(data, rows, name=NAME, affine=heads.AFFINE, **series):
    """A task's messages, the volumes, and the two ends."""
    scan, task = uuid.uuid4().hex, uuid.uuid4().hex
    series = Series(affine=affine, **{"tr": heads.TR, "name": name} | series)
    events = [Event(stream=task, number=k, row=row) for k, row in enumerate(rows)]
    return (
        [TaskStart(stream=task, name=name, scan=scan), *events],
        [
            Volume(stream=scan, index=k, series=series, voxels=data[..., k])
            for k in range(data.shape[3])
        ],
        [TaskEnd(stream=task), RunEnd(stream=scan, volumes=data.shape[3])],
    )


def send(sender, *batches):
    for batch in batches:
        for message in batch:
            sender.send(message)
    assert sender.flush(200)


def of_kind(service, kind):
    return [result for result in service.results if result["kind"] == kind]


def alarms(service):
    return {alarm["code"] for alarm in of_kind(service, "alarm")} - {"low_disk", "no_volumes"}


def table(out, kind, name=NAME):
    return pd.read_csv(name.path(out, f"{kind}.tsv"), sep="\t")


def recorded(out, name=NAME):
    return np.asarray(nib.load(name.path(out, "bold.nii.gz")).dataobj)


def tell(service_command):
    """The addresses in a `voxloop serve` command's ready line."""
    return addresses_in(service_command.expect("ready"))
