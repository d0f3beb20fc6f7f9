"""The command line: `python -m bridge doctor` and `python -m bridge grade`."""

import argparse
import ast
import sys
from typing import Any

from .workbench.doctor import doctor
from .workbench.grading import Task, grade


def main() -> int:
    """Run the command that the arguments name, and return its exit status."""
    parser = argparse.ArgumentParser(prog="python -m bridge")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="check the driver, torch, CuPy and NVRTC, and run a kernel")
    add = commands.add_parser(
        "grade",
        help="check and time a KernelBench solution",
        description="Exits with 0 if the candidate is correct, 1 if wrong, 2 if it cannot run. "
        "Both files run with your rights: this is no sandbox.",
    ).add_argument
    add("reference", help="a file with Model, get_inputs and get_init_inputs")
    add("candidate", help="a file with ModelNew")
    add("--json", action="store_true", help="print the result as JSON")
    add("--timeout", type=float, default=300, help="seconds for the whole grade (300)")
    add("--seeds", type=int, default=Task.seeds, help=f"inputs to check on ({Task.seeds})")
    add("--tolerance", type=float, default=0, help="also accept relative errors below this")
    add("--set", type=_setting, action="append", default=[], help="as in batch_size=2")
    given = parser.parse_args()
    if given.command == "doctor":
        return doctor()
    if not (given.seeds > 0 and given.timeout > 0 and 0 <= given.tolerance < 1):
        parser.error("--seeds and --timeout must be positive, and --tolerance from 0 to under 1")
    task = Task(given.reference, given.candidate, given.seeds, given.tolerance, dict(given.set))
    result = grade(task, given.timeout)
    print(result.to_json() if given.json else result)
    return result.status


def _setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, ast.literal_eval(value)
    except (SyntaxError, ValueError):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=a Python literal") from None


if __name__ == "__main__":
    sys.exit(main())
