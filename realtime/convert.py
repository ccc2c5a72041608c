"""Recording a finished export, through the same readers and recorder as a live one."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from realtime.recording import Recorder, Scan
from realtime.recording.people import People
from realtime.sources import ExportSettings, read_export
from realtime.sources.base import log
from voxcore.bids.names import RunName
from voxcore.errors import UserError
from voxcore.wire import Anatomy, Volume


def convert_export(
    folder: Path,
    out: Path,
    settings: ExportSettings | None = None,
    *,
    subject: str | None = None,
    session: str | None = None,
    task: str = "unknown",
    series: Collection[int] = (),
) -> list[Scan]:
    """Write the export's runs and T1s into the BIDS folder `out`; returns the new runs.

    Runs are numbered in the scanner's order. Given `series` numbers, other runs are left out.
    """
    pattern = RunName(subject or "unknown", task.replace("-", ""), 1, session)
    if out.resolve().is_relative_to(folder.resolve()):
        raise UserError(f"{out} is inside the export. Write it somewhere else.")
    messages = read_export(folder, settings)
    anatomies: list[Anatomy] = []
    wanted: set[str] = set()
    with Recorder(out, session=session) as recorder:
        for message in messages:
            if isinstance(message, Anatomy):
                anatomies.append(message)
                continue
            if isinstance(message, Volume) and (
                not series or message.series.sidecar.get("SeriesNumber") in series
            ):
                wanted.add(message.stream)
            if message.stream in wanted:
                recorder.record(message)
        if not (wanted or anatomies):
            chosen = " with such a series number" if series else ""
            raise UserError(f"{folder} holds no functional run{chosen} that can be read.")

        scans = [scan for scan in recorder.scans.values() if scan.stream in wanted and scan.first]
        scans.sort(key=lambda scan: scan.series.sidecar.get("SeriesNumber", 0))
        people = {scan.series.person for scan in scans} | {t1.person for t1 in anatomies}
        if subject and len(people - {None}) > 1:
            log.warning(
                "The export holds several people, so each gets a code in place of --subject."
            )
            subject = None
        codes = People(out, recorder.state, None, session)
        for anatomy in anatomies:
            recorder.record(anatomy.model_copy(update={"subject": subject, "session": session}))
        for scan in scans:
            if scan.name is None:
                label = subject or codes.labels(scan.series.person)[0]
                scan.rename(_next_run(out, replace(pattern, subject=label)))
            recorder.write(scan)
    return scans


def _next_run(out: Path, name: RunName) -> RunName:
    while any(name.path(out, "").parent.glob(f"{name.stem}_*bold.*")):
        name = replace(name, run=(name.run or 0) + 1)
    return name
