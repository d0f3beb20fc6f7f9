"""Runs the system's C++ compiler, and keeps what it builds safe to share between processes."""

import functools
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from .nvrtc import CompileError

_OLDEST = 11


class MissingCompiler(RuntimeError):
    """There is no GCC that can build for the emulator and ``load_inline``."""


@functools.cache
def compiler() -> tuple[list[str], str]:
    """Return the command that runs GCC, and its version."""
    if sys.platform != "linux":
        raise MissingCompiler(
            f"the emulator and load_inline need Linux, and this system is {sys.platform}"
        )
    for candidate in filter(None, (os.environ.get("CXX"), "g++", "c++")):
        command = shlex.split(candidate)
        try:
            version = subprocess.run([*command, "--version"], capture_output=True, text=True).stdout
        except OSError:
            continue
        major = re.search(r"\) (\d+)\.\d", version)
        if "Free Software Foundation" in version and (not major or int(major[1]) >= _OLDEST):
            return command, version
    raise MissingCompiler(
        f"the emulator and load_inline need GCC's C++ compiler, version {_OLDEST} or later: "
        "install it (`apt install g++`, `dnf install gcc-c++`) or name it in $CXX"
    )


def identity() -> tuple[str, ...]:
    """Return what, beside its source and flags, decides the contents of a build."""
    command, version = compiler()
    return (*command, version, platform.machine(), *platform.libc_ver())


def run(arguments: Sequence[str], source: str = "") -> str:
    """Give ``source`` to the compiler, and return its output or raise ``CompileError``."""
    result = subprocess.run(
        [*compiler()[0], "-fmax-errors=5", *arguments],
        input=source,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env={**os.environ, "LC_ALL": "C"},
    )
    if result.returncode:
        raise CompileError(result.stderr.strip())
    return result.stdout


def build(target: Path, arguments: Sequence[str], source: str = "") -> None:
    """Build ``target``, which appears whole or not at all."""
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as scratch:
        output = Path(scratch) / target.name
        run([*arguments, "-o", str(output)], source)
        checksum = _checksum(output.read_bytes())
        with output.open("ab") as file:
            file.write(checksum)  # Its readers ignore what follows the end.
        output.replace(target)


def build_once(target: Path, arguments: Sequence[str], source: str = "") -> None:
    """Build ``target`` unless it is there, while other processes wait rather than repeat it."""
    if is_intact(target):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{target}.lock"):
        if not is_intact(target):
            build(target, arguments, source)


def is_intact(path: Path) -> bool:
    """Loading a damaged library would crash the process."""
    try:
        data = memoryview(path.read_bytes())
    except OSError:
        return False
    return len(data) > 4 and data[-4:] == _checksum(data[:-4])


def _checksum(data: bytes | memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")
