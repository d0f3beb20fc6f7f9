"""Publish results: merge them into benchmarks/results/, and write the manual's figures from there.

A page has each generated part between ``<!-- figures: NAME -->`` and ``<!-- end -->``, where NAME
is a section, "headlines", "chart" or "losses".
"""

import argparse
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean

from . import chart, results
from .flows_sbi import AUTOREGRESSIVE
from .harness import EVERY_MODE, SECTIONS, SMALL_CALL, load_section
from .level1 import OTHERS
from .planar import MAIN
from .results import OURS, Results
from .summary import Cell, Figure, Rows, Table, among, leads, leads_over_gpu_time, show, values
from .timing import GPU

ROOT = Path(__file__).parent.parent
PAGES = (ROOT / "README.md", ROOT / "docs" / "performance.md")
PICTURE = ROOT / "docs" / "blocks.png"
MARKED = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
WIDTH = 104
NONE = "–"
_SBI = f"^({'|'.join(AUTOREGRESSIVE)})"

# The README's lines: a title, a section, and which of its cases. The edit loop stands between them.
BROUGHT = [
    ("Eight public networks, a training step", "zoo", "training$"),
    ("The same in inference", "zoo", "inference$"),
    ("The same at batch 1", "zoo", "batch 1$"),
    ("sbi's three autoregressive flows, a training call", "flows", f"{_SBI} training$"),
    ("The same, `log_prob`", "flows", f"{_SBI} log_prob$"),
    ("The same, `sample`", "flows", f"{_SBI} sample$"),
    # torch.compile gains little on it, so in a mean it would hide how close the others are.
    ("sbi's `nsf`, those three calls", "flows", "^nsf "),
    ("A training step of a 30-layer spline flow, beside zuko", "flows", "^SplineFlow"),
]
SMALLER = [
    ("47 conv blocks, forward", "blocks", "^block"),
    ("The same with backward", "training", "^block"),
    ("46 single operations", "level1", OTHERS),
    ("Planar flow, dim 32, 8 layers, 1024 rows", "planar", f"{MAIN}, small$"),
    ("The same with backward", "planar", f"{MAIN}, small, with"),
    ("The same flow on 2²² rows, forward", "planar", f"{MAIN}, large$"),
    ("The same with backward", "planar", f"{MAIN}, large, with"),
]


def markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """A table; or nothing, if it has no lines."""
    head, *body = ("| " + " | ".join(line) + " |" for line in (header, *lines))
    return "\n".join([head, "|---" * len(header) + "|", *body]) if body else ""


def paragraph(text: str) -> str:
    """Wrapped as the manual is."""
    return textwrap.fill(text, WIDTH, break_long_words=False, break_on_hyphens=False)


def modes_tried(rows: Rows) -> str:
    """The modes that have times, and for how many cases if not for all that have any."""
    counts = {
        mode: sum(any(re.match(f"{mode} ", key) for key in row) for row in rows.values())
        for mode in ("compile", *EVERY_MODE)
    }
    total = counts.pop("compile")
    return ", ".join(
        mode if count == total else f"{mode} ({count} of {total})"
        for mode, count in counts.items()
        if count
    )


def origin(found: Results, section: str) -> str:
    """The command, commits, card and modes of a section, and what is missing from it."""
    record, rows = found[section], results.rows(found, section, modes=())
    cases = load_section(section).CASES
    tried = {mode.removesuffix("-no-cudagraphs") for mode in record["modes"]}
    flags = " --modes " + " ".join(sorted(tried)) if tried else " --no-compile"
    has_peers = any(case.peer for case in cases.values())
    flags = flags if has_peers and tried != set(SMALL_CALL) else ""
    versions = " and ".join(f"{name} {version}" for name, version in record["versions"].items())
    commits = ", ".join(f"`{commit}`" for commit in record["commits"])
    text = f'`make bench ARGS="{section}{flags}"` at {commits},'
    text += f" on an {record['card']} with {versions}."
    if modes := modes_tried(rows):
        text += f" Modes of torch.compile: {modes}."
    if missing := [name for name in cases if OURS not in record["cases"].get(name, {})]:
        text += f" Not measured: {len(missing)} of its {len(cases)} cases."
    peers = [name for name in rows if name in cases and cases[name].peer]
    quoted = results.rows(found, section)
    untried = [name for name in peers if {*cases[name].modes} - {*record["cases"][name]}]
    if short := [name for name in untried if not any("compile" in key for key in quoted[name])]:
        text += f" Too few modes for a lead over compile: {len(short)} of {len(peers)} cases."
    failed = [
        name if side == OURS else f"{name} under {side}"
        for name, sides in record["cases"].items()
        for side, row in sides.items()
        if results.has_failed(row)
    ]
    return paragraph(text + (f" Failed: {'; '.join(failed)}." if failed else ""))


def figure_table(figures: Sequence[Figure]) -> str:
    """With a column for the worst cases, if any figure is a mean."""
    lines = [
        [name, show(value, unit), f"{show(worst.value, unit)}, {worst.name}" if worst else ""]
        for name, value, _, unit, _, worst in figures
    ]
    width = 3 if any(figure.worst for figure in figures) else 2
    return markdown(["", "Measured", "Worst"][:width], [line[:width] for line in lines])


def case_table(table: Table, rows: Rows) -> str:
    """A line for each case that has the table's first column."""

    def text(cell: Cell, name: str) -> str:
        try:
            return cell(rows[name])
        except KeyError:
            return NONE

    cells = table.columns.values()
    lines = [[name, *(text(cell, name) for cell in cells)] for name in among(rows, table.cases)]
    return markdown([table.title, *table.columns], [line for line in lines if line[1] != NONE])


def section_text(found: Results, section: str) -> str:
    """Where its results are from, its figures, and its tables."""
    if section not in found:
        return f'Not measured. `make bench ARGS="{section}"` measures it.'
    module, rows = load_section(section), results.rows(found, section)
    tables = [case_table(table, rows) for table in getattr(module, "TABLES", ())]
    parts = [origin(found, section), figure_table(module.summarize(rows)), *tables]
    return "\n\n".join(filter(None, parts))


def lead_cell(found: Mapping[str, float], total: int) -> str:
    """The geometric mean with the worst case, and of how many if some are missing."""
    if not found:
        return NONE
    text = show(geometric_mean(found.values()), "×")
    text += f" ({show(min(found.values()), '×')})" if len(found) > 1 else ""
    return text + (f", {len(found)} of {total}" if len(found) < total else "")


def headline(found: Results, title: str, section: str, cases: str) -> list[str]:
    """One line of the README's table."""
    rows = among(results.rows(found, section), cases)
    if not rows:
        return [title, "Not measured", "", ""]
    total = len(among(load_section(section).CASES, cases))
    if total == 1:
        (time,) = values(rows, "ours ms").values()
        title += f": {show(time, 'ms') if time >= 1 else show(1e3 * time, 'µs')}"
    eager = leads(rows, "eager") | leads(rows, "library")
    calls, mixed = leads(rows, "compile"), leads_over_gpu_time(rows)
    compiled = f"{lead_cell(mixed, total)} †" if mixed and not calls else lead_cell(calls, total)
    return [title, lead_cell(eager, total), compiled, lead_cell(leads(rows, "compile", GPU), total)]


def edit_loop(found: Results) -> list[str]:
    """The README's line on `load_inline`, whose peer is in another section."""
    title = "From an edit of a `load_inline` file to its result"
    ours = values(results.rows(found, "inline"), "edit_s").get("one launch")
    theirs = values(results.rows(found, "workbench"), "edit_s").get("load_inline")
    if not ours:
        return [title, "Not measured", "", ""]
    lead = f"{show(theirs / ours, '×')}: torch's takes {show(theirs, 's')}" if theirs else NONE
    return [f"{title}: {show(ours, 's')}", lead, NONE, NONE]


def headlines(found: Results) -> str:
    """The README's table, and the cards that it is from."""
    header = ["", "Lead over eager torch", "Over torch.compile", "The same in GPU time"]
    brought, smaller = ([headline(found, *line) for line in part] for part in (BROUGHT, SMALLER))
    cards = " and an ".join(sorted({record["card"] for record in found.values()}))
    table = markdown(header, [*brought, edit_loop(found), *smaller])
    return f"On an {cards}:\n\n{table}" if cards else table


def losses(found: Results) -> Iterator[list[str]]:
    """For each section, job and peer: the cases whose lead is under 1, from the worst."""
    for section in SECTIONS:
        rows = results.rows(found, section, modes=())  # A loss stands, whatever mode is left.
        times = (re.fullmatch("ours (.*?) ?ms", key) for row in rows.values() for key in row)
        for job in dict.fromkeys(time[1] for time in times if time):
            for peer in ("eager", "library", "compile"):
                measured = leads(rows, peer, job)
                lost = sorted((lead, name) for name, lead in measured.items() if lead < 1)
                listed = "; ".join(f"{name}: {show(lead, '×')}" for lead, name in lost)
                if lost:
                    against = f"{peer}, {job}" if job else peer
                    yield [f"`{section}`", against, f"{len(lost)} of {len(measured)}", listed]


def generated(found: Results, name: str) -> str:
    """The text between one pair of markers."""
    if name == "headlines":
        return headlines(found)
    if name == "losses":
        table = markdown(["Section", "Against", "Cases lost", "Our leads"], losses(found))
        return table or "We lose none of the cases that are measured above."
    if name == "chart":
        link = f"![Each block's lead over torch.compile]({PICTURE.name})"
        return link if chart.panels(found) else "No block is measured, so there is no chart."
    if name not in SECTIONS:
        raise ValueError(f"a page asks for the figures of {name!r}, which is no section")
    return section_text(found, name)


def render(page: str, found: Results) -> str:
    """The page with every marked part written anew."""
    return MARKED.sub(lambda part: f"{part[1]}\n{generated(found, part[2])}\n\n{part[3]}", page)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.figures", description=__doc__)
    parser.add_argument("results", nargs="*", type=Path, help="files of runs, the newest last")
    found = results.read(results.PUBLISHED)
    for path in parser.parse_args().results:
        if not path.is_file():
            parser.error(f"{path} is no file")
        try:
            for section, record in results.read(path).items():
                results.merge(found, section, record)
        except ValueError as error:
            parser.error(str(error))
    pages = {page: render(page.read_text(encoding="utf-8"), found) for page in PAGES}
    results.write(results.PUBLISHED, found)
    for page, text in pages.items():
        page.write_text(text, encoding="utf-8")
    if panels := chart.panels(found):
        chart.draw(panels).savefig(PICTURE, dpi=100)


if __name__ == "__main__":
    main()
