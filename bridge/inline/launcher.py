"""Takes a launch from host code, finds the tensors behind its pointers, and checks it."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from bridge.launch import TorchKernel, launch
from bridge.modes import state
from cupy_kernels.runtime.arguments import Converted, parameter_format
from cupy_kernels.runtime.build import Build
from cupy_kernels.runtime.device import CPU
from cupy_kernels.runtime.geometry import Dims
from cupy_kernels.runtime.installation import load_cupy
from cupy_kernels.runtime.signature import POINTER, STRUCT, Parameter

from .services import Taken, allocations, owner


class StubLauncher:
    """Launches one kernel. C++ has checked the types, which leaves where the pointers lead.

    `check_source` raises if an edit has made the kernel's source and the host code part ways.
    """

    def __init__(self, kernel: TorchKernel, check_source: Callable[[], None]) -> None:
        self.kernel = kernel
        self._check_source = check_source
        self._build: Build | None = None

    def launch(
        self,
        grid: Dims,
        block: Dims,
        shared_mem: int,
        stream: int,
        packed: bytes,
        taken: Taken,
        on_cpu: list[torch.Tensor],
    ) -> None:
        """Launch with the `packed` arguments, whose pointers should lead into `taken`."""
        if self.kernel.build is not self._build:
            self._adopt(self.kernel.build, len(packed))
        values = self._unpack(packed)
        args = Converted(values)
        args.values, args.device, args.reachable = values, None, ()
        for index, parameter in self._pointers:
            address = values[index]
            tensor = reference() if (reference := taken.get(address)) else None
            if tensor is None or not address or address % parameter.alignment:
                args[index] = self._find(args, parameter, address, taken)
            else:
                args[index] = tensor
                if tensor.get_device() != args.device:
                    self._place(args, parameter, tensor)
        for index, parameter in self._structs:
            whole = values[index][: parameter.size // 8 * 8]
            for (word,) in struct.iter_unpack("Q", whole):
                if word and (reference := taken.get(word)) and (tensor := reference()) is not None:
                    self._place(args, parameter, tensor)
        if state.emulating:
            args.reachable = [*on_cpu, *(each for each in allocations.values() if each.is_cpu)]
        if stream and args.device != CPU:
            with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
                launch(self.kernel, grid, block, args, shared_mem)
        else:
            launch(self.kernel, grid, block, args, shared_mem)

    def _adopt(self, build: Build, size: int) -> None:
        self._check_source()
        parameters: Sequence[Any] = build.signature.parameters
        layout = "".join(f"{parameter_format(each)}{-each.size % 16}x" for each in parameters)
        if struct.calcsize(f"={layout}") != size:
            raise TypeError(f"host code and kernel disagree on the size of {build.signature}")
        self._unpack = struct.Struct(f"={layout}").unpack
        self._pointers = [pair for pair in enumerate(parameters) if pair[1].kind == POINTER]
        self._structs = [pair for pair in enumerate(parameters) if pair[1].kind == STRUCT]
        self._build = build

    def _find(
        self, args: Converted, parameter: Parameter, address: int, taken: Taken
    ) -> torch.Tensor | None:
        """Follow a pointer that is null, or is not the start of a tensor."""
        if not address:
            return None
        if address % parameter.alignment:
            raise self._refusal(parameter, f"is not aligned to {parameter.alignment} bytes")
        if (tensor := owner(address, taken)) is None:
            tensor = owner(address - 1, taken)  # It may mark the end of one.
        if tensor is not None:
            self._place(args, parameter, tensor)
        elif not state.emulating and torch.cuda.is_available():  # The emulator checks each access.
            attributes = load_cupy().cuda.runtime.pointerGetAttributes(address)
            if not attributes.type:
                raise self._refusal(parameter, "points to the host's memory, or to none")
        return tensor

    def _place(self, args: Converted, parameter: Parameter, tensor: torch.Tensor) -> None:
        device = tensor.get_device()
        if device == CPU and not state.emulating and torch.cuda.is_available():
            if tensor.is_pinned():
                return  # Any GPU can reach it.
            raise self._refusal(parameter, "is on the CPU. Move the tensor to a CUDA device")
        if args.device not in (None, device):
            raise self._refusal(parameter, f"is on {tensor.device}, unlike earlier ones")
        args.device = device

    def _refusal(self, parameter: Parameter, cause: str) -> ValueError:
        return ValueError(f"argument '{parameter.name}' of {self.kernel.signature}: {cause}")
