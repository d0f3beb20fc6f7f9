"""Times a first call in a new process whose kernel caches are empty."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

_CACHES = ("CUPY_CACHE_DIR", "CUPY_KERNELS_CACHE_DIR", "CUDA_CACHE_PATH")
_CACHES_OF_COMPILE = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")

_SCRIPT = """
import os, threading, time, torch
{setup}
torch.cuda.synchronize()
torch.cuda.empty_cache()
print("ready", flush=True)
input()
threading.Timer({limit}, lambda: print("seconds", {limit}, flush=True) or os._exit(0)).start()
start = time.perf_counter()
with torch.no_grad():
    {call}
torch.cuda.synchronize()
print("seconds", time.perf_counter() - start, flush=True)
os._exit(0)
"""


def first_call(setup: str, call: str, limit: float = 3600) -> Callable[[], float]:
    """Run ``setup`` now, and return a function that gives the seconds that ``call`` then takes.

    They include importing CuPy and loading NVRTC. torch.compile has its default of threads.
    A call that is not over after ``limit`` seconds is ended, and counts as that long.
    """
    folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    environment = os.environ | {n: f"{folder.name}/{n}" for n in (*_CACHES, *_CACHES_OF_COMPILE)}
    environment.pop("TORCHINDUCTOR_COMPILE_THREADS", None)
    process = subprocess.Popen(
        [sys.executable, "-c", _SCRIPT.format(setup=setup, call=call, limit=limit)],
        env=environment,
        cwd=Path(__file__).parent.parent,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    _read(process, "ready")

    def seconds() -> float:
        with folder:
            print(file=process.stdin, flush=True)
            return float(_read(process, "seconds").split()[1])

    return seconds


def _read(process: "subprocess.Popen[str]", start: str) -> str:
    others = []
    for line in process.stdout or ():
        if line.startswith(start):
            return line
        others.append(line)
    raise RuntimeError(f"the new process ended early:\n{''.join(others)}")
