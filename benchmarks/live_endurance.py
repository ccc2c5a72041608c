"""Latency and memory of one run of 20,000 volumes (it needs 11 GB of disk)."""

import tempfile
from pathlib import Path

import pandas as pd
import psutil

from benchmarks.harness import Row, show
from benchmarks.live_rig import TR, moving_head, serving, trained_model, trial_rows
from voxcore.bids.names import RunName
from voxcore.wire import Event, Sender, Series, TaskStart, Volume

VOLUMES = 20_000
STRETCH = 2_000
DISTINCT = 50


def measure() -> list[Row]:
    data, affine, _ = moving_head((64, 64, 34), (3.0, 3.0, 3.5), DISTINCT)
    name, memory = RunName("01", "bench", 2), []
    series, rows = Series(affine=affine, tr=TR, name=name), trial_rows(VOLUMES)
    with tempfile.TemporaryDirectory() as folder:
        out, model = Path(folder, "out"), trained_model(Path(folder), data, affine)
        with serving(out, "--model", model) as (service, (address, _)), Sender(address) as sender:
            sender.send(TaskStart(stream="task", name=name, scan="scan"))
            for index in range(VOLUMES):
                if index % 5 == 0 and index // 5 < len(rows):
                    sender.send(Event(stream="task", number=index // 5, row=rows[index // 5]))
                shown = DISTINCT - 1 - abs(index % (2 * DISTINCT - 2) - (DISTINCT - 1))
                sender.send(
                    Volume(stream="scan", index=index, series=series, voxels=data[..., shown])
                )
                sender.flush(leaving=1)
                if (index + 1) % STRETCH == 0:
                    memory.append(psutil.Process(service.process.pid).memory_info().rss / 2**20)
            sender.flush()
        latency = pd.read_csv(name.path(out, "volumes.tsv"), sep="\t")["latency_ms"]
    assert len(latency) == VOLUMES
    return [
        Row(
            f"Live step, {which} {STRETCH:,} of {VOLUMES:,} volumes",
            part.median(),
            note=f"99th percentile {part.quantile(0.99):.1f}; service's memory {held:.0f} MB",
        )
        for which, part, held in (
            ("first", latency[:STRETCH], memory[0]),
            ("last", latency[-STRETCH:], memory[-1]),
        )
    ]


if __name__ == "__main__":
    show(measure())
