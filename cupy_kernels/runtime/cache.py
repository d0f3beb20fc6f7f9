"""The folder that holds what is worth keeping between processes."""

import atexit
import functools
import hashlib
import os
import shutil
import tempfile
import warnings
from pathlib import Path


def cache_dir() -> Path:
    """Return ``$CUPY_KERNELS_CACHE_DIR``, or ``cupy_kernels`` in the user's cache folder."""
    chosen = os.environ.get("CUPY_KERNELS_CACHE_DIR")
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return writable(Path(chosen) if chosen else user_cache / "cupy_kernels")


@functools.cache
def writable(folder: Path) -> Path:
    """Return ``folder``, made if need be; or with a warning, a temporary one."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        warn_unwritable(str(folder), error.strerror)
        return temporary_folder()
    return folder


def temporary_folder() -> Path:
    """Return a new folder that goes when this process ends."""
    folder = Path(tempfile.mkdtemp(prefix="cupy_kernels-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@functools.cache
def warn_unwritable(
    folder: str, cause: str | None, variable: str = "CUPY_KERNELS_CACHE_DIR"
) -> None:
    """Say, once for each folder and cause, that results cannot be kept there."""
    warnings.warn(
        f"cannot write to {folder} ({cause}), so the next run will compile again; "
        f"delete it if it is damaged, or set {variable} to a writable folder",
        stacklevel=2,
    )


def digest(*parts: str) -> str:
    """Return a file name that changes whenever one of ``parts`` does."""
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


def write_atomically(path: Path, data: bytes) -> None:
    """Write ``path`` so that other processes see the old contents or the new, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    handle, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(data)
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise
