"""The experiments. Each module here lists its own in `PARADIGMS`, and is found by itself."""

import importlib
import pkgutil

from tasks.paradigm import Paradigm
from voxcore.errors import UserError, suggest


def all_paradigms() -> dict[str, Paradigm]:
    """Every paradigm, by the name that commands take as STUDY."""
    return {
        paradigm.name: paradigm
        for module in pkgutil.iter_modules(__path__)
        for paradigm in importlib.import_module(f"{__name__}.{module.name}").PARADIGMS
    }


def paradigm_of_task(task: str) -> Paradigm | None:
    """The paradigm whose runs carry this BIDS task label, if it is one of ours."""
    return next((found for found in all_paradigms().values() if found.task == task), None)


def get_paradigm(study: str) -> Paradigm:
    """The paradigm with this name or BIDS task label."""
    if paradigm := paradigm_of_task(study.lower().replace("-", "").replace("_", "")):
        return paradigm
    raise UserError(f"there is no study '{study}'. {suggest(study, all_paradigms())}")
