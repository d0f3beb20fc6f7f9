"""Run every shipped kernel under compute-sanitizer's four tools. Any report fails the run."""

import argparse
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from tests.sanitize.verdict import TOOLS, found_planted, is_clean

WORKLOAD = [sys.executable, "-m", "tests.sanitize.workload"]
SHOWN_LINES = 40


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.sanitize", description=__doc__)
    add = parser.add_argument
    add("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    add("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 16), help="processes at once")
    add("--logs", type=Path, default=Path("build/sanitize"), help="the folder for the full output")
    return parser.parse_args()


def find_sanitizer():
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
    found = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    return found or sys.exit("compute-sanitizer, of the CUDA toolkit, is not on the PATH")


def options(tool):
    # Python sees every API error itself, and libraries provoke some to probe the driver.
    flags = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    flags += ["--show-backtrace", "device", "--print-limit", "100"]
    if tool == "memcheck":
        flags += ["--padding", "4096"]  # Or an overrun could land in the next tensor.
    if tool != "initcheck":  # It has to see what torch's kernels write.
        flags += ["--kernel-name-exclude", "kns=_ZN2at"]
    return flags


def run(sanitizer, tool, job, log):
    """Run one process under ``tool``, and return whether it went as it should."""
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    with log.open("w") as file:
        command = [sanitizer, *options(tool), *WORKLOAD, *job]
        status = subprocess.run(command, env=environment, stdout=file, stderr=file).returncode
    output = log.read_text(errors="replace")
    return found_planted(tool, status, output) if job[0] == "plant" else is_clean(status, output)


def excerpt(log):
    """The first report with the case before it, or else the end."""
    lines = log.read_text(errors="replace").splitlines()
    reports = [n for n, line in enumerate(lines) if n and line.startswith("=========")]
    shown = lines[reports[0] - 1 :][:SHOWN_LINES] if len(reports) > 1 else lines[-SHOWN_LINES:]
    return "\n".join(shown)


def main():
    arguments, sanitizer, began = parse_arguments(), find_sanitizer(), time.monotonic()
    arguments.logs.mkdir(parents=True, exist_ok=True)
    os.environ["CUPY_KERNELS_TUNE"] = "0"  # Times under a tool must not choose the kernels.
    if subprocess.run([*WORKLOAD, "compile"]).returncode:
        sys.exit("the workload fails even without the tools")
    print(f"{time.monotonic() - began:4.0f} s  compiled", flush=True)

    shards = max(arguments.jobs // len(arguments.tools) - 1, 1)
    jobs = {f"shard-{shard}": ["run", str(shard), str(shards)] for shard in range(shards)}
    failed = 0
    with ThreadPoolExecutor(arguments.jobs) as pool:
        logs = {}
        for tool in arguments.tools:
            for name, job in (jobs | {"planted-fault": ["plant", tool]}).items():
                log = arguments.logs / f"{tool}-{name}.log"
                logs[pool.submit(run, sanitizer, tool, job, log)] = log
        for done in as_completed(logs):
            log = logs[done]
            good, bad = ("found", "MISSED") if "planted" in log.stem else ("clean", "FAILED")
            verdict = good if done.result() else f"{bad}; see {log}\n{excerpt(log)}"
            print(f"{time.monotonic() - began:4.0f} s  {log.stem}: {verdict}", flush=True)
            failed += not done.result()
    sys.exit(f"{failed} of {len(logs)} runs failed" if failed else 0)


if __name__ == "__main__":
    main()
