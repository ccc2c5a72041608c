"""Which task goes with which scan, told from when each began by the service's own clock."""

import math
from collections.abc import Iterable

from realtime.recording.scan import Scan
from realtime.recording.task import TaskLog

_LONGEST_EXPORT_DELAY = 60.0  # s from the end of a volume until its file is complete
_JITTER = 0.1


def best_pair(scans: Iterable[Scan], tasks: Iterable[TaskLog]) -> tuple[Scan, TaskLog] | None:
    """Of the scans and the free tasks that could belong together, the two that began closest."""
    begun = [scan for scan in scans if scan.first is not None]
    pairs = [
        (distance, scan, task)
        for task in tasks
        for scan in begun
        if (distance := _distance(scan, task)) is not None
    ]
    return min(pairs, key=lambda pair: pair[0])[1:] if pairs else None


def _distance(scan: Scan, task: TaskLog) -> float | None:
    assert task.start is not None and scan.first is not None
    if task.start.scan is not None:
        return -1.0 if task.start.scan == scan.stream else None
    zero = scan.first_at - (scan.first.index + 1) * scan.series.tr / task.speed
    overlap = scan.last_at >= _earliest_zero(task) and zero <= task.ended_at
    if scan.task is not None or not overlap or zero - task.zero > _LONGEST_EXPORT_DELAY:
        return None
    return abs(zero - task.zero)


def _earliest_zero(task: TaskLog) -> float:
    """Its first message may have waited unread while the service was busy."""
    return task.zero - task.notes.get("unread_for", 0.0)


def volumes_missed(scan: Scan, task: TaskLog) -> int:
    """How many volumes began before the task's first trigger.

    It is 0 unless a volume was complete before that trigger, which proves the task late. The
    count takes the export to need less than one TR.
    """
    assert task.start is not None and scan.first is not None
    lead = _earliest_zero(task) - scan.first_at
    if task.start.scan is not None or lead < _JITTER:
        return 0
    return scan.first.index + 1 + math.ceil(lead * task.speed / scan.series.tr)
