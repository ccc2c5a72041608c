"""One take's files. Each change reaches the operating system before anything else is done."""

import json
import os
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tasks.schedule import Row
from voxcore.bids.names import RunName, person_folder
from voxcore.bids.write import FORMAT_VERSION, write_json
from voxcore.errors import UserError
from voxcore.files import patiently
from voxcore.tables import format_rows, read_table, write_records

_TRIGGER_COLUMNS = {
    "onset": "When the pulse came, in seconds of scanner time from the first stored volume.",
    "volume": "Its volume, from 0; negative for a dummy volume.",
    "status": "ok, dummy, doubled or stray.",
    "computer_time": "Seconds since the first pulse by the computer's own clock.",
}
_PRESS_COLUMNS = {
    "onset": "When the key came, on the clock of the events table.",
    "key": "The key or byte.",
    "role": "The buttons that it stands for, or trigger for a stale pulse before the run.",
}


class RevisableTable:
    """A new TSV file whose rows can be replaced, as an event's is once its response is in.

    It is rewritten in place from the first changed row, in one write: unlike renaming a new file
    over it, that works on Windows while someone has it open.
    """

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path, self.columns = path, tuple(columns)
        self.rows: list[Row] = []
        self._file = path.open("xb", buffering=0)
        self._lines = [format_rows([self.columns]).encode()]
        self._saved_lines = self._size = 0
        self.save()

    def put(self, place: int, row: Row) -> None:
        """Replace the row at `place`, or add it if that is the end."""
        self.rows[place : place + 1] = [row]
        self._lines[place + 1 : place + 2] = [format_rows([map(row.get, self.columns)]).encode()]
        self._saved_lines = min(self._saved_lines, place + 1)

    def save(self) -> None:
        """Write what has changed. After an `OSError` the next call tries the same rows again."""
        if self._saved_lines == len(self._lines):
            return
        start = sum(map(len, self._lines[: self._saved_lines]))
        tail = b"".join(self._lines[self._saved_lines :])
        # Blank lines cover any longer old text, in case of a kill before the truncation.
        padded = tail.ljust(self._size - start, b"\n")
        self._file.seek(start)
        if self._file.write(padded) != len(padded):
            raise OSError(f"no room for {self.path}")
        self._size = self._file.truncate(start + len(tail))
        self._saved_lines = len(self._lines)

    def content(self) -> bytes:
        return b"".join(self._lines)

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


class Recording:
    """The events, triggers and presses of one take. A failing disk is reported, never fatal."""

    def __init__(
        self,
        root: Path,
        name: RunName,
        columns: Sequence[str],
        sidecar: Mapping[str, Any],
        report: Callable[[str], None],
    ) -> None:
        datatype = "func" if name.run else "beh"
        for suffix in ("events.tsv", "triggers.tsv", "presses.tsv", "events.json", "events.tsv"):
            name = name.next_free(root, suffix, datatype)
        self.name, self._report = name, report
        self.path = name.path(root, "events.tsv", datatype)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.events = RevisableTable(self.path, columns)
        self._tables = [self.events]
        self._sidecar = {"VoxloopFormatVersion": FORMAT_VERSION, "Completed": False, **sidecar}
        write_json(self.path.with_suffix(".json"), self._sidecar)
        self.presses = self._log(name.path(root, "presses.tsv", datatype), _PRESS_COLUMNS)
        if name.run:
            self.triggers = self._log(name.path(root, "triggers.tsv"), _TRIGGER_COLUMNS)
        self._failing = False
        self._closing = threading.Event()
        self._syncer = threading.Thread(target=self._sync_each_second, daemon=True)
        self._syncer.start()

    def save(self) -> None:
        try:
            for table in self._tables:
                table.save()
        except OSError as error:
            if not self._failing:
                self._report(f"Can't write to disk ({error}). Rows are kept in memory: free space.")
            self._failing = True
        else:
            self._failing = False

    def shift(self, volumes: int, tr: float) -> None:
        """Correct a closed take whose time zero was so many volumes before its first pulse."""
        steps = {"onset": volumes * tr, "planned_onset": volumes * tr, "volume": volumes}
        for table in self._tables:
            rows = [
                row | {key: row[key] + by for key, by in steps.items() if row.get(key) is not None}
                for row in table.rows
            ]
            write_records(table.path, table.columns, rows)
        write_json(
            self.path.with_suffix(".json"), self._sidecar | {"OnsetsShiftedBy": volumes * tr}
        )

    def close(self, summary: Mapping[str, Any]) -> None:
        """Finish the files. A take in which nothing happened leaves none."""
        self._closing.set()
        self._syncer.join()
        self.save()
        for table in self._tables:
            table.close()
        if not any(table.rows for table in self._tables):
            for table in self._tables:
                patiently(table.path.unlink)
                patiently(table.path.with_suffix(".json").unlink)
            return
        folder = self.path.parent
        if self._failing:
            folder = Path(tempfile.mkdtemp(prefix="voxloop-rescued-"))
            for table in self._tables:
                (folder / table.path.name).write_bytes(table.content())
            self._report(f"The complete files are in {folder}. Copy them to {self.path.parent}.")
        self._sidecar |= summary
        write_json((folder / self.path.name).with_suffix(".json"), self._sidecar)

    def _log(self, path: Path, columns: Mapping[str, str]) -> RevisableTable:
        self._tables.append(RevisableTable(path, list(columns)))
        described = {column: {"Description": text} for column, text in columns.items()}
        write_json(path.with_suffix(".json"), described)
        return self._tables[-1]

    def _sync_each_second(self) -> None:
        """Guards against a power cut, away from the thread that has frames to show."""
        closing = False
        while not closing:
            closing = self._closing.wait(1.0)
            for table in self._tables:
                with suppress(OSError):  # the next write fails too, and is reported
                    table.sync()


@dataclass(frozen=True)
class Take:
    """An earlier recording of one phase."""

    path: Path
    sidecar: Mapping[str, Any]

    def rows(self) -> list[Row]:
        """Its events, as text."""
        return read_table(self.path, required=("onset",)).to_dict("records")


def earlier_takes(root: Path, subject: str, study: str) -> list[Take]:
    """This participant's takes that hold any event, in every session, oldest first."""
    takes = []
    for path in person_folder(root, subject).rglob("*_events.json"):
        try:
            sidecar = json.loads(path.read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise UserError(f"{path} is damaged ({error}). Mend it or move it away.") from None
        events = path.with_suffix(".tsv")
        ours = sidecar.get("Study") == study and "Schedule" in sidecar and events.is_file()
        if ours and len(events.read_bytes().splitlines()) > 1:
            takes.append(Take(events, sidecar))
    return sorted(takes, key=lambda take: (take.sidecar["Sequence"], take.path))
