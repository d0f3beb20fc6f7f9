"""Brings device `printf` into a cell's output.

The driver prints with C's stdio when the host next waits for the GPU. That may be several cells
later, and in Jupyter it goes to the server's terminal rather than to the notebook.
"""

from __future__ import annotations

import ctypes
import functools
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from bridge.modes import Launch, observers
from bridge.workbench.debugging import wait_for
from cupy_kernels.runtime.source import without_comments

_STDOUT = 1


@functools.lru_cache(maxsize=1024)
def prints(text: str) -> bool:
    """Tell whether CUDA C calls printf."""
    return "printf" in text and bool(re.search(r"\bprintf\b", without_comments(text)))


def relay_printf(enabled: bool) -> None:
    """Start or stop watching launches. While it is off, they pay nothing."""
    if _relay in observers:
        observers.remove(_relay)
    if enabled and sys.platform == "linux":  # Elsewhere the driver's own output must do.
        observers.insert(0, _relay)  # Ahead of any other observer that would synchronise.


def _relay(launch: Launch) -> None:
    if launch.device.type == "cuda" and prints(launch.kernel.program.text):
        with _c_output_to_python():
            wait_for(launch)


@contextmanager
def _c_output_to_python() -> Iterator[None]:
    libc = ctypes.CDLL(None)
    sys.stdout.flush()
    with tempfile.TemporaryFile() as file:
        original = os.dup(_STDOUT)
        os.dup2(file.fileno(), _STDOUT)
        try:
            yield
        finally:
            libc.fflush(None)
            os.dup2(original, _STDOUT)
            os.close(original)
            file.seek(0)
            sys.stdout.write(file.read().decode(errors="replace"))
