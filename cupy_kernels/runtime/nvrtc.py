"""NVRTC without a GPU: for signatures, compile errors and resource reports."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from .flags import for_nvrtc, specific_targets, wants_line_information
from .installation import load_cupy
from .source import Program

# What CuPy adds to every RawKernel, so that a report describes the code that runs.
_FLUSH, _ALL_ON_DEVICE = "-ftz=true", "--device-as-default-execution-space"


class CompileError(RuntimeError):
    """CUDA C did not compile. The message is the compiler's, with the real files and lines."""

    def _render_traceback_(self) -> list[str]:
        """Have IPython show the compiler's message alone: Python's frames add nothing to it."""
        return str(self).splitlines()


class Compiled(NamedTuple):
    """Machine code, PTX, and the log with ptxas's count of registers and spills."""

    cubin: bytes
    ptx: str
    log: str


def full_options(program: Program) -> tuple[str, ...]:
    """Return the program's options, with C++17 unless it asks for another standard."""
    options = for_nvrtc(program.options)
    if wants_line_information():
        options += ("--generate-line-info",)
    if "mma.h" in program.text:
        options += _compiler_includes()
    has_standard = any(option.lstrip("-").startswith("std") for option in options)
    return options if has_standard else ("--std=c++17", *options)


def compile_cubin(program: Program, arch: int | str) -> Compiled:
    """Compile for an architecture such as ``90`` or ``"sm_90"``."""
    nvrtc = load_cupy().cuda.nvrtc
    options = _for_card(full_options(program), str(arch).removeprefix("sm_"))
    options += ("--ptxas-options=-v",)
    if nvrtc.getVersion() >= (12, 9):
        options += ("--no-cache",)  # A hit in NVRTC's own cache comes without the log.
    with _compiled(program.text, options, [program.entry]) as handle:
        ptx = nvrtc.getPTX(handle).decode().rstrip("\0")
        return Compiled(nvrtc.getCUBIN(handle), ptx, nvrtc.getProgramLog(handle))


def keeps_subnormals(options: Sequence[str]) -> bool:
    """Tell whether ``options`` ask that float32 subnormals are not flushed to zero."""
    return any(option.lstrip("-") == "ftz=false" for option in options)


def compile_loadable(
    text: str, options: Sequence[str], expressions: Sequence[str], arch: int
) -> tuple[bytes, list[str]]:
    """Return what the driver can load on ``arch``, and the mangled name of each expression."""
    nvrtc = load_cupy().cuda.nvrtc
    # For a card that is newer than NVRTC, the driver compiles the PTX.
    known = max((each for each in nvrtc.getSupportedArchs() if each <= arch), default=arch)
    options = _for_card(options, str(known), "sm" if known == arch else "compute")
    with _compiled(text, options, expressions) as handle:
        code = nvrtc.getCUBIN(handle) if known == arch else nvrtc.getPTX(handle)
        names = [nvrtc.getLoweredName(handle, expression) for expression in expressions]
    return code + b"\0", names  # CuPy drops the last byte, a zero, as if it ended a string.


def lowered_names(text: str, options: Sequence[str], expressions: Sequence[str]) -> list[str]:
    """Return the mangled name of each kernel expression, generating no code if NVRTC allows."""
    nvrtc = load_cupy().cuda.nvrtc
    extra = ["--fdevice-syntax-only"] if nvrtc.getVersion() >= (12, 8) else []
    if not any(option.lstrip("-").startswith(("arch", "gpu-arch")) for option in options):
        extra.append("-arch=compute_90")
    with _compiled(text, [*options, *extra], expressions) as handle:
        return [nvrtc.getLoweredName(handle, expression) for expression in expressions]


def _for_card(options: Sequence[str], arch: str, kind: str = "sm") -> tuple[str, ...]:
    """Name the card's architecture, with the suffix that ``options`` give it, as in sm_90a."""
    target = next((each for each in specific_targets(options) if each[:-1] == arch), arch)
    return (*(each for each in options if not each.startswith("-arch=")), f"-arch={kind}_{target}")


@functools.cache
def _toolkit_includes() -> tuple[str, ...]:
    from cuda.pathfinder import find_nvidia_header_directory

    # In CuPy's order: its own CCCL, then the toolkit's headers.
    bundled = f"{load_cupy().__path__[0]}/_core/include"
    cccl = [f"{bundled}/cupy/_cccl/{part}" for part in ("cub", "thrust", "libcudacxx")]
    folders = [*cccl, bundled, find_nvidia_header_directory("cudart")]
    return tuple(f"-I{folder}" for folder in folders if folder)


@functools.cache
def _compiler_includes() -> tuple[str, ...]:
    """``mma.h`` only includes ``crt/mma.h``, which comes with the compiler, not the runtime."""
    from cuda.pathfinder import find_nvidia_header_directory

    folder = find_nvidia_header_directory("nvcc")
    return (*_toolkit_includes(), f"-I{folder}") if folder else ()


@contextmanager
def _compiled(text: str, options: Sequence[str], expressions: Sequence[str]) -> Iterator[int]:
    nvrtc = load_cupy().cuda.nvrtc
    added = [_ALL_ON_DEVICE] if keeps_subnormals(options) else [_FLUSH, _ALL_ON_DEVICE]
    handle = nvrtc.createProgram(text, "program.cu", (), ())
    try:
        for expression in expressions:
            nvrtc.addNameExpression(handle, expression)
        try:
            nvrtc.compileProgram(handle, [*options, *added, *_toolkit_includes()])
        except nvrtc.NVRTCError as error:
            raise CompileError(nvrtc.getProgramLog(handle).strip() or str(error)) from None
        yield handle
    finally:
        nvrtc.destroyProgram(handle)
