"""Imports CuPy on first use, and says how to mend an installation that cannot work."""

import functools
import importlib.metadata
import sys
from typing import Any

from .cupy_cache import import_cupy

_WHEELS = ("cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x")
_required_major: int | None = None


class InstallationError(ImportError):
    """CuPy is missing or does not fit. The message holds the command that mends it."""


def require_cuda(major: int | None) -> None:
    """Refuse any CuPy that is not built for CUDA ``major``, which the host framework uses."""
    global _required_major
    _required_major = major
    load_cupy.cache_clear()


def installed_wheels() -> list[str]:
    """Return the names of the CuPy wheels in this environment."""
    return [name for name in _WHEELS if any(importlib.metadata.distributions(name=name))]


def install_command(major: int | None = None) -> str:
    """Return the shell command that leaves the CuPy for CUDA ``major``, with NVRTC and headers.

    By default that is the host framework's CUDA.
    """
    major = major or _required_major or 12
    install = f'pip install cupy-cuda{major}x "cuda-toolkit[nvrtc,cudart]=={major}.*"'
    present = installed_wheels()
    return f"pip uninstall -y {' '.join(present)} && {install}" if present else install


def broken(cause: str) -> InstallationError:
    """Return the error for an installation that fails because of ``cause``."""
    return InstallationError(f"{cause}. To fix it, run:\n    {install_command()}")


def unsupported_system() -> str | None:
    """Say why no CuPy can be installed on this system, if none can."""
    if sys.platform in ("linux", "win32"):
        return None
    return f"CUDA kernels need CuPy, even in the emulator, and it has no build for {sys.platform}"


@functools.cache
def load_cupy() -> Any:
    """Return the ``cupy`` module. This loads NVRTC, and does not start CUDA."""
    if cause := unsupported_system():
        raise InstallationError(cause)
    if len(wheels := installed_wheels()) > 1:
        raise broken(f"{' and '.join(wheels)} are both installed, and overwrite each other")
    try:
        cupy = import_cupy()
    except ImportError as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        raise broken("CuPy is not installed" if missing else "CuPy fails to import") from error
    major = cupy.cuda.driver.get_build_version() // 1000
    if _required_major not in (None, major):
        raise broken(f"CuPy is built for CUDA {major}, but torch for CUDA {_required_major}")
    try:
        cupy.cuda.nvrtc.getVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise broken("CuPy cannot load NVRTC, the run-time compiler") from error
    return cupy
