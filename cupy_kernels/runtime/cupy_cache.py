"""Keeps a faulty CuPy cache folder from costing more than time.

CuPy compiles again for an entry whose checksum is wrong. But it raises if its folder cannot be made
at import, if an entry cannot be opened, and if a kernel cannot be saved.
"""

import os
import sys
import threading
from typing import Any

from .cache import temporary_folder, warn_unwritable

_VARIABLE = "CUPY_CACHE_DIR"
_importing = threading.Lock()


class _Forgiving:
    """A CuPy cache backend whose failures are misses. A read-only folder is still read."""

    def __init__(self, backend: Any) -> None:
        self.backend = backend

    def load(self, name: str) -> Any:
        try:
            return self.backend.load(name)
        except OSError:
            return None

    def save(self, name: str, cubin: bytes, source: str) -> None:
        try:
            self.backend.save(name, cubin, source)
        except OSError as error:
            warn_unwritable(_folder(), error.strerror, _VARIABLE)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)


def import_cupy() -> Any:
    """Import ``cupy`` whatever the state of its cache folder."""
    with _importing:
        if "cupy" not in sys.modules:
            try:
                os.makedirs(_folder(), exist_ok=True)
            except OSError as error:
                warn_unwritable(_folder(), error.strerror, _VARIABLE)
                _import_with(str(temporary_folder()))
        import cupy

        # The backend is private to CuPy. A release without it keeps its own behaviour.
        compiler = cupy.cuda.compiler
        backend = getattr(compiler, "_kernel_cache_backend", None)
        if backend is not None and not isinstance(backend, _Forgiving):
            compiler._kernel_cache_backend = _Forgiving(backend)
        return cupy


def _folder() -> str:
    return os.environ.get(_VARIABLE, os.path.expanduser("~/.cupy/kernel_cache"))


def _import_with(folder: str) -> None:
    """CuPy reads the variable once. Child processes must not inherit a folder that will go."""
    before = os.environ.get(_VARIABLE)
    os.environ[_VARIABLE] = folder
    try:
        import cupy  # noqa: F401
    finally:
        if before is None:
            del os.environ[_VARIABLE]
        else:
            os.environ[_VARIABLE] = before
