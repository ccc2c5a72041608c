import re

import pandas as pd

from voxcore.report import Report, new_figure


def test_the_page_is_self_contained_and_text_stays_text(tmp_path):
    text = "<b id=mine>{{ 1 + 1 }}"
    report = Report(text, text, simulated=True, settings={text: text, "seed": 7})
    report.headline(text, text, text)
    report.warn(text)
    report.exclude(text, text)
    report.method(text)
    section = report.section(text, text)
    section.table(pd.DataFrame({text: [text, None], "p": [0.000999, None]}), text)
    section.figure(new_figure(size=(1, 1))[0], text)
    page = report.write(tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<b id=mine>" not in page and "&lt;b id=mine&gt;{{ 1 + 1 }}" in page
    assert set(re.findall(r'(?:src|href)="(#|\w*)', page)) == {"#", "data"}
    assert all(part in page for part in ("Simulated data", "0.000999", "numpy 2", "seed"))
