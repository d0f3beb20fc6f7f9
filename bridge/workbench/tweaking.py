"""Finds the source of a shipped or generated kernel, and swaps in an edited version."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable
from pathlib import Path

from bridge.workbench.compiling import default_device, in_parallel, prepare
from cupy_kernels.runtime.kernel import Kernel, live_kernels, refresh
from cupy_kernels.runtime.nvrtc import CompileError
from cupy_kernels.runtime.pasted import INCLUDE
from cupy_kernels.runtime.source import PACKAGE, Source, overridden, override

# A header may serve hundreds of kernels. A few show whether it compiles; the rest can wait.
_KERNELS_TRIED = 4


def find_source(name: str) -> Source | None:
    """Look `name` up as a live kernel's label, as a path, and as the end of a known file's path.

    Raises LookupError if it fits several files.
    """
    sources = {kernel.source.name: kernel.source for kernel in live_kernels()}
    if name in sources:
        return sources[name]
    if name in overridden():
        return Source(name)
    if not name.endswith((".cu", ".cuh", ".h", ".hpp")):
        return None
    if Path(name).expanduser().is_file():
        return Source.of(Path(name))
    known = {*map(str, PACKAGE.rglob("*.cu*")), *sources, *overridden()}
    # A kernel that was only planned would have to be assembled, and its files are known already.
    known.update(file for kernel in live_kernels() if kernel.is_built for file in _files(kernel))
    matches = sorted(path for path in known if path.endswith("/" + name))
    if len(matches) > 1:
        raise LookupError(f"{name} could be any of: {', '.join(map(short_name, matches))}")
    return sources.get(matches[0], Source(matches[0])) if matches else None


def short_name(name: str) -> str:
    """Return a shipped file's path from the package down, and any other name as it is."""
    return name.removeprefix(f"{PACKAGE.parent}/") if name.startswith(f"{PACKAGE}/") else name


def replace(source: Source, text: str) -> int:
    """Make every kernel read `text` in place of `source`, and return how many exist that do.

    If it does not compile, this raises `CompileError` and leaves the earlier text in force.
    """
    earlier = source.read() if source.name in overridden() else None
    users = _users(source)
    override(source.name, text)
    try:
        in_use = set(refresh())
        tried = sorted(users, key=lambda kernel: kernel not in in_use)[:_KERNELS_TRIED]
        device = default_device()
        list(in_parallel(lambda kernel: prepare(kernel, device), tried))
    except (CompileError, KeyboardInterrupt):
        override(source.name, earlier)
        refresh()
        raise
    return len(users)


def revert(names: Iterable[str]) -> None:
    """Go back to the original text of each source."""
    for name in names:
        override(name, None)
    refresh()


def _users(source: Source) -> list[Kernel]:
    """Only a header calls for assembling the kernels that are not built."""
    is_included = source.text is None and not source.name.endswith(".cu")
    headers: dict[Hashable, tuple[str, ...]] = {}

    def includes(kernel: Kernel) -> bool:
        if kernel.is_built:
            return source.name in _files(kernel)
        if not is_included:
            return False
        # Thousands may have been planned. One stands for all that include the same.
        own = kernel.source
        lines = own.text and (os.path.dirname(own.name), *INCLUDE.findall(own.text))
        key = lines or own.name, kernel.options
        headers[key] = headers.get(key) or _files(kernel)
        return source.name in headers[key][1:]

    return [k for k in live_kernels() if k.source.name == source.name or includes(k)]


def _files(kernel: Kernel) -> tuple[str, ...]:
    try:
        return kernel.program.files
    except (OSError, ValueError):
        return ()  # Its file is gone, or its defines never were valid.
