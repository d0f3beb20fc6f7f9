"""The JSON file of results, which has a record for each section.

A record has the card, the versions, the commits and the modes that its figures are from. Under
"cases" it has each case's row for "ours", and one for each mode of torch.compile that was tried.
"""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from cupy_kernels.runtime.cache import write_atomically

from .harness import EVERY_MODE, LARGE_CALL, SMALL_CALL, Row, load_section
from .timing import GPU

FORMAT = 2
OURS = "ours"
FOLDER = Path(__file__).parent / "results"
PUBLISHED = FOLDER / "published.json"

Record = dict[str, Any]
Results = dict[str, Record]


def read(path: Path) -> Results:
    """The records by section. A file that does not exist has none."""
    if not path.exists():
        return {}
    contents = json.loads(path.read_text(encoding="utf-8"))
    if not isinstance(contents, dict) or contents.get("format") != FORMAT:
        raise ValueError(f"{path} does not hold benchmark results in format {FORMAT}")
    return dict(contents["sections"])


def write(path: Path, results: Results) -> None:
    """Replace the file, with one line for each row."""
    write_atomically(path, f"{_text({'format': FORMAT, 'sections': results})}\n".encode())


def _text(value: Any, indent: str = "") -> str:
    if not (isinstance(value, dict) and any(isinstance(item, dict) for item in value.values())):
        return json.dumps(_rounded(value), ensure_ascii=False)
    lines = (f"{indent} {_text(key)}: {_text(item, indent + ' ')}" for key, item in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    return float(f"{value:.5g}") if isinstance(value, float) else value


def cases_on(results: Results, section: str, machine: Record) -> dict[str, dict[str, Row]]:
    """The section's cases, if they are from the card and the versions that `machine` has."""
    record = results.get(section, {})
    is_alike = all(record.get(key) == machine[key] for key in ("card", "versions"))
    return record["cases"] if is_alike else {}


def merge(results: Results, section: str, new: Record) -> None:
    """Add rows to a section. Its earlier ones go if they are from another card or version."""
    cases = cases_on(results, section, new)
    for name, sides in new["cases"].items():
        cases[name] = cases.get(name, {}) | sides
    results[section] = {
        "card": new["card"],
        "versions": new["versions"],
        "commits": sorted({row["commit"] for sides in cases.values() for row in sides.values()}),
        "modes": [mode for mode in EVERY_MODE if any(mode in sides for sides in cases.values())],
        "cases": dict(sorted(cases.items())),
    }


def has_failed(row: Row) -> bool:
    """Whether it raised, or missed the accuracy rule."""
    return "error" in row or row.get("accurate") is False


def rows(results: Results, section: str, modes: Collection[str] = SMALL_CALL) -> dict[str, Row]:
    """One row for each case of which our side ran, in the section's order.

    "compile" has a time only where each of `modes` that can apply was tried, since a lead over the
    others alone could be too high.
    """
    cases, known = results.get(section, {}).get("cases", {}), load_section(section).CASES
    ran = [name for name in dict.fromkeys([*known, *cases]) if OURS in cases.get(name, {})]
    return {
        name: _joined(cases[name], known[name].modes_among(modes) if name in known else [])
        for name in ran
        if "error" not in cases[name][OURS]
    }


def _joined(sides: dict[str, Row], wanted: Collection[str]) -> Row:
    """Our columns; each mode's under its name; and under "compile" the least of them."""
    row, untried = _measured(sides[OURS]), {*wanted} - {*sides}
    call_modes = SMALL_CALL if "max-autotune" in wanted else wanted
    for mode in EVERY_MODE:
        for key, time in _measured(sides.get(mode, {})).items():
            if untried.isdisjoint(LARGE_CALL if GPU in key else call_modes):
                row[key] = min(time, row[key]) if key in row else time
            row[key.replace("compile", mode, 1)] = time
    return row


def _measured(row: Row) -> Row:
    """Without the notes: in place of a time, a few words may say why there is none."""
    return {
        key: value
        for key, value in row.items()
        if key not in ("commit", "error") and not (key.endswith(" ms") and isinstance(value, str))
    }
