"""`python -m bridge doctor`: report the installation, try it, and say how to mend it."""

from __future__ import annotations

import importlib.util
import platform

import torch

from bridge.launch import kernel
from bridge.modes import emulate
from bridge.workbench.checking import check
from bridge.workbench.environment import Environment, Finding, spell
from cupy_kernels.runtime import gcc
from cupy_kernels.runtime.cache import cache_dir
from cupy_kernels.runtime.inspection import find_disassembler
from cupy_kernels.runtime.installation import install_command
from cupy_kernels.runtime.nvrtc import CompileError

# It takes a half, so that the toolkit's headers are tried as well as the compiler.
_PROBE = """
__global__ void scale(const float* x, float* y, __half factor, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = float(factor) * x[i];
}
"""


def doctor() -> int:
    """Print the report, and return the exit status: 0 if nothing serious is wrong."""
    environment = Environment.detect()
    findings = environment.findings()
    for label, value in _facts(environment).items():
        print(f"{label:9} {value}", flush=True)
    try:
        print(f"{'kernel':9} {_run_probe()}")
        ran = True
    except Exception as error:  # Whatever stops the kernel is the diagnosis.
        print(f"{'kernel':9} failed: {error}")
        ran = False
        if isinstance(error, CompileError) and "cuda_fp16.h" in str(error):
            findings.append(Finding("the CUDA headers are missing", install_command()))

    for finding in findings:
        print(f"\n{finding}")
    healthy = ran and all(finding.minor for finding in findings)
    if healthy:
        print("\nNo problems found.")
    return 0 if healthy else 1


def _facts(environment: Environment) -> dict[str, str]:
    def optional(module: str) -> str:
        return "installed" if importlib.util.find_spec(module) else f"none (pip install {module})"

    cards = [
        "{}, sm_{}{}".format(torch.cuda.get_device_name(i), *torch.cuda.get_device_capability(i))
        for i in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    ]
    wheels = [f"{name} {spell(version)}" for name, version in environment.cupy_wheels.items()]
    built_for = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    expects_gpu = environment.driver or environment.has_card
    return {
        "Python": platform.python_version(),
        "driver": f"for CUDA {spell(environment.driver)}" if environment.driver else "none",
        "GPU": "; ".join(cards) or ("none that torch can use" if expects_gpu else "none"),
        "torch": f"{torch.__version__}, built {built_for}",
        "CuPy": ", ".join(wheels) or ("built from source" if environment.cupy_cuda else "none"),
        "NVRTC": spell(environment.nvrtc),
        "GCC": _compiler(),
        "nvdisasm": find_disassembler() or "none (for SASS: pip install nvidia-cuda-nvdisasm)",
        "IPython": optional("IPython"),
        "cache": str(cache_dir()),
    }


def _compiler() -> str:
    try:
        return gcc.compiler()[1].partition("\n")[0]
    except gcc.MissingCompiler as error:
        return f"none: {error}"


def _run_probe() -> str:
    on_gpu = torch.cuda.is_available()
    scale = kernel(_PROBE, "scale")

    def halve(x: torch.Tensor) -> torch.Tensor:
        y = torch.empty_like(x)
        scale(4, 256, (x, y, 0.5, x.numel()))
        return y

    with emulate():  # Only matters for CPU tensors.
        check(halve, lambda x: x / 2, torch.randn(1000, device="cuda" if on_gpu else "cpu"))
    return "ran correctly " + ("on the GPU" if on_gpu else "in the CPU emulator")
