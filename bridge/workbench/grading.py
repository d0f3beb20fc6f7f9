"""`python -m bridge grade`: runs `examining.py` in a child process, and reports what it found."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bridge.workbench.timings import format_time

CORRECT, WRONG, CANNOT_RUN = "correct", "wrong", "cannot run"


@dataclass(frozen=True)
class Task:
    """Two files in KernelBench's form. `settings` replace globals of the reference's file."""

    reference: str
    candidate: str
    seeds: int = 3
    tolerance: float = 0.0
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass
class Grade:
    """`findings` maps each kind of fault to its description. Times are in microseconds."""

    verdict: str = CANNOT_RUN
    findings: dict[str, str] = field(default_factory=dict)
    stage: str = "starting"
    device: str | None = None
    seeds: list[int] = field(default_factory=list)
    kernels: list[str] = field(default_factory=list)
    l2_error: float | None = None
    reference_us: float | None = None
    candidate_us: float | None = None
    speedup: float | None = None

    @property
    def status(self) -> int:
        """The command's exit status."""
        return (CORRECT, WRONG, CANNOT_RUN).index(self.verdict)

    def to_json(self) -> str:
        """Return every field, as one line."""
        return json.dumps(dataclasses.asdict(self))

    def __str__(self) -> str:
        lines = [f"{kind}: {text}".replace("\n", "\n    ") for kind, text in self.findings.items()]
        if self.l2_error is not None:
            seeds = ", ".join(map(str, self.seeds))
            lines.append(f"L2 error {self.l2_error:.1e} on {self.device}, with seeds {seeds}")
        if self.kernels:
            lines.append(f"kernels: {', '.join(self.kernels)}")
        if self.reference_us and self.candidate_us:
            ours, theirs = format_time(self.candidate_us), format_time(self.reference_us)
            lines.append(f"{ours}, beside {theirs} for the reference: {self.speedup:.2f}x")
        return "\n  ".join([self.verdict, *lines])


def grade(task: Task, seconds: float) -> Grade:
    """Grade in a child process, which may take `seconds`. What it prints goes to stderr."""
    if sys.platform != "linux":
        return Grade(findings={"error": f"grading needs Linux, and this system is {sys.platform}"})
    for path in (task.reference, task.candidate):
        if not os.path.isfile(path):
            return Grade(findings={"error": f"there is no file {path}"})
    with tempfile.TemporaryDirectory() as folder:
        notes = Path(folder, "grade.json")
        command = ["-m", "bridge.workbench.examining", repr(dataclasses.asdict(task)), str(notes)]
        # In a session of its own, so that the compilers that it starts end with it.
        child = subprocess.Popen(
            [sys.executable, *command], stdin=subprocess.DEVNULL, stdout=2, start_new_session=True
        )
        try:
            status = child.wait(seconds)
            how = signal.strsignal(-status) if status < 0 else f"status {status}"
            kind, cause = "crash", f"the process ended ({how})"
        except subprocess.TimeoutExpired:
            kind, cause = "timeout", f"{seconds:g} s passed"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        result = Grade(**json.loads(notes.read_text())) if notes.exists() else Grade()
    if result.stage != "done":
        result.verdict = CANNOT_RUN
        result.findings[kind] = f"{cause} while {result.stage}"
    return result
