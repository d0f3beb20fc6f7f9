"""Checked launches with torch tensors, on torch's device and stream."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from cupy_kernels.runtime.arguments import Strided, bind, extents
from cupy_kernels.runtime.device import CPU, Device, get_device
from cupy_kernels.runtime.geometry import Dims, check_block, check_grid
from cupy_kernels.runtime.kernel import Kernel, Plan
from cupy_kernels.runtime.signature import POINTER, VIEW, Signature
from cupy_kernels.runtime.source import Define, Source

from . import internals, tensors
from .modes import Issued, Launch, observers, state
from .shortcut import make_shortcut
from .tensors import DTYPE_NAME as DTYPE_NAME


def launch(
    kernel: Kernel, grid: Dims, block: Dims, args: Sequence[Any], shared_mem: int = 0
) -> None:
    """Check ``args`` against the kernel's signature, and launch where the tensors are."""
    build = kernel.build
    if build.shortcut is None:
        build.shortcut = make_shortcut(build.signature)
    values, device, written = build.shortcut(args) or bind(build.signature, args, tensors)
    grid, block = check_grid(grid), check_block(block)
    if device is None:
        device = _default_device()
    if device == CPU and not state.emulating:
        raise _not_on_gpu(build.signature, args)
    if 0 in grid:
        return
    if device == CPU:
        build.emulate(grid, block, values, shared_mem, extents(build.signature, args, tensors))
    else:
        # Read at every launch: graph capture and side streams change it.
        stream = internals.current_stream(device)
        if device == internals.current_device():
            build.launch(device, stream, grid, block, values, shared_mem)
        else:
            with torch.cuda.device(device):
                build.launch(device, stream, grid, block, values, shared_mem)
    internals.increment_version(written)
    if state.recorded is not None:
        state.recorded.append(Issued(kernel, grid, block, shared_mem, values, args))
    if observers:
        where = torch.device("cpu") if device == CPU else torch.device("cuda", device)
        arrays = [arg.array if type(arg) is Strided else arg for arg in args]
        sizes = tuple(array.nbytes if isinstance(array, torch.Tensor) else 0 for array in arrays)
        for observer in tuple(observers):
            observer(Launch(kernel.name, kernel, grid, block, shared_mem, where, sizes))


def run(plan: Plan, *args: Any) -> None:
    """Launch ``plan`` with torch tensors."""
    launch(plan.kernel, plan.grid, plan.block, args, plan.shared_mem)


def device_of(tensor: torch.Tensor) -> Device:
    """Describe the GPU that holds ``tensor``, or the emulator for a CPU tensor."""
    return get_device(tensor.get_device())


class TorchKernel(Kernel):
    """A kernel that is called with torch tensors: ``kernel(grid, block, args, shared_mem=0)``."""

    __call__ = launch


def kernel(
    source_or_path: Source | os.PathLike[str] | str,
    name: str,
    defines: Mapping[str, Define] | None = None,
    options: Sequence[str] = (),
) -> TorchKernel:
    """Return the kernel ``name`` of a string of CUDA C or of a ``.cu`` file.

    ``name`` may carry template arguments, as in ``"scale<float>"``. ``defines`` become macros,
    and ``options`` go to NVRTC. Source that does not compile raises here, with or without a GPU.

    Call the result as ``kernel(grid, block, args, shared_mem=0)``. It checks each argument against
    the kernel's signature, runs on torch's stream, and has the members of ``cupy_kernels.Kernel``.
    """
    result = TorchKernel(source_or_path, name, defines, options)
    _ = result.build
    return result


def strided(tensor: torch.Tensor) -> Strided:
    """Pass ``tensor`` in any layout, to a ``ck::View<T, RANK>`` parameter from ``view.cuh``."""
    return Strided(tensor)


def _default_device() -> int:
    """Choose where a kernel runs that takes no tensor."""
    on_cpu = state.emulating or not torch.cuda.is_available()
    return CPU if on_cpu else torch.cuda.current_device()


def _not_on_gpu(signature: Signature, args: Sequence[Any]) -> ValueError:
    advice = "or run it on the CPU inside `with bridge.emulate():`"
    for parameter, arg in zip(signature.parameters, args, strict=True):
        if parameter.kind in (POINTER, VIEW) and arg is not None:
            return ValueError(
                f"argument '{parameter.name}' of {signature}: is on the CPU. "
                f"Move the tensors to a CUDA device, {advice}"
            )
    return ValueError(f"{signature} needs a CUDA device. Use a machine that has one, {advice}")
