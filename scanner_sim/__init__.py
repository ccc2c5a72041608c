"""Simulated participants, their BOLD signal, and a scanner to play it."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from scanner_sim.cohort import write_cohort
    from scanner_sim.participant import Participant, SimulatedRun

__all__ = ["Participant", "SimulatedRun", "write_cohort"]


def __getattr__(name: str) -> Any:
    """Load the simulator on first use: playing a file needs none of it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "cohort" if name == "write_cohort" else "participant"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
