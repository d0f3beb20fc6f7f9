"""Run sections of the benchmark, print their tables and merge them into one JSON file."""

import argparse
import importlib.metadata
import math
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Collection
from contextlib import closing
from pathlib import Path

import torch

from bridge.workbench.tables import text_table
from cupy_kernels.runtime.installation import installed_wheels

from . import results
from .harness import SECTIONS, SMALL_CALL, Row, load_section
from .jobs import Job, plan
from .results import OURS, Record, Results
from .summary import Figure, show
from .workers import run_jobs


def parse_arguments() -> argparse.Namespace:
    """Read the command line, and pass the paths on to the workers through the environment."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    add("--model", type=Path, help="a file whose ModelNew(dim, num_flows) joins the planar section")
    add("--kernelbench", type=Path, help="a folder of KernelBench files, for the blocks section")
    add("--only", type=pattern, help="run the jobs that match this, as '[section, ]case[, mode]'")
    add("--skip", type=pattern, help="leave out the jobs that match this, likewise")
    add("--modes", nargs="+", choices=SMALL_CALL, default=SMALL_CALL, help="of torch.compile")
    add("--no-compile", action="store_const", const=(), dest="modes", help="try no mode")
    add("--resume", action="store_true", help="leave out the jobs whose results the file has")
    add("--seconds", type=float, default=math.inf, help="stop after this long")
    add("--workers", type=int, default=os.cpu_count(), help="processes that compile at once")
    add("--commit", help="what to file the results under; by default `git describe`")
    add("--output", type=Path, help="the JSON file; by default benchmarks/results/latest.json")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.sections if name not in SECTIONS]:
        parser.error(f"no section {unknown[0]!r}: choose from {', '.join(SECTIONS)}")
    for option in ("model", "kernelbench"):
        if path := getattr(arguments, option):
            if not path.exists():
                parser.error(f"--{option}: {path} does not exist")
            os.environ[f"BENCH_{option.upper()}"] = str(path.resolve())
    if not torch.cuda.is_available():
        parser.error("timing needs a CUDA device, and torch finds none")
    arguments.sections = [name for name in SECTIONS if name in (arguments.sections or SECTIONS)]
    name = "latest-kernelbench.json" if arguments.kernelbench else "latest.json"
    arguments.output = arguments.output or results.FOLDER / name
    return arguments


def pattern(text: str) -> re.Pattern[str]:
    """A regular expression from the command line."""
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from None


def matches(wanted: re.Pattern[str], job: Job) -> bool:
    """With or without its section."""
    return bool(wanted.search(str(job)) or wanted.search(str(job).partition(", ")[2]))


def is_finished(job: Job, found: Results, machine: Record) -> bool:
    """Whether it has a result from this card and these versions."""
    row = results.cases_on(found, job.section, machine).get(job.name, {}).get(job.side)
    return row is not None and not results.has_failed(row)


def current_commit() -> str:
    """Name the checked-out commit, marking uncommitted changes."""
    command = ["git", "describe", "--always", "--dirty"]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    return done.stdout.strip() or "unknown"


def stored(row: Row, commit: str) -> Row:
    """Of a traceback, the file keeps the line that names the last error."""
    if "error" in row:
        named = re.findall(r"^[\w.]+(?:Error|Exception|TooSlow)\b.*", row["error"], re.MULTILINE)
        row = {"error": (named or row["error"].strip().splitlines())[-1][:200]}
    return row | {"commit": commit}


def figure_line(figure: Figure, prefix: str = "") -> list[str]:
    """Format a figure beside its target."""
    bound = "at most" if figure.at_most else "at least"
    target = "" if figure.target is None else f"{bound} {figure.target:.3g}"
    missed = "" if figure.met else "MISSED"
    return [prefix + figure.name, show(figure.value, figure.unit), target, missed]


def print_section(found: Results, section: str, modes: Collection[str]) -> None:
    """Print one table for each set of columns, and then the figures against these modes."""
    rows = results.rows(found, section, modes)
    for columns in dict.fromkeys(tuple(row) for row in rows.values()):
        alike = {name: row for name, row in rows.items() if tuple(row) == columns}
        lines = [[name, *map(show, row.values())] for name, row in alike.items()]
        print(f"\n{text_table([[section, *columns], *lines])}")
    lines = [[f"{section}, at {', '.join(found[section]['commits'])}", "measured", "target", ""]]
    for figure in load_section(section).summarize(rows):
        lines.append(figure_line(figure))
        lines += [figure_line(figure.worst, "  worst: ")] if figure.worst else []
    print(f"\n{text_table(lines)}\n")


def main() -> int:
    """Return 1 if our side of a case failed its check or raised."""
    started, arguments = time.monotonic(), parse_arguments()
    commit = arguments.commit or current_commit()
    versions = {name: importlib.metadata.version(name) for name in ("torch", *installed_wheels())}
    machine = {"card": torch.cuda.get_device_name(), "versions": versions}
    try:
        found = results.read(arguments.output)
    except ValueError as error:
        sys.exit(f"{error}; choose another --output")
    jobs = plan(arguments.sections, arguments.modes)
    jobs = [job for job in jobs if not arguments.only or matches(arguments.only, job)]
    jobs = [job for job in jobs if not (arguments.skip and matches(arguments.skip, job))]
    if not jobs:
        sys.exit("--only and --skip leave no case to run")
    sections = {job.section for job in jobs}
    jobs = [job for job in jobs if not (arguments.resume and is_finished(job, found, machine))]
    print(f"{len(jobs)} jobs at {commit}, on {machine['card']} with {versions}", flush=True)

    # The workers lead process groups of their own, and must not outlive us.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    failed, unfinished = False, set(jobs)
    with closing(run_jobs(jobs, max(1, arguments.workers), started + arguments.seconds)) as run:
        for job, row in run:
            cases = {job.name: {job.side: stored(row, commit)}}
            results.merge(found, job.section, machine | {"cases": cases})
            results.write(arguments.output, found)
            unfinished.remove(job)
            failed |= job.side == OURS and results.has_failed(row)
            outcome = f"FAILED\n{row.get('error', '')}" if results.has_failed(row) else "done"
            print(f"[{time.monotonic() - started:4.0f} s] {job}: {outcome}", file=sys.stderr)
    for section in arguments.sections:
        if section in sections and section in found:
            print_section(found, section, arguments.modes)
    if unfinished:
        print(f"no time was left for {len(unfinished)} jobs, which --resume runs")
    print(f"wrote {arguments.output}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
