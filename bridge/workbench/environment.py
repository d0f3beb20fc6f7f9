"""What is installed on this machine, and which parts of it do not fit together."""

from __future__ import annotations

import importlib.metadata
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from cupy_kernels.runtime import driver, installation

Version = tuple[int, ...]


class Finding(NamedTuple):
    """A mismatch and the command that fixes it. Kernels still run despite a `minor` one."""

    cause: str
    fix: str
    minor: bool = False

    def __str__(self) -> str:
        return f"{'note' if self.minor else 'PROBLEM'}: {self.cause}\n    {self.fix}"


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
    has_card: bool = False
    cuda_error: str | None = None
    visible_devices: str | None = None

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
            driver=driver.supported_cuda(),
            torch_cuda=_parse(torch.version.cuda) if torch.version.cuda else None,
            cupy_wheels=_versions(*installation.installed_wheels()),
            cupy_cuda=cupy_cuda,
            cupy_error=cupy_error,
            nvrtc=nvrtc,
            packages=_versions(*names),
            has_card=driver.has_card(),
            cuda_error=_cuda_error(),
            visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
        )

    def findings(self) -> list[Finding]:
        """Return every mismatch, the most basic first."""
        return [*self.gpu_findings(), *self._cupy_findings(), *self._package_findings()]

    def gpu_findings(self) -> Iterator[Finding]:
        """Yield what keeps torch from a GPU that this machine seems to have."""
        if self.driver is None:
            if self.has_card:
                cause = "there is an NVIDIA GPU, but no driver for it is in reach"
                fix = "install NVIDIA driver 525 or later; in Docker, pass --gpus all"
                yield Finding(cause, fix, minor=True)
        elif self.driver[0] < 12:
            yield Finding("the driver is older than CUDA 12", "install NVIDIA driver 525 or later")
        elif self.torch_cuda is None:
            cause = "there is an NVIDIA driver, but torch is built without CUDA"
            yield Finding(cause, self._change_torch(self.driver))
        elif self.torch_cuda[0] > self.driver[0]:
            yield Finding(
                f"torch is built for CUDA {self.torch_cuda[0]}, but the driver supports only "
                f"{spell(self.driver)}; update the driver, or change torch",
                self._change_torch(self.driver),
            )
        elif self.cuda_error and self.visible_devices is not None:
            cause = f"torch finds no GPU with CUDA_VISIBLE_DEVICES={self.visible_devices}"
            yield Finding(cause, "unset CUDA_VISIBLE_DEVICES", minor=True)
        elif self.cuda_error:
            cause = f"there is an NVIDIA driver, but torch cannot start CUDA ({self.cuda_error})"
            yield Finding(cause, "see that nvidia-smi lists the GPU; after a driver update, reboot")

    def _change_torch(self, cuda: Version) -> str:
        """CuPy goes with it, unless it already fits the new torch."""
        command = f"pip install --force-reinstall torch --index-url {driver.torch_index(cuda)}"
        major = min(cuda[0], 13)
        if self.cupy_cuda == major:
            return command
        return f"{command} && {installation.install_command(major)}"

    def _cupy_findings(self) -> Iterator[Finding]:
        wanted = self.torch_cuda[0] if self.torch_cuda else self.cupy_cuda
        reinstall = installation.install_command()
        if unsupported := installation.unsupported_system():
            yield Finding(unsupported, "use Linux; here, CPU tensors run as plain torch")
        elif len(self.cupy_wheels) > 1:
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
        if "ml_dtypes" not in self.packages:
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


def _cuda_error() -> str | None:
    """Return why a CUDA build of torch cannot start CUDA, if it cannot."""
    if not torch.version.cuda or torch.cuda.is_available():
        return None
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        return str(error).strip().partition("\n")[0]
    return "it finds no GPU"
