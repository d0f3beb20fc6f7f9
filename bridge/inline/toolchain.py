"""Builds host code against the stand-in for torch's headers, and caches it by content."""

import ctypes
import functools
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from filelock import FileLock

from cupy_kernels.runtime import gcc
from cupy_kernels.runtime.cache import cache_dir, digest, writable, write_atomically
from cupy_kernels.runtime.source import PACKAGE

from . import aten, services
from .host import essence

_INCLUDE = Path(__file__).parent / "include"
_SHARED = (PACKAGE / "runtime" / "torch.cuh", PACKAGE / "emulator" / "device" / "vectors.h")
_FLAGS = (
    "-std=c++17",
    "-fPIC",
    "-pipe",
    "-w",
    "-fno-strict-aliasing",
    "-fno-pretty-templates",
    "-fno-gnu-unique",  # two extensions must not share a static variable
)

# The kernels of a library announce themselves to the runtime while it is being opened.
_opening = threading.RLock()


def compile_unit(text: str, flags: Sequence[str]) -> Path:
    """Return the object file of one source. `text` has its own headers inlined."""
    # As lines rather than flags, so that they cannot reach into the precompiled prelude.
    defines = (flag[2:].partition("=") for flag in flags if flag.startswith("-D"))
    lines = [f"#define {name} {value if equals else 1}\n" for name, equals, value in defines]
    text = "".join([*lines, text])
    flags = [flag for flag in flags if not re.match(r"-[DWglL]|-std=c\+\+1|-O0", flag)]
    key = digest(text if "__LINE__" in text else essence(text), *flags)
    target = _folder() / f"{key}.o"
    if not gcc.is_intact(target):
        # GCC takes prelude.h.gch from the first folder if it can, and else reads the header.
        precompiled = _precompiled(_folder(), *(f for f in flags if not f.startswith("-I")))
        found = ["-iquote", str(precompiled.parent), *_includes(), "-include", "prelude.h"]
        gcc.build_once(target, [*_FLAGS, *found, *flags, "-c", "-xc++", "-"], text)
    return target


def link(objects: Sequence[Path], flags: Sequence[str]) -> Path:
    """Return the shared library of `objects`."""
    target = _folder() / f"{digest(*(path.name for path in objects), *flags)}.so"
    inputs = [*map(str, objects), str(runtime_library())]
    gcc.build_once(
        target, ["-shared", "-Wl,-Bsymbolic,-z,defs,--allow-shlib-undefined", *inputs, *flags]
    )
    return target


def runtime_library() -> Path:
    """Return the library that every extension calls, building it on first use."""
    target = _folder() / f"libck_inline_{_version()}.so"
    if not gcc.is_intact(target):
        linking = ["-shared", "-Wl,-Bsymbolic-functions", f"-Wl,-soname,{target.name}"]
        gcc.build_once(
            target, [*_FLAGS, "-O1", *_includes(), *linking, str(_INCLUDE / "runtime.cpp")]
        )
    return target


def load(
    library: Path, module: ModuleType, launcher_for: Callable[[str], Any], has_kernels: bool
) -> None:
    """Open `library`, give each of its kernels a launcher, and put its functions in `module`."""
    with _opening, tempfile.NamedTemporaryFile(dir=library.parent, prefix=".") as copy:
        runtime = _runtime(runtime_library())
        # Two extensions with the same host code must share neither launchers nor statics.
        shutil.copyfile(library, copy.name)
        bind = getattr(ctypes.PyDLL(copy.name), "__ck_bind", None)
        runtime["__ck_load"](bind, module, launcher_for, has_kernels)


@functools.cache
def _runtime(path: Path) -> Any:
    library = ctypes.PyDLL(str(path))
    library["__ck_start"](ctypes.py_object(services))
    objects = (ctypes.py_object,) * 2
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, *objects, ctypes.c_bool)
    return {"__ck_load": signature(("__ck_load", library))}


@functools.cache
def _precompiled(folder: Path, *flags: str) -> Path:
    """There is one for each set of flags: GCC may crash on one that was built with others."""
    target = folder / digest(*flags) / "prelude.h.gch"
    header = ["-xc++-header", str(_INCLUDE / "prelude.h")]
    gcc.build_once(target, [*_FLAGS, *flags, *_includes(), *header])
    return target


def _includes() -> list[str]:
    """Return the flags that find the stand-in, whose generated part is written if need be."""
    generated = _folder() / "generated"
    names = ["aten_functions.h", "aten_methods.h", *(path.name for path in _SHARED)]

    def checksum() -> bytes:
        return digest(*((generated / name).read_text("latin-1") for name in names)).encode()

    with FileLock(f"{generated}.lock"):
        try:
            is_intact = (generated / "checksum").read_bytes() == checksum()
        except OSError:
            is_intact = False
        if not is_intact:
            texts = [*aten.declarations(), *(path.read_text() for path in _SHARED)]
            for name, text in zip(names, texts, strict=True):
                write_atomically(generated / name, text.encode())
            write_atomically(generated / "checksum", checksum())
    return ["-iquote", str(_INCLUDE), "-iquote", str(generated)]


@functools.cache
def _version() -> str:
    files = [*sorted(_INCLUDE.iterdir()), *_SHARED, Path(aten.__file__)]
    sources = [path.read_text() for path in files if path.is_file()]
    return digest(*gcc.identity(), torch.__version__, *_FLAGS, *sources)[:16]


def _folder() -> Path:
    return writable(cache_dir() / "inline" / _version())
