"""`python -m benchmarks [NAME ...]`: rerun every benchmark, and print each ratio and its target."""

import importlib
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Row, show


def every_row(names: list[str]) -> Iterator[Row]:
    for name in names:
        try:
            yield from importlib.import_module(f"benchmarks.{name}").measure()
        except (FileNotFoundError, ModuleNotFoundError, KeyError, SystemExit) as lacking:
            print(f"{name} was not run, for want of a peer or data: {lacking}", file=sys.stderr)


if __name__ == "__main__":
    files = sorted(Path(__file__).parent.glob("[a-z]*.py"))
    known = [file.stem for file in files if "\ndef measure(" in file.read_text(encoding="utf-8")]
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"There is no benchmark {min(unknown)}. Choose from: {', '.join(known)}.")
    show(every_row(sys.argv[1:] or known))
