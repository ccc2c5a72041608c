"""File events, for a folder so crowded that listing it would take longer than decoding.

They are only hints. A share may send none, and then the listings find each file as ever.
"""

from collections import deque
from contextlib import suppress
from pathlib import Path

from watchdog.events import (
    FileCreatedEvent,
    FileMovedEvent,
    FileSystemEvent,
    FileSystemEventHandler,
)
from watchdog.observers import Observer


class Hints(FileSystemEventHandler):
    """Gathers the names of files that appear in one folder."""

    def __init__(self, folder: str) -> None:
        self.names: deque[str] = deque()
        self._observer = Observer()
        self._observer.schedule(self, folder, event_filter=[FileCreatedEvent, FileMovedEvent])
        with suppress(OSError):  # the system has no events for it, or none to spare
            self._observer.start()

    def on_any_event(self, event: FileSystemEvent) -> None:
        self.names.append(Path(str(event.dest_path or event.src_path)).name)

    def close(self) -> None:
        self._observer.stop()
