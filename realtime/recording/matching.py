"""Which task goes with which scan, told from when each began by the service's own clock."""

import math
from collections.abc import Iterable

from realtime.recording.scan import Scan
from realtime.recording.task import TaskLog

_LONGEST_EXPORT_DELAY = 60.0  # s from the end of a volume until its file is complete
_JITTER = 0.1  # s
_SLOWEST_EXPORT = 2  # TRs by which the files' times may understate how late a task was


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
    """How many volumes began before the task's time zero: 0 unless that is stated or proven.

    A volume that was complete before time zero is proof. One that only came sooner after it than
    the scanner could make it is not, until the pulses end short too.
    """
    assert task.start is not None and scan.first is not None
    if task.end is not None and task.end.missed:
        return task.end.missed
    if task.start.scan is not None:
        return 0
    tr, jitter = scan.series.tr, _JITTER * task.speed
    lead = (_earliest_zero(task) - scan.first_at) * task.speed
    acquiring = max(scan.series.slice_times or [tr])
    fewest = scan.first.index + math.ceil((lead + acquiring - jitter) / tr)
    if 0 < fewest <= (short := pulses_short(scan, task)) <= fewest + _SLOWEST_EXPORT:
        return short
    # This count takes the export to need less than one TR.
    return scan.first.index + 1 + math.ceil(lead / tr) if lead >= jitter else 0


def pulses_short(scan: Scan, task: TaskLog) -> int:
    """By how many volumes the pulses ended early, if the scanner and the task both ran in full."""
    whole = scan.end and task.end and not task.end.aborted and task.triggers
    if not whole or scan.length != task.sidecar.get("Volumes"):
        return 0
    return max(scan.length - task.last_trigger - 1, 0)
