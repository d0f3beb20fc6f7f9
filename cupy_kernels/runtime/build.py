"""One version of a kernel's source, compiled on demand for each GPU and for the emulator."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from typing import Any

from .arguments import parameter_format
from .binary import Binary
from .device import CPU, EMULATED, check_process, describe_gpu, get_device, on_gpu
from .flags import specific_targets
from .geometry import Triple, check_shared
from .installation import load_cupy
from .nvrtc import CompileError, compile_loadable, full_options, keeps_subnormals
from .signature import read_signature
from .source import Program

_INVALID_CONTEXT = 201


class _ArgumentBuffer(threading.local):
    """The driver's array of argument pointers. Launching drops the GIL, so each thread has one."""

    def __init__(self, offsets: Sequence[int], size: int) -> None:
        data = (ctypes.c_longdouble * (size // 16 + 1))()  # Aligned to 16 bytes.
        start = ctypes.addressof(data)
        self.pointers = (ctypes.c_void_p * len(offsets))(*(start + at for at in offsets))
        self.data_and_pointers = data, ctypes.addressof(self.pointers)


class _Loaded:
    """A RawKernel on one GPU."""

    def __init__(self, raw: Any) -> None:
        self.raw = raw
        self.function: int = raw.kernel.ptr
        self.shared_limit: int = raw.max_dynamic_shared_size_bytes
        self.launch = load_cupy().cuda.driver.launchKernel


class Build:
    """A program with its signature. Launches take the values that ``arguments.bind`` returns."""

    def __init__(self, program: Program, gpu: int | None = None) -> None:
        """Naming the ``gpu`` that is about to load it may save a pass of the compiler."""
        self.program = program
        binary = None if gpu is None else self._binary(gpu)
        self.signature = read_signature(program, binary.compile if binary else None)
        layout, offsets = "=", []
        for parameter in self.signature.parameters:
            offsets.append(struct.calcsize(layout))
            layout += f"{parameter_format(parameter)}{-parameter.size % 16}x"
        self._pack = struct.Struct(layout).pack_into
        self._buffer = _ArgumentBuffer(offsets, struct.calcsize(layout))
        self._loaded: dict[int, _Loaded] = {}
        self._emulated: dict[int | None, Any] = {}
        self.shortcut: Any = None  # For a faster `bind`, made by whoever launches this build.

    def raw(self, device: int) -> Any:
        """Return the ``cupy.RawKernel`` for GPU ``device``."""
        return (self._loaded.get(device) or self._load(device)).raw

    def launch(
        self,
        device: int,
        stream: int,
        grid: Triple,
        block: Triple,
        values: Sequence[Any],
        shared: int,
    ) -> None:
        """Launch on ``device``, which must be the current one.

        This hands RawKernel's function to CuPy's driver binding: calling the RawKernel would
        convert the checked values a second time, at more than the cost of the checks.
        """
        loaded = self._loaded.get(device) or self._load(device)
        if type(shared) is not int or not 0 <= shared <= loaded.shared_limit:
            self._allow_shared(device, shared)
        data, pointers = self._buffer.data_and_pointers
        self._pack(data, 0, *values)
        try:
            loaded.launch(loaded.function, *grid, *block, shared, stream, pointers, 0)
        except load_cupy().cuda.driver.CUDADriverError as error:
            check_process()
            if error.status != _INVALID_CONTEXT:
                raise RuntimeError(
                    f"launching {self.signature.name} with grid {grid}, block {block} and {shared} "
                    f"bytes of shared memory failed: {error}{self._hint(loaded, block)}"
                ) from None
            # A new thread has no context until its first runtime call.
            load_cupy().cuda.runtime.setDevice(device)
            loaded.launch(loaded.function, *grid, *block, shared, stream, pointers, 0)

    def emulate(
        self,
        grid: Triple,
        block: Triple,
        values: Sequence[Any],
        shared: int,
        buffers: Sequence[tuple[int, int, str]],
    ) -> None:
        """Run on the CPU; ``buffers`` are the ranges that the kernel may touch."""
        card = get_device(CPU)
        check_shared(shared, card.shared_per_block)
        arch = None if card is EMULATED else card.arch
        if arch not in self._emulated:
            from ..emulator import build

            if arch:  # NVRTC knows what the card lacks, such as an intrinsic of a later one.
                program = self.program
                compile_loadable(program.text, full_options(program), [program.entry], arch)
            self._emulated[arch] = build(self.program, arch)
        data, pointers = self._buffer.data_and_pointers
        self._pack(data, 0, *values)
        self._emulated[arch].launch(grid, block, pointers, shared, buffers)

    def _binary(self, device: int) -> Binary | None:
        """The code that CuPy is to load, unless it can compile the program itself."""
        if not (keeps_subnormals(self.program.options) or specific_targets(self.program.options)):
            return None
        return Binary(self.program, describe_gpu(device).arch)

    def _load(self, device: int) -> _Loaded:
        check_process()
        cupy, program = load_cupy(), self.program
        options = full_options(program)
        with on_gpu(device):
            try:
                if binary := self._binary(device):
                    module = cupy.RawModule(path=str(binary.file()))
                    raw = module.get_function(self.signature.symbol)
                elif self.signature.symbol == program.entry:
                    raw = cupy.RawKernel(program.text, program.entry, options)
                else:
                    raw = cupy.RawModule(
                        code=program.text, options=options, name_expressions=[program.entry]
                    ).get_function(program.entry)
                # Of threads that load at once, the first wins: it may already be launching.
                return self._loaded.setdefault(device, _Loaded(raw))
            except cupy.cuda.compiler.CompileException as error:
                raise CompileError(str(error)) from None

    def _allow_shared(self, device: int, shared: int) -> None:
        """Opt in to all the shared memory of the card: a function starts with 48 KiB."""
        loaded = self._loaded[device]
        limit = get_device(device).shared_per_block - loaded.raw.shared_size_bytes
        check_shared(shared, limit)
        loaded.raw.max_dynamic_shared_size_bytes = limit
        loaded.shared_limit = limit

    @staticmethod
    def _hint(loaded: _Loaded, block: Triple) -> str:
        try:
            most = loaded.raw.max_threads_per_block
        except RuntimeError:
            return ""  # An earlier fault has ended the context.
        too_many = block[0] * block[1] * block[2] > most
        return f". Its registers or launch bounds allow {most} threads" if too_many else ""
