"""Machine code for the kernels that keep subnormals, which CuPy cannot compile.

CuPy puts ``-ftz=true`` after a kernel's own options, and the last one counts. So a kernel that asks
for ``--ftz=false`` is compiled here, and CuPy loads the file.
"""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from .cache import cache_dir, digest, temporary_folder, warn_unwritable, write_atomically
from .installation import load_cupy
from .nvrtc import compile_loadable, full_options
from .source import Program


class Binary:
    """A program's code for one architecture, in the cache folder, with its checksum beside it."""

    def __init__(self, program: Program, arch: int) -> None:
        self._program, self._arch = program, arch
        compiler = str(load_cupy().cuda.nvrtc.getVersion())
        key = digest(program.text, program.entry, *program.options, str(arch), compiler)
        self._path = cache_dir() / "binaries" / f"{key}.cubin"

    def file(self) -> Path:
        """Return the file, compiled first if it is absent or damaged."""
        if not self._is_intact():
            self.compile(self._program.text, full_options(self._program), [self._program.entry])
        return self._path

    def compile(self, text: str, options: Sequence[str], expressions: Sequence[str]) -> list[str]:
        """Save the code of ``text``, which holds the program; return the expressions' names."""
        code, names = compile_loadable(text, options, expressions, self._arch)
        try:
            write_atomically(self._path, code)
            write_atomically(self._path.with_suffix(".json"), _checksum(code))
        except OSError as error:
            warn_unwritable(str(self._path.parent), error.strerror)
            self._path = temporary_folder() / self._path.name
            self._path.write_bytes(code)
        return names

    def _is_intact(self) -> bool:
        try:
            checksum = self._path.with_suffix(".json").read_bytes()
            return checksum == _checksum(self._path.read_bytes())
        except OSError:
            return False


def _checksum(code: bytes) -> bytes:
    return json.dumps(hashlib.sha256(code).hexdigest()).encode()
