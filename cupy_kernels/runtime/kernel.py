"""A named kernel in a source, and the plan that says how to launch it."""

import functools
import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

from . import arrays, inspection
from .arguments import bind, extents
from .build import Build
from .device import CPU, on_gpu
from .geometry import Dims, check_block, check_grid
from .installation import load_cupy
from .signature import Signature
from .source import Define, Program, Source, assemble

_live: "weakref.WeakSet[Kernel]" = weakref.WeakSet()
# The kernels that `refresh` has made compile anew, counted: what recorded a launch must compare it.
edits = [0]


class Kernel:
    """The kernel ``name`` of a ``.cu`` file or a string of CUDA C, compiled when first needed.

    ``name`` may carry template arguments. Call it as a RawKernel, ``kernel(grid, block, args)``:
    CuPy arrays run on their GPU, on CuPy's current stream, and NumPy arrays in the emulator.
    """

    def __init__(
        self,
        source: Source | os.PathLike[str] | str,
        name: str,
        defines: Mapping[str, Define] | None = None,
        options: Sequence[str] = (),
    ) -> None:
        if isinstance(options, str):
            raise TypeError(f"options must be a sequence of flags, such as ({options!r},)")
        self.source = Source.of(source)
        self.name = name
        self.defines = dict(defines or {})
        self.options = tuple(options)
        self._build: Build | None = None
        _live.add(self)

    @property
    def build(self) -> Build:
        """The compiled state, made at the first use. An edit in IPython replaces it."""
        if self._build is None:
            build = Build(self._assemble())
            self._build = self._build or build  # Another thread may be launching its own by now.
        return self._build

    @property
    def is_built(self) -> bool:
        """Whether the source has been read and compiled."""
        return self._build is not None

    @property
    def program(self) -> Program:
        """The whole translation unit."""
        return self._build.program if self._build else self._assemble()

    @property
    def signature(self) -> Signature:
        """The parameters, as the compiler sees them."""
        return self.build.signature

    @property
    def resources(self) -> inspection.Resources:
        """Registers, spills, stack and static shared memory."""
        return inspection.resources(self)

    @property
    def ptx(self) -> str:
        """The PTX of the kernel's source."""
        return inspection.ptx(self)

    @property
    def sass(self) -> str:
        """The kernel's machine code. This needs NVIDIA's ``nvdisasm``."""
        return inspection.sass(self)

    def occupancy(self, block: int, shared_mem: int = 0) -> float:
        """Return the share of a multiprocessor's threads that such blocks can fill."""
        return inspection.occupancy(self, block, shared_mem)

    def raw(self, device_index: int) -> Any:
        """Return the ``cupy.RawKernel`` on one GPU."""
        if self._build is None:
            build = Build(self._assemble(), device_index)
            self._build = self._build or build
        return self.build.raw(device_index)

    def __call__(self, grid: Dims, block: Dims, args: Sequence[Any], shared_mem: int = 0) -> None:
        build = self.build
        values, device, written = bind(build.signature, args, arrays)
        grid, block = check_grid(grid), check_block(block)
        if 0 in grid:
            return
        if device == CPU or (device is None and not load_cupy().is_available()):
            if not all(array.flags.writeable for array in written):
                raise ValueError(f"{build.signature} may write to an array that is read-only")
            build.emulate(grid, block, values, shared_mem, extents(build.signature, args, arrays))
            return
        cuda = load_cupy().cuda
        current = cuda.runtime.getDevice()
        gpu = current if device is None else device
        with nullcontext() if gpu == current else on_gpu(gpu):
            build.launch(gpu, cuda.get_current_stream().ptr, grid, block, values, shared_mem)

    def __repr__(self) -> str:
        return inspection.describe(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.source, self.name, self.defines, self.options)

    def _assemble(self) -> Program:
        return assemble(self.source, self.name, self.defines, self.options)


class Plan(NamedTuple):
    """A kernel with the launch shape that suits one size of problem."""

    kernel: Kernel
    grid: Dims
    block: Dims
    shared_mem: int = 0

    def __call__(self, *args: Any) -> None:
        """Launch with CuPy or NumPy arrays."""
        self.kernel(self.grid, self.block, args, self.shared_mem)


def live_kernels() -> list[Kernel]:
    """Return every kernel that exists in this process."""
    return list(_live)


def refresh() -> list[Kernel]:
    """Make kernels whose files or overrides have changed compile anew; return those kernels."""
    stale = []
    hash_of = functools.cache(lambda source: hash(source.read()))
    for kernel in live_kernels():
        if not (build := kernel._build):
            continue
        sources = [kernel.source, *map(Source, build.program.files[1:])]
        with suppress(FileNotFoundError):  # Then another file may stand in for a header.
            if tuple(map(hash_of, sources)) == build.program.hashes:
                continue  # A network has hundreds of kernels, and each takes 10 ms to assemble.
        try:
            if kernel._assemble() != build.program:
                kernel._build = None
                stale.append(kernel)
                edits[0] += 1
        except FileNotFoundError:
            continue  # A kernel outlives its file.
    return stale
