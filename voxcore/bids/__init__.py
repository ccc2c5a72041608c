"""Reading and writing BIDS. Readers load on first use, so that a console imports only names."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from voxcore.bids.dataset import find_runs
    from voxcore.bids.events import read_events, read_participants
    from voxcore.bids.run import Run

__all__ = ["Run", "find_runs", "read_events", "read_participants"]

_HOME = {
    "Run": "run",
    "find_runs": "dataset",
    "read_events": "events",
    "read_participants": "events",
}


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__name__}.{_HOME[name]}"), name)
