"""Reads compute-sanitizer's output."""

import re

FINISHED = "every case of this shard has run"

# How each tool words the fault that planted.cu holds for it.
TOOLS = {
    "memcheck": "Invalid __global__ write",
    "racecheck": "Race reported",
    "initcheck": "Uninitialized __global__ memory read",
    "synccheck": "Barrier error",
}

_SUMMARY = re.compile(r"^=+ (?:ERROR|RACECHECK) SUMMARY: (\d+) ", re.MULTILINE)


def is_clean(status, output):
    """Whether the workload ran to its end, and the tool said nothing but that it found nothing."""
    said = [line for line in output.splitlines() if line.startswith("=========")]
    return status == 0 and FINISHED in output and len(said) == 2 and _counts(output) == [0]


def found_planted(tool, status, output):
    """Whether ``tool`` failed the run, and named the fault and the kernel."""
    named = TOOLS[tool] in output and f"planted_{tool}" in output
    return status != 0 and named and any(_counts(output))


def _counts(output):
    return [int(count) for count in _SUMMARY.findall(output)]
