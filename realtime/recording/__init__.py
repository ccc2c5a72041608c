"""Everything that arrives goes to a journal first, and from there into a BIDS folder."""

from realtime.recording.recorder import Recorder
from realtime.recording.scan import Scan
from realtime.recording.task import TaskLog

__all__ = ["Recorder", "Scan", "TaskLog"]
