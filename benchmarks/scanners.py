"""From a file's last byte to the published result, for each export format.

Needs VOXLOOP_TEST_DATA. Each real series is drawn out to 30 volumes, a model is trained on it, and
its files are written into the folder that the service watches, whose results are read from its
socket. With `--long`, the feeder alone takes 20,000 volumes.
"""

import json
import logging
import os
import re
import sys
import tempfile
import threading
import time
import tracemalloc
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from io import BytesIO
from pathlib import Path
from unittest.mock import patch

import nibabel as nib
import numpy as np
import pydicom
import zmq

from benchmarks.harness import Row, show, timed
from realtime.convert import convert_export
from realtime.running import feeding
from realtime.service import Service
from realtime.sources import ExportSettings, FolderSource
from realtime.sources.formats import read_file
from voxcore.bids import find_runs
from voxcore.live.model import Model
from voxcore.live.training import train
from voxcore.preset import Preset
from voxcore.tables import write_records

VOLUMES = 30
UNTIMED = 4  # a run's first volumes are held until its slice times are certain
OLD_FILES = 100_000
FORMATS = {  # the series, and its files a volume
    "Siemens mosaic": ("b17_ax_int35", 1),
    "Siemens mosaic, 2 echoes": ("d13_2echo", 2),
    "Siemens XA enhanced": ("xa30_task", 1),
    "Siemens XA classic": ("xa30_mfsplit", 33),
    "GE": ("dv24_realtime_export", 18),
    "Philips classic": ("r5_phantom", 9),
    "Philips PAR/REC dump": ("realtime_dump", 2),
    "NIfTI": ("b17_ax_int35", 0),
}
READ = {
    "Siemens mosaic, 64×64×35": "b17_ax_int35",
    "Siemens mosaic, 86×86×51": "e11_multiband",
    "Siemens XA enhanced": "xa30_task",
    "GE, one slice": "dv24_realtime_export",
}
Files = list[tuple[str, bytes]]
rng = np.random.default_rng(0)


def _raw(name: str) -> Path:
    return next(Path(os.environ["VOXLOOP_TEST_DATA"], "scanners").glob(f"*/{name}/raw"))


def _noisy(values: np.ndarray) -> np.ndarray:
    return values + (values > 0) * rng.integers(0, 8, values.shape, values.dtype)


def _drawn_out(name: str, count: int) -> Iterator[Files]:
    """The files of each volume of a longer run."""
    paths = sorted(_raw(name).iterdir())[:count]
    if not paths:
        image = nib.load(_raw(name).parent / "ref" / "ref.nii.gz")
        for index in range(VOLUMES):
            voxels = _noisy(image.dataobj[..., :1])
            yield [(f"vol{index}.nii", nib.Nifti1Image(voxels, None, image.header).to_bytes())]
    elif paths[0].suffix == ".par":
        header, voxels = paths[0].read_bytes(), np.fromfile(paths[1], "<u2")
        for index in range(VOLUMES):
            numbered = re.sub(rb"(Acquisition nr +: +)1", rb"\g<1>%d" % (index + 1), header)
            stem = f"Dump-{index:04}"
            yield [(f"{stem}.par", numbered), (f"{stem}.rec", _noisy(voxels).tobytes())]
    else:
        datasets = [pydicom.dcmread(path) for path in paths]
        pixels = [np.frombuffer(dataset.PixelData, "<u2") for dataset in datasets]
        for index in range(VOLUMES):
            yield [
                _renumbered(dataset, pixels[place], index, index * count + place + 1)
                for place, dataset in enumerate(datasets)
            ]


def _renumbered(
    dataset: pydicom.Dataset, pixels: np.ndarray, index: int, instance: int
) -> tuple[str, bytes]:
    dataset.InstanceNumber, dataset.AcquisitionNumber = instance, index + 1
    if "TemporalPositionIdentifier" in dataset:
        dataset.TemporalPositionIdentifier = index + 1
    if "MFSPLIT" in dataset.ImageType:
        dataset.SeriesNumber = 7001 + index
    dataset.PixelData = _noisy(pixels).tobytes()
    dataset.NumberOfTemporalPositions = 99
    dataset.save_as(file := BytesIO())
    promise = rb"lRepetitions\s*=\s*\d+"
    content = re.sub(promise, lambda old: b"lRepetitions=98".ljust(len(old[0])), file.getvalue())
    return f"MR.{rng.integers(1 << 60)}", content  # a name that can't be foreseen


def _write(folder: Path, files: Files) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files:
        (folder / name).write_bytes(content)


def _model(run: list[Files], work: Path) -> Model:
    for files in run:
        _write(work / "export", files)
    (scan,) = convert_export(work / "export", work / "bids", subject="01", task="timing")
    tr = scan.series.tr
    events = [
        {"onset": (8 + index) * tr, "duration": tr, "trial_type": "ab"[index % 2]}
        for index in range(16)
    ]
    write_records(scan.path("events.tsv"), list(events[0]), events)
    return train(find_runs(work / "bids"), Preset(("a", "b"), window=(0, tr)))


@contextmanager
def _serving(folder: Path, model: Model, out: Path) -> Iterator[zmq.Socket]:
    """What `voxloop serve --watch` runs, and a subscriber to its results."""
    stop = threading.Event()
    with (
        Service(out, "tcp://127.0.0.1:0", model) as service,
        feeding(service, FolderSource(folder), None),
        zmq.Context.instance().socket(zmq.SUB) as results,
    ):
        results.rcvtimeo = 60_000
        results.subscribe(b"volume")
        results.connect(service.publisher.address)
        thread = threading.Thread(target=service.run, args=(stop,))
        thread.start()
        try:
            yield results
        finally:
            stop.set()
            thread.join()


def _latency(job: str, run: list[Files], model: Model, folder: Path, into: Path) -> Row:
    """Even volumes' last file comes alone; odd volumes' files all come at once."""
    times: list[list[float]] = [[], []]
    with _serving(folder, model, folder.with_name("recording")) as results:
        for index, files in enumerate(run):
            burst = index % 2 and len(files) > 2
            _write(into, [] if burst else files[:-1])
            time.sleep(0.03 + 0.003 * len(files) + rng.uniform(0, 0.02))
            _write(into, files if burst else files[-1:])
            written = time.perf_counter()
            while index >= UNTIMED - 1:
                result = json.loads(results.recv_multipart()[1])
                if result["volume"] == index:
                    break
            if index >= UNTIMED:
                times[burst].append(1000 * (time.perf_counter() - written))
    if "probability_a" not in result:
        raise RuntimeError(f"{job} was not decoded: {result}")
    note = f"worst {max(times[0]):.0f} ms"
    if times[1]:
        note += f"; {np.median(times[1]):.0f} ms if all {len(run[0])} files come at once"
    return Row(f"Last byte to result: {job}", float(np.median(times[0])), note=note)


def _processor_ms(job: Callable[[], object], repeats: int = 50) -> float:
    return timed(lambda: deque((job() for _ in range(repeats)), 0), repeats=3)[0] / repeats


def _reading(job: str, name: str) -> Row:
    with warnings.catch_warnings(action="ignore"):
        from nibabel.nicom.dicomwrappers import wrapper_from_file
    path, settings = min(_raw(name).iterdir()), ExportSettings()

    def peer() -> object:
        wrapper = wrapper_from_file(path)
        return wrapper.get_data(), wrapper.affine

    ours = _processor_ms(lambda: read_file(path, settings))
    return Row(f"Read one file: {job}", ours, peer="nibabel", theirs=_processor_ms(peer), target=2)


@contextmanager
def _scratch() -> Iterator[Path]:
    logging.getLogger("realtime.sources").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, VOXLOOP_STATE=scratch):
        yield Path(scratch)


def measure() -> list[Row]:
    rows = []
    for job, (name, count) in FORMATS.items():
        with _scratch() as work:
            run = list(_drawn_out(name, count))
            (root := work / "watched").mkdir()
            rows.append(_latency(job, run, _model(run, work), root, root / "run"))
    return rows + _crowded() + [_reading(job, name) for job, name in READ.items()]


def _crowded() -> list[Row]:
    rows, run = [], list(_drawn_out(*FORMATS["Siemens mosaic"]))
    for layout, size in (("in 1,000 folders", 100), ("in the same folder", OLD_FILES)):
        with _scratch() as work:
            for index in range(OLD_FILES):
                if index % size == 0:
                    (last := work / "watched" / str(index)).mkdir(parents=True)
                os.close(os.open(last / f"MR.{index}.dcm", os.O_CREAT))
                os.utime(last / f"MR.{index}.dcm", (1e9, 1e9))
            into = last if size == OLD_FILES else last.with_name("run")
            job = f"mosaic, 100,000 old files {layout}"
            rows.append(_latency(job, run, _model(run, work), last.parent, into))
    return rows


def measure_long(volumes: int = 20_000) -> list[Row]:
    """Small NIfTI volumes into one folder, so that only the feeder's own growth shows."""
    image = nib.Nifti1Image(rng.integers(1, 999, (8, 8, 4, 1), np.int16), np.eye(4))
    image.header["pixdim"][4] = 2
    content, times, memory = image.to_bytes(), np.zeros(volumes), []
    with _scratch() as work:
        (folder := work / "export").mkdir()
        with closing(FolderSource(folder)) as source:
            for index in range(volumes):
                if index == volumes // 2:
                    tracemalloc.start()
                if index == volumes * 3 // 4:
                    memory.append(tracemalloc.get_traced_memory()[0] / (volumes // 4))
                    tracemalloc.stop()
                (folder / f"vol{index}.nii").write_bytes(content)
                start = time.perf_counter()
                (message,) = source.poll(30)
                times[index] = 1000 * (time.perf_counter() - start)
                source.acknowledged(message)
    return [
        Row("File to message, first 1,000 volumes", float(np.median(times[:1000]))),
        Row(f"File to message, last 1,000 of {volumes:,}", float(np.median(times[-1000:]))),
        Row("Memory kept for each volume", memory[0], unit="bytes"),
    ]


if __name__ == "__main__":
    show(measure_long() if "--long" in sys.argv else measure())
