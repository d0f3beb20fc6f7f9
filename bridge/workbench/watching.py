"""Notices edited `.cu` and `.cuh` files. It runs between cells, so launches pay nothing."""

from __future__ import annotations

import os
from pathlib import Path

from bridge.workbench.printing import prints
from cupy_kernels.runtime.kernel import live_kernels, refresh

Stamp = tuple[int, int, int]


class Watcher:
    """Remembers the state of each file that a compiled kernel has read."""

    def __init__(self) -> None:
        self._stamps: dict[str, Stamp | None] = {}
        self._texts: dict[str, str] = {}

    @property
    def sees_printf(self) -> bool:
        """Whether any of the files calls printf."""
        return any(map(prints, self._texts.values()))

    def reload(self) -> list[str]:
        """Make kernels whose files changed compile anew, and return the names of those files."""
        in_use = {
            file
            for kernel in live_kernels()
            if kernel.is_built
            for file in kernel.program.files
            if os.path.isabs(file)
        }
        stamps = {file: _stamp(file) for file in {*in_use, *self._stamps}}
        # A file seen for the first time may have been edited since it was compiled.
        touched = [file for file, stamp in stamps.items() if self._stamps.get(file) != stamp]
        self._stamps = stamps
        if not touched:
            return []
        texts = {file: _text(file) for file in touched}
        edited = [file for file in touched if self._texts.get(file, texts[file]) != texts[file]]
        self._texts |= texts
        stale = refresh()
        return sorted(edited or {kernel.source.name for kernel in stale})


def _stamp(file: str) -> Stamp | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


def _text(file: str) -> str:
    try:
        return Path(file).read_text(errors="replace")
    except OSError:
        return ""
