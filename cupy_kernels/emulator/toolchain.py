"""Builds the scheduler, the precompiled prelude and each kernel with GCC, and caches them."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..runtime import gcc
from ..runtime.cache import cache_dir, digest, writable
from ..runtime.nvrtc import CompileError
from .errors import EmulatorError
from .translate import UNSUPPORTED, unsupported_feature

_DEVICE = Path(__file__).parent / "device"
_SCHEDULER = Path(__file__).parent / "scheduler"

_COMMON_FLAGS = (
    "-fPIC",
    "-pipe",
    "-fno-exceptions",
    "-fno-rtti",
    "-fno-threadsafe-statics",
    "-fno-strict-aliasing",
    "-fno-stack-protector",
    "-fno-omit-frame-pointer",  # faults are traced through the frame pointers
    "-fno-optimize-sibling-calls",
    "-U_FORTIFY_SOURCE",  # its longjmp refuses to leave a fibre's stack
)
_SCHEDULER_FLAGS = (*_COMMON_FLAGS, "-std=c++17", "-O2", "-fvisibility=hidden")
# Most kernels take longer to build than to run. These spare work that the checks do not depend on.
_QUICKER_BUILD = (
    "-fira-algorithm=priority",
    "-fira-region=one",
    "-fno-cprop-registers",
    "-fno-dce",
    "-fno-forward-propagate",
    "-fno-guess-branch-probability",
    "-fno-reorder-blocks",
    "-fno-shrink-wrap",
)
_KERNEL_FLAGS = (
    *_COMMON_FLAGS,
    "-Og",
    *_QUICKER_BUILD,
    "-gdwarf-4",  # some versions of addr2line name the wrong file in DWARF 5
    "-g1",
    "-fno-gnu-unique",  # two builds of one template must not share its static variables
    "-w",
    "-nostdinc",
    "-fpermissive",
    "-fwrapv",
    "-fsigned-char",
    "-fno-math-errno",
    "-fno-plt",
    "-fno-asynchronous-unwind-tables",
    "-fwhole-program",  # so that a file's other kernels are not compiled
    "-fno-ipa-reference-addressable",  # or shared memory that is never written would read as 0
    "-fsanitize=return",
    "-fsanitize=kernel-address,alignment,bounds",
    "-fno-sanitize-recover=bounds",
    "--param=asan-instrumentation-with-call-threshold=0",
    "--param=asan-stack=0",
    "--param=asan-globals=0",
)


def scheduler_library() -> Path:
    """Return the scheduler's shared library, building it on first use."""
    with _explained("any kernel"):
        library = _folder() / f"libck_scheduler_{_version()}.so"
        linking = ["-shared", f"-Wl,-soname,{library.name}", "-lrt"]
        gcc.build_once(library, [*_SCHEDULER_FLAGS, str(_SCHEDULER / "scheduler.cpp"), *linking])
    return library


def kernel_library(source: str, entry: str, standard: str, folders: Sequence[str]) -> Path:
    """Return the shared library of translated ``source``, building it on first use."""
    flags = [*_KERNEL_FLAGS, f"-std={standard}"]
    includes = [f"-I{folder}" for folder in (_DEVICE, *folders)]
    with _explained(entry):
        # Only the preprocessor knows which of the user's headers are read.
        preprocess = [*flags, *includes, "-include", "prelude.h", "-E", "-xc++", "-"]
        contents = gcc.run(preprocess, source) if folders else ""
        library = _folder() / f"{digest(source, standard, contents)}.so"
        if not gcc.is_intact(library):
            # GCC takes prelude.h.gch from the first folder if it can, and else reads the header.
            _precompile(precompiled := _folder() / standard, *flags)
            flags += [f"-I{precompiled}", *includes, "-include", "prelude.h"]
            flags.append(f"-fdebug-prefix-map={Path.cwd()}=.")
            # The C library comes through the scheduler, which saves the linker from reading it.
            linking = ["-shared", "-nostdlib", "-Wl,-Bsymbolic", str(scheduler_library()), "-lgcc"]
            gcc.build(library, [*flags, "-xc++", "-", "-xnone", *linking], source)
    return library


@functools.cache  # To check the file takes as long as a small kernel's link.
def _precompile(folder: Path, *flags: str) -> None:
    gcc.build_once(folder / "prelude.h.gch", [*flags, "-xc++-header", str(_DEVICE / "prelude.h")])


@functools.cache
def _version() -> str:
    sources = [path.read_text() for folder in (_DEVICE, _SCHEDULER) for path in _files(folder)]
    return digest(*gcc.identity(), *_SCHEDULER_FLAGS, *_KERNEL_FLAGS, *sources)[:16]


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.suffix in (".h", ".cpp"))


def _folder() -> Path:
    return writable(cache_dir() / "emulator" / _version())


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except gcc.MissingCompiler as error:
        raise EmulatorError(str(error)) from None
    except CompileError as error:
        feature = unsupported_feature(str(error))
        cause = f"{UNSUPPORTED} {feature}" if feature else "the C++ compiler refused it"
        raise EmulatorError(f"cannot emulate {name}: {cause}\n{error}") from None
