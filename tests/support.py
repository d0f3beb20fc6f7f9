"""Helpers that several test files share."""

import os
import subprocess
import sys
import tempfile
import textwrap
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from cupy_kernels.runtime.device import CARD_VARIABLE
from cupy_kernels.runtime.nvrtc import compile_cubin

ROOT = Path(__file__).resolve().parent.parent


def unless_held(reason):
    """Skip a test while ``--card`` holds the process to another card."""
    return pytest.mark.skipif(bool(os.environ.get(CARD_VARIABLE)), reason=reason)


def assert_compiles(kernel, archs=(80, 90)):
    """Build ``kernel`` with NVRTC, and return the report for each architecture."""
    reports = [compile_cubin(kernel.program, arch) for arch in archs]
    for report in reports:
        assert report.cubin.startswith(b"\x7fELF")
        assert kernel.signature.symbol in report.ptx
    return reports


def run_python(code, cwd=None, **environment):
    """Run ``code`` in a new interpreter that can import the project, and return what it printed."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def held_gpu_bytes():
    """What live tensors take on the GPU, as requested: the allocator's rounding is not ours.

    Autograd's device thread drops a backward pass's tensors only some time after the pass has
    returned. It has done so once it has run another, and this one holds no memory.
    """
    nothing = torch.empty(0, device="cuda", requires_grad=True)
    torch.autograd.grad(-nothing, nothing, nothing.detach())
    return torch.cuda.memory_stats()["requested_bytes.all.current"]


@contextmanager
def much_gpu_memory():
    """Let one worker at a time run a test that takes many gigabytes."""
    with FileLock(Path(tempfile.gettempdir()) / f"cupy_kernels_tests_{os.getuid()}.lock"):
        try:
            yield
        finally:
            torch.cuda.empty_cache()
