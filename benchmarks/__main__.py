"""`python -m benchmarks [NAME ...]`: rerun benchmarks, and print each ratio beside its target.

With no name it runs all but `commands`, which has no peers. It exits with 1 if a benchmark fails
or a target is missed.
"""

import sys
import time
import traceback
from dataclasses import replace
from pathlib import Path

from benchmarks.harness import in_new_process, run, show


def main(names: list[str]) -> int:
    files = sorted(Path(__file__).parent.glob("[a-z]*.py"))
    known = [file.stem for file in files if "\ndef measure(" in file.read_text(encoding="utf-8")]
    if unknown := set(names) - set(known):
        sys.exit(f"There is no benchmark {min(unknown)}. Choose from: {', '.join(known)}.")
    judged, failures = [], []
    for name in names or [name for name in known if name != "commands"]:
        print(f"\n## {name}\n", flush=True)
        start = time.perf_counter()
        try:
            rows = in_new_process(run, name)
            judged += [replace(row, note=name) for row in rows if row.met is not None]
        except (Exception, SystemExit) as error:
            traceback.print_exception(error.__cause__ or error)
            failures.append(f"{name} did not finish: {error!r}")
        print(f"\n{name} took {time.perf_counter() - start:.0f} s.", flush=True)
    met = sum(bool(row.met) for row in judged)
    if judged:
        print(f"\n## {met} of {len(judged)} targets met\n")
        show(judged)
    print("", *failures, sep="\n")
    return int(bool(failures) or met < len(judged))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
