"""A kernel built for the CPU, and its launch."""

import ctypes
import functools
import math
import os
import signal
import threading
from collections.abc import Sequence
from pathlib import Path

from ..runtime.device import CPU, get_device
from ..runtime.geometry import MAX_BLOCK, MAX_GRID, MAX_STATIC_SHARED
from ..runtime.nvrtc import keeps_subnormals
from ..runtime.source import Program
from . import abi, toolchain
from .elf import Span, read_tables
from .errors import EmulatorError
from .report import describe
from .translate import include_folders, translate

# The scheduler's state and the kernels' __device__ variables belong to the process.
_one_launch = threading.Lock()
if hasattr(os, "register_at_fork"):  # Windows lacks it, and must get as far as the refusal.
    os.register_at_fork(
        before=_one_launch.acquire,
        after_in_parent=_one_launch.release,
        after_in_child=_one_launch.release,
    )


def build(program: Program, arch: int | None = None) -> "EmulatedKernel":
    """Compile ``program`` for the CPU, or take it from the disk cache.

    ``arch`` sets ``__CUDA_ARCH__``, which is otherwise 800.
    """
    source = translate(program.text, program.entry, program.options)
    if arch and "__CUDA_ARCH__" in source:
        source = f"#undef __CUDA_ARCH__\n#define __CUDA_ARCH__ {10 * arch}\n{source}"
    standard = "c++20" if any(option.endswith("c++20") for option in program.options) else "c++17"
    folders = include_folders(program.options)
    library = toolchain.kernel_library(source, program.entry, standard, folders)
    return EmulatedKernel(program.entry, library, keeps_subnormals(program.options))


class EmulatedKernel:
    """One kernel, loaded into this process."""

    def __init__(self, entry: str, path: Path, keeps_subnormals: bool) -> None:
        self._entry = entry
        self._keeps_subnormals = keeps_subnormals
        self._path = path
        self._scheduler = _load_scheduler(toolchain.scheduler_library())
        try:
            with _one_launch:  # its static initialisers call the scheduler
                self._library = ctypes.CDLL(str(path))
        except OSError as error:
            raise EmulatorError(f"cannot emulate {entry}: {error}") from None
        self._start = ctypes.cast(self._library["__ck_entry"], ctypes.c_void_p).value or 0
        self._parameter_sizes = _address_from(self._library, "__ck_parameter_sizes")

        tables = read_tables(path.read_bytes())
        self._base = self._start - _named(tables.functions, "__ck_entry").start
        code = _named(tables.sections, ".text")
        self._code = abi.Region(self._base + code.start, code.size)
        self._variables = [
            Span(self._base + start, size, f"variable '{name}'")
            for start, size, name in tables.variables
        ] + [
            Span(self._base + start, size, "the kernel's constants")
            for start, size, name in tables.sections
            if name in (".rodata", ".data.rel.ro")
        ]
        anchor = _named(tables.thread_locals, "__ck_anchor")
        self._shared_from_anchor = [
            Span(start - anchor.start, size, f"__shared__ '{name}'")
            for start, size, name in tables.thread_locals
            if name != anchor.name and not name.startswith(("_ZGV", "__tls_guard"))
        ]

    def launch(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        params: int,
        shared_mem: int,
        buffers: Sequence[tuple[int, int, str]],
    ) -> None:
        """Run the kernel to its end, or raise ``EmulatorError`` at its first illegal step.

        ``params`` is the address of an array of pointers to the arguments, as the driver takes.
        ``buffers`` gives (address, bytes, parameter name) for all the memory it may touch.
        """
        shared = self._shared_memory(shared_mem)
        self._check_shape(grid, block, shared)
        memory = [Span(start, size, f"parameter '{name}'") for start, size, name in buffers]
        memory += self._variables
        global_regions, shared_regions = _regions(memory), _regions(shared)
        request = abi.Launch(
            self._start,
            params,
            self._parameter_sizes,
            abi.Index(*grid),
            abi.Index(*block),
            ctypes.addressof(global_regions),
            len(memory),
            ctypes.addressof(shared_regions),
            len(shared),
            self._code,
            not self._keeps_subnormals,
        )
        fault = abi.Fault()
        with _one_launch:
            outcome = self._scheduler["__ck_launch"](
                ctypes.byref(request), ctypes.byref(fault), _is_interruptible()
            )
            size = ctypes.c_size_t()
            text = _address_from(self._scheduler, "__ck_take_output", ctypes.byref(size))
            printed = ctypes.string_at(text, size.value) if size.value else b""
        if printed:  # through sys.stdout, which is how text reaches a notebook's cell
            print(printed.decode(errors="replace"), end="", flush=True)
        if outcome == abi.INTERRUPTED:
            raise KeyboardInterrupt
        if outcome == abi.FAULTED:
            message = describe(fault, self._entry, self._path, self._base, memory + shared)
            raise EmulatorError(message)

    def _shared_memory(self, dynamic_bytes: int) -> list[Span]:
        anchor = _address_from(self._library, "__ck_anchor_address")  # differs between threads
        static = [
            Span(anchor + start, size, name) for start, size, name in self._shared_from_anchor
        ]
        dynamic = _address_from(self._scheduler, "__ck_dynamic_shared")
        return [*static, Span(dynamic, dynamic_bytes, "dynamic shared memory (shared_mem)")]

    def _check_shape(self, grid: Sequence[int], block: Sequence[int], shared: list[Span]) -> None:
        for name, shape, limits in (("grid", grid, MAX_GRID), ("block", block, MAX_BLOCK)):
            if not all(1 <= size <= limit for size, limit in zip(shape, limits, strict=True)):
                raise EmulatorError(
                    f"{self._entry}: {name} {tuple(shape)} must lie within (1, 1, 1) to {limits}"
                )
        if math.prod(block) > abi.MAX_THREADS:
            raise EmulatorError(
                f"{self._entry}: block {tuple(block)} has more than {abi.MAX_THREADS} threads"
            )
        static, card = sum(span.size for span in shared[:-1]), get_device(CPU)
        if static > MAX_STATIC_SHARED:
            raise EmulatorError(
                f"{self._entry}: its __shared__ variables take {static} bytes, and no card allows "
                f"more than {MAX_STATIC_SHARED}. Use extern __shared__ and shared_mem for the rest"
            )
        room = card.shared_per_block - static
        if not 0 <= shared[-1].size <= room:
            raise EmulatorError(
                f"{self._entry}: shared_mem is {shared[-1].size}, but beside {static} static bytes "
                f"the {card.name} has room for 0 to {room} bytes of dynamic shared memory"
            )


@functools.cache
def _load_scheduler(path: Path) -> ctypes.CDLL:
    return ctypes.CDLL(str(path))


def _address_from(library: ctypes.CDLL, function_name: str, *arguments: object) -> int:
    function = getattr(library, function_name)
    function.restype = ctypes.c_size_t
    return int(function(*arguments))


def _named(spans: Sequence[Span], name: str) -> Span:
    return next(span for span in spans if span.name == name)


def _regions(spans: Sequence[Span]) -> "ctypes.Array[abi.Region]":
    return (abi.Region * len(spans))(*(abi.Region(span.start, span.size) for span in spans))


def _is_interruptible() -> bool:
    """Return whether Ctrl-C would raise KeyboardInterrupt in this thread."""
    return (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
