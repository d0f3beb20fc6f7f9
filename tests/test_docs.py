"""The manual's examples run, and its links lead somewhere."""

import re
import runpy

import pytest
import reference
from support import ROOT

from examples import demo

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / f"{page.stem}_examples.py"
    script.write_text("\n".join(EXAMPLE.findall(page.read_text())))
    runpy.run_path(str(script))


def test_links_lead_to_files():
    links = [
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\((?!https?:)([\w./-]+\.\w+)[#)]", page.read_text())
    ]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_the_reference_page_has_the_docstrings():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.render(), "run make reference"


def test_the_demo_checks_and_says_where_it_runs(device, capsys):
    demo.main()
    printed = capsys.readouterr().out
    assert "check passed" in printed
    assert ("eager torch" if device == "cuda" else "emulator") in printed
