"""Builds the scheduler, the precompiled prelude and each kernel with GCC, and caches them."""

import functools
import os
import platform
import shlex
import subprocess
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from ..runtime.cache import cache_dir, digest, writable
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
_KERNEL_FLAGS = (
    *_COMMON_FLAGS,
    "-Og",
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
    library = _folder() / f"libck_scheduler_{_version()}.so"
    source = str(_SCHEDULER / "scheduler.cpp")
    _build_once(library, [*_SCHEDULER_FLAGS, "-shared", f"-Wl,-soname,{library.name}", source])
    return library


def kernel_library(source: str, entry: str, standard: str, folders: Sequence[str]) -> Path:
    """Return the shared library of translated ``source``, building it on first use."""
    flags = [*_KERNEL_FLAGS, f"-std={standard}"]
    includes = [f"-I{folder}" for folder in (_DEVICE, *folders)]
    # Only the preprocessor knows which of the user's headers are read.
    preprocess = [*flags, *includes, "-include", "prelude.h", "-E", "-xc++", "-"]
    contents = _run(preprocess, entry, source) if folders else ""
    library = _folder() / f"{digest(source, standard, contents)}.so"
    if not _is_intact(library):
        # GCC takes prelude.h.gch from the first folder if it can, and else reads the header.
        precompiled = _folder() / standard / "prelude.h.gch"
        _build_once(precompiled, [*flags, "-xc++-header", str(_DEVICE / "prelude.h")])
        flags += [f"-I{precompiled.parent}", *includes, "-include", "prelude.h"]
        flags.append(f"-fdebug-prefix-map={Path.cwd()}=.")
        # The C library comes through the scheduler, which saves the linker from reading it.
        linking = ["-shared", "-nostdlib", "-Wl,-Bsymbolic", str(scheduler_library()), "-lgcc"]
        _build(library, [*flags, "-xc++", "-", "-xnone", *linking], entry, source)
    return library


@functools.cache
def _compiler() -> tuple[list[str], str]:
    """Return the command that runs GCC, and its version."""
    for candidate in filter(None, (os.environ.get("CXX"), "g++", "c++")):
        command = shlex.split(candidate)
        try:
            version = subprocess.run([*command, "--version"], capture_output=True, text=True).stdout
        except OSError:
            continue
        if "Free Software Foundation" in version:
            return command, version
    raise EmulatorError(
        "the emulator needs GCC's C++ compiler, version 11 or later: install it "
        "(`apt install g++`, `dnf install gcc-c++`) or name it in $CXX"
    )


@functools.cache
def _version() -> str:
    sources = [path.read_text() for folder in (_DEVICE, _SCHEDULER) for path in _files(folder)]
    machine = (platform.machine(), *platform.libc_ver())
    command, version = _compiler()
    return digest(*command, version, *machine, *_SCHEDULER_FLAGS, *_KERNEL_FLAGS, *sources)[:16]


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.suffix in (".h", ".cpp"))


def _folder() -> Path:
    return writable(cache_dir() / "emulator" / _version())


def _build_once(target: Path, arguments: list[str]) -> None:
    """Build what every process needs, while the others wait rather than repeat it."""
    if _is_intact(target):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{target}.lock"):
        if not _is_intact(target):
            _build(target, arguments, target.name)


def _build(target: Path, arguments: list[str], name: str, source: str = "") -> None:
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as scratch:
        output = Path(scratch) / target.name
        _run([*arguments, "-o", str(output)], name, source)
        data = output.read_bytes()
        output.write_bytes(data + _checksum(data))  # Its readers ignore what follows the end.
        output.replace(target)


def _is_intact(path: Path) -> bool:
    """Loading a damaged library would crash the process."""
    try:
        data = path.read_bytes()
    except OSError:
        return False
    return len(data) > 4 and data[-4:] == _checksum(data[:-4])


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")


def _run(arguments: list[str], name: str, source: str) -> str:
    result = subprocess.run(
        [*_compiler()[0], "-fmax-errors=5", *arguments],
        input=source,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env={**os.environ, "LC_ALL": "C"},
    )
    if result.returncode == 0:
        return result.stdout
    log = result.stderr.strip()
    feature = unsupported_feature(log)
    cause = f"{UNSUPPORTED} {feature}" if feature else "the C++ compiler refused it"
    raise EmulatorError(f"cannot emulate {name}: {cause}\n{log}")
