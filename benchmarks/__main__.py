"""Run sections of the benchmark, print their tables and merge them into one JSON file."""

import argparse
import importlib.metadata
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

from bridge.workbench.tables import text_table
from cupy_kernels.runtime.cache import write_atomically
from cupy_kernels.runtime.installation import installed_wheels

from .harness import COMPILED, Figure, Row, load_section
from .workers import run_jobs

SECTIONS = (
    *("planar", "stacks", "splines", "flows", "workbench", "inline", "reductions", "scaling"),
    *("blocks", "blocks_cudnn", "blocks_bfloat16", "training", "level1", "zoo"),
)
HERE = Path(__file__).parent


def parse_arguments() -> argparse.Namespace:
    """Read the command line, and pass the paths on to the workers through the environment."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    add("--model", type=Path, help="a file whose ModelNew(dim, num_flows) joins the planar section")
    add("--kernelbench", type=Path, help="a folder of KernelBench files, for the blocks section")
    add("--only", default="", help="run the cases whose names match this regular expression")
    add("--no-compile", action="store_true", help=f"skip '...{COMPILED}', and that peer in level1")
    add("--workers", type=int, default=os.cpu_count(), help="processes that compile at once")
    add("--commit", help="what to file the results under; by default `git describe`")
    add("--output", type=Path, help="the JSON file; by default under benchmarks/results/")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.sections if name not in SECTIONS]:
        parser.error(f"no section {unknown[0]!r}: choose from {', '.join(SECTIONS)}")
    for option in ("model", "kernelbench"):
        if path := getattr(arguments, option):
            if not path.exists():
                parser.error(f"--{option}: {path} does not exist")
            os.environ[f"BENCH_{option.upper()}"] = str(path.resolve())
    if arguments.no_compile:
        os.environ["BENCH_NO_COMPILE"] = "1"
    if not torch.cuda.is_available():
        parser.error("timing needs a CUDA device, and torch finds none")
    return arguments


def current_commit() -> str:
    """Name the checked-out commit, marking uncommitted changes."""
    command = ["git", "describe", "--always", "--dirty"]
    done = subprocess.run(command, cwd=HERE, capture_output=True, text=True)
    return done.stdout.strip() or "unknown"


def merge(path: Path, run: dict[str, Any], section: str, name: str, row: Row) -> None:
    """Add a row to the results on disk."""
    results = read_results(path, run)
    results["sections"].setdefault(section, {})[name] = row
    write_atomically(path, json.dumps(results, indent=1, ensure_ascii=False).encode())


def read_results(path: Path, run: dict[str, Any]) -> dict[str, Any]:
    """Return earlier results of the same commit, card and libraries, or an empty set."""
    results: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {}
    if results and results.get("run") != run:
        sys.exit(f"{path} holds the results of another run, {results.get('run')}; choose --output")
    return results or {"format": 1, "run": run, "sections": {}}


def show(value: Any) -> str:
    """Format one cell."""
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return str(value)


def show_figure(figure: Figure) -> list[str]:
    """Format a figure beside its target."""
    bound = "at most" if figure.at_most else "at least"
    target = "" if figure.target is None else f"{bound} {show(figure.target)}"
    return [
        figure.name,
        f"{show(figure.value)} {figure.unit}",
        target,
        "" if figure.met else "MISSED",
    ]


def print_section(section: str, rows: dict[str, Row]) -> None:
    """Print one table for each set of columns, and then the figures."""
    order = {name: index for index, name in enumerate(load_section(section).CASES)}
    names = sorted(rows, key=lambda name: order.get(name, len(order)))
    passed = {name: rows[name] for name in names if "error" not in rows[name]}
    for columns in dict.fromkeys(tuple(row) for row in passed.values()):
        alike = {name: row for name, row in passed.items() if tuple(row) == columns}
        lines = [[name, *map(show, row.values())] for name, row in alike.items()]
        print(f"\n{text_table([[section, *columns], *lines])}")
    figures = load_section(section).summarize(passed) if passed else []
    print(f"\n{text_table([['', 'measured', 'target', ''], *map(show_figure, figures)])}\n")


def main() -> int:
    """Return 1 if a case failed its check or raised."""
    arguments = parse_arguments()
    card, commit = torch.cuda.get_device_name(), arguments.commit or current_commit()
    versions = {name: importlib.metadata.version(name) for name in ("torch", *installed_wheels())}
    run = {"commit": commit, "card": card, **versions}
    path = arguments.output or HERE / "results" / f"{commit}-{card.replace(' ', '-')}.json"
    read_results(path, run)
    jobs = [
        (section, name)
        for section in SECTIONS
        if section in (arguments.sections or SECTIONS)
        for name in load_section(section).CASES
        if re.search(arguments.only, name)
        if not (arguments.no_compile and name.endswith(COMPILED))
    ]
    if not jobs:
        sys.exit(f"no case matches --only {arguments.only!r}")
    print(", ".join(f"{key} {value}" for key, value in run.items()))

    failed, started = False, time.monotonic()
    for (section, name), row in run_jobs(jobs, max(1, arguments.workers)):
        merge(path, run, section, name, row)
        failed |= "error" in row or row.get("accurate") is False
        outcome = f"FAILED\n{row['error']}" if "error" in row else "done"
        print(
            f"[{time.monotonic() - started:4.0f} s] {section}, {name}: {outcome}", file=sys.stderr
        )
    for section in dict(jobs):
        print_section(section, read_results(path, run)["sections"][section])
    print(f"wrote {path}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
