"""The commands as the manual gives them."""

import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import pytest

from tests.tasks.bench import x_server
from voxloop.cli import build_app, main
from voxloop.processes import Command, addresses_in

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def commands(page, tag=""):
    """The voxloop commands in a page's code blocks, without the word `voxloop`."""
    blocks = re.findall(r"^```(.*)\n((?:.*\n)*?)```$", page.read_text("utf-8"), re.MULTILINE)
    lines = (
        line
        for info, block in blocks
        if tag in info
        for line in block.replace("\\\n", "").splitlines()
    )
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("voxloop ")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_in_the_manual_parses_and_every_link_leads_somewhere(page):
    app = build_app()
    for words in commands(page):
        if not any(word.startswith("[") for word in words):  # a synopsis
            assert app.parse_args(words, exit_on_error=False)[0].__name__ == words[0]
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


def test_the_example_paradigm_is_simulated_trained_on_and_decoded(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for words in commands(ROOT / "docs/architecture.md", "tested"):
        with pytest.raises(SystemExit, match=r"^0$"):
            main(words)
    assert float(re.search(r"held-out run.*?: ([\d.]+)", capsys.readouterr().out)[1]) > 0.7
    assert pd.read_json(tmp_path / "sums-results/results.json", typ="series")["p_value"] == 0.01


def test_the_rehearsal_of_a_scan_day(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "export").mkdir()
    serve, play, task = commands(ROOT / "docs/scan-day.md", "rehearsal")
    serve = [*serve[:-1], 0, "--listen", "tcp://127.0.0.1:0"]
    play = [re.sub(r":556\d$", ":0", word) for word in play]
    with ExitStack() as stack:
        monkeypatch.setenv("DISPLAY", stack.enter_context(x_server()))
        service = stack.enter_context(Command(*serve))
        address = addresses_in(service.expect("ready"))[0]
        for run in (1, 2):
            scanner = stack.enter_context(Command(*play, "--wait"))
            links = scanner.expect("Give the task:").partition("task:")[2].split()
            own = task[: task.index("--speed")]
            own[own.index("--run") + 1] = run
            console = stack.enter_context(Command(*own, *links, "--to", address))
            console.expect("waiting for the trigger")
            scanner.press_enter()
            console.wait()
            service.expect("is written")
    decoded = pd.read_csv(next(tmp_path.glob("study/sub-01/func/*run-02_decoded.tsv")), sep="\t")
    assert len(decoded) == 10 and (tmp_path / "study/sub-01/anat/sub-01_T1w.nii.gz").exists()
    validator = subprocess.run(["bids-validator-deno", "study"], capture_output=True, text=True)
    assert validator.returncode == 0, validator.stdout


def test_the_demo_without_a_display(tmp_path, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    lines = []
    with Command(
        "demo", "--out", tmp_path, "--trials", 10, "--no-browser", echo=lines.append
    ) as demo:
        demo.wait()
    output = "\n".join(lines)
    assert "without a window" in output and "Summary (simulated data)" in output
    assert len(re.findall(r"decoded (old|new) .* truth (old|new)", output)) == 10
    assert (tmp_path / "offline" / "report.html").exists()


def test_help_loads_no_scientific_library():
    script = "import sys, voxloop.cli; voxloop.cli.build_app(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "cyclopts" in loaded and not {"numpy", "pandas", "zmq", "numba"} & set(loaded)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("serve --out o --model absent", "no model file"),
        ("serve --out o --listen 5555", "not an address"),
        ("serve --out o --classes a b", "Add --learn"),
        ("serve --out o --learn --classes a", "two or more"),
        ("train absent m --classes a b", "absent"),
        ("power facse", "Did you mean 'faces'"),
    ],
)
def test_a_mistake_gets_one_message(words, message, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        main(words.split())
