"""What a benchmark reports, and how it is shown."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """One measurement, where less is better. `target` is the least ratio theirs / ours."""

    job: str
    ours: float
    unit: str = "ms"
    peer: str = ""
    theirs: float | None = None
    target: float | None = None
    note: str = ""


def show(rows: Iterable[Row]) -> None:
    """Print a Markdown table."""
    print("| Job | voxloop | Peer | Ratio | Target | Note |\n|---|---|---|---|---|---|")
    for row in rows:
        peer = ratio = target = ""
        if row.theirs is not None:
            peer = f"{row.peer} {row.theirs:.4g} {row.unit}"
            ratio = f"{row.theirs / row.ours:.1f}×"
            if row.target is not None:
                met = row.theirs / row.ours >= row.target
                target = f"{row.target:g}× {'met' if met else 'MISSED'}"
        cells = (row.job, f"{row.ours:.4g} {row.unit}", peer, ratio, target, row.note)
        print(f"| {' | '.join(cells)} |", flush=True)
