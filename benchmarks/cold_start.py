"""Times a first call in a new process whose kernel caches are empty."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path


def first_call_seconds(setup: str, call: str) -> float:
    """Run ``setup``, then time ``call``. The time includes importing CuPy and loading NVRTC."""
    script = (
        f"import time, torch\n{setup}\ntorch.cuda.synchronize()\nstart = time.perf_counter()\n"
        f"with torch.no_grad(): {call}\n"
        "torch.cuda.synchronize()\nprint(time.perf_counter() - start)"
    )
    with tempfile.TemporaryDirectory() as folder:
        caches = ("CUPY_CACHE_DIR", "CUPY_KERNELS_CACHE_DIR", "CUDA_CACHE_PATH")
        environment = os.environ | {name: f"{folder}/{name}" for name in caches}
        printed = subprocess.check_output(
            [sys.executable, "-c", script], env=environment, cwd=Path(__file__).parent.parent
        )
    return float(printed.split()[-1])
