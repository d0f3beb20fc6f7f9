"""What is installed on this machine, and which parts of it do not fit together."""

from __future__ import annotations

import ctypes
import importlib.metadata
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from cupy_kernels.runtime import installation

Version = tuple[int, ...]

_TORCH_INDEX = "https://download.pytorch.org/whl"
# The torch build to suggest for each major version of CUDA.
_TORCH_BUILD = {12: "cu126", 13: "cu130"}


class Finding(NamedTuple):
    """A mismatch and the command that fixes it. Kernels still run despite a `minor` one."""

    cause: str
    fix: str
    minor: bool = False


@dataclass(frozen=True)
class Environment:
    """The versions that must agree. None stands for a part that is absent."""

    driver: Version | None
    torch_cuda: Version | None
    cupy_wheels: dict[str, Version]
    cupy_cuda: int | None
    cupy_error: str | None
    nvrtc: Version | None
    packages: dict[str, Version]

    @staticmethod
    def detect() -> Environment:
        """Look at this process. It loads the driver and NVRTC, and creates no context."""
        cupy_cuda = nvrtc = cupy_error = None
        try:
            import cupy

            cupy_cuda = cupy.cuda.driver.get_build_version() // 1000
            nvrtc = tuple(cupy.cuda.nvrtc.getVersion())
        except Exception as error:  # A broken installation can fail in any way.
            cupy_error = f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]
        names = ("cuda-bindings", "ml_dtypes", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12")
        return Environment(
            driver=_driver_version(),
            torch_cuda=_parse(torch.version.cuda) if torch.version.cuda else None,
            cupy_wheels=_versions(*installation.installed_wheels()),
            cupy_cuda=cupy_cuda,
            cupy_error=cupy_error,
            nvrtc=nvrtc,
            packages=_versions(*names),
        )

    def findings(self) -> list[Finding]:
        """Return every mismatch, the most basic first."""
        return [*self._torch_findings(), *self._cupy_findings(), *self._package_findings()]

    def _torch_findings(self) -> Iterator[Finding]:
        if self.driver is None:
            return
        build = _TORCH_BUILD[min(max(self.driver[0], 12), 13)]
        fix = f"pip install --force-reinstall torch --index-url {_TORCH_INDEX}/{build}"
        if self.driver[0] < 12:
            yield Finding("the driver is older than CUDA 12", "install NVIDIA driver 525 or later")
        elif self.torch_cuda is None:
            yield Finding("there is an NVIDIA driver, but torch is built without CUDA", fix)
        elif self.torch_cuda[0] > self.driver[0]:
            yield Finding(
                f"torch is built for CUDA {self.torch_cuda[0]}, but the driver supports only "
                f"{spell(self.driver)}; update the driver, or change torch",
                fix,
            )

    def _cupy_findings(self) -> Iterator[Finding]:
        wanted = self.torch_cuda[0] if self.torch_cuda else self.cupy_cuda
        reinstall = installation.install_command()
        if len(self.cupy_wheels) > 1:
            both = " and ".join(self.cupy_wheels)
            yield Finding(f"{both} are both installed, and overwrite each other", reinstall)
        elif self.cupy_cuda is None:
            broken = f"CuPy fails to import ({self.cupy_error})"
            yield Finding(broken if self.cupy_wheels else "CuPy is not installed", reinstall)
        elif self.cupy_cuda != wanted:
            cause = f"CuPy is built for CUDA {self.cupy_cuda}, but torch for CUDA {wanted}"
            yield Finding(cause, reinstall)
        elif self.nvrtc is None:
            yield Finding(f"CuPy cannot load NVRTC ({self.cupy_error})", reinstall)
        elif self.nvrtc[0] != wanted:
            stray = "nvidia-cuda-nvrtc" if self.nvrtc[0] > 12 else "nvidia-cuda-nvrtc-cu12"
            remove = f"pip uninstall -y {stray} && " if stray in self.packages else ""
            yield Finding(
                f"CuPy for CUDA {wanted} has picked up NVRTC {spell(self.nvrtc)}",
                f'{remove}pip install "cuda-toolkit[nvrtc,cudart]=={wanted}.*"',
            )

    def _package_findings(self) -> Iterator[Finding]:
        bindings = self.packages.get("cuda-bindings")
        if self.torch_cuda and bindings and bindings[0] != self.torch_cuda[0]:
            yield Finding(
                f"cuda-bindings is {spell(bindings)}, but torch is for CUDA {self.torch_cuda[0]}",
                f'pip install "cuda-bindings=={self.torch_cuda[0]}.*"',
            )
        if len(self.cupy_wheels) != 1:
            return
        ((wheel, version),) = self.cupy_wheels.items()
        upgrade = f'pip install "{wheel}>=14.2" ml_dtypes'
        if version < (14,):
            yield Finding(f"CuPy {spell(version)} is too old, and refuses bfloat16", upgrade)
        elif version < (14, 2):
            cause = f"CuPy {spell(version)} compiles templates again in every process"
            yield Finding(cause, upgrade, minor=True)
        elif "ml_dtypes" not in self.packages:
            cause = "bridge.to_cupy needs ml_dtypes for bfloat16"
            yield Finding(cause, "pip install ml_dtypes", minor=True)


def spell(version: Version | None) -> str:
    """Return a version as text."""
    return ".".join(map(str, version)) if version else "none"


def _parse(text: str) -> Version:
    return tuple(int(part) for part in re.findall(r"\d+", text)[:3])


def _versions(*names: str) -> dict[str, Version]:
    found = {}
    for name in names:
        try:
            found[name] = _parse(importlib.metadata.version(name))
        except importlib.metadata.PackageNotFoundError:
            continue
    return found


def _driver_version() -> Version | None:
    """Ask the driver itself, since torch and CuPy may be the parts that are broken."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000, version.value % 1000 // 10
