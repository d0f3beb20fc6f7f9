"""Asks the NVIDIA driver which CUDA it supports, since torch and CuPy may be absent or broken.

The Makefile runs this file before anything is installed, so it imports the standard library only.
It then prints the index of the torch that fits the driver, or nothing where pip's own does.
"""

import ctypes
import re
import subprocess
import sys
from pathlib import Path

_TORCH_INDEX = "https://download.pytorch.org/whl"
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"


def supported_cuda() -> tuple[int, int] | None:
    """Return the newest CUDA that the driver runs, or ``None`` if there is no driver."""
    return _ask_nvidia_smi() or _ask_library()


def torch_index(cuda: tuple[int, ...]) -> str:
    """Return where the builds of torch are for a driver that supports ``cuda``."""
    # A build runs on any driver of its major version. Blackwell cards need 12.8, in both.
    build = "cu130" if cuda >= (13,) else "cu128" if cuda >= (12, 8) else "cu126"
    return f"{_TORCH_INDEX}/{build}"


def has_card() -> bool:
    """Tell whether an NVIDIA GPU is plugged in, with or without a driver."""
    try:
        return any(
            (device / "vendor").read_text().startswith(_NVIDIA)
            and (device / "class").read_text().startswith(_DISPLAY_CLASS)
            for device in _PCI_DEVICES.iterdir()
        )
    except OSError:
        return False


def _ask_nvidia_smi() -> tuple[int, int] | None:
    try:
        done = subprocess.run(["nvidia-smi"], capture_output=True, errors="replace", timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.search(r"CUDA (?:UMD )?Version\s*:\s*(\d+)\.(\d+)", done.stdout)
    return (int(found[1]), int(found[2])) if found else None


def _ask_library() -> tuple[int, int] | None:
    """A container may be given the driver's library without its programs."""
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if library.cuDriverGetVersion(ctypes.byref(version)) or not version.value:
        return None
    return version.value // 1000, version.value % 1000 // 10


if __name__ == "__main__":
    supported = supported_cuda()
    if supported and supported[0] == 12:
        print(torch_index(supported))
