"""Puts a fault into words: what happened, to which memory, in which thread and on which line."""

import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from .abi import Backtrace, Fault
from .elf import Span

_NULL_PAGES = 1 << 16
_OWN_CODE = re.compile(r"emulator/device/\w+\.h:|<emulator>|^\?\?|:[0?]$")


def describe(fault: Fault, entry: str, library: Path, base: int, memory: Sequence[Span]) -> str:
    """Return the message for ``fault``, in the kernel of ``library`` loaded at ``base``."""
    lines = [f"{entry}: {fault.message.decode(errors='replace')}"]
    if fault.has_address:
        lines.append(f"  {_locate(fault.address, memory)}")
    if fault.culprit.depth:
        lines.append(f"  in thread {tuple(fault.culprit.thread)} of block {tuple(fault.block)}")
        lines += _source_lines(fault.culprit, library, base)
    if fault.other_role:
        lines.append(f"  thread {tuple(fault.other.thread)} {fault.other_role.decode()}")
        lines += _source_lines(fault.other, library, base)
    return "\n".join(lines)


def _locate(address: int, memory: Sequence[Span]) -> str:
    def distance(span: Span) -> int:
        return max(span.start - address, address - (span.start + span.size - 1), 0)

    if address < _NULL_PAGES:
        return f"at address {address:#x}, through a null pointer"
    nearest = min(memory, key=distance)
    name = re.sub(r"\b_Z[\w.]+", lambda symbol: _variable_name(symbol[0]), nearest.name)
    return f"at byte {address - nearest.start} of {name}, which has {nearest.size} bytes"


def _variable_name(symbol: str) -> str:
    demangled = _binutil("c++filt", symbol.partition(".")[0]).strip()
    return demangled.rpartition("::")[2] or symbol


def _source_lines(trace: Backtrace, library: Path, base: int) -> list[str]:
    offsets = [hex(frame - base) for frame in trace.frames[: trace.depth] if frame >= base]
    found = _binutil("addr2line", "--inlines", "-e", str(library), *offsets).splitlines()
    places = [re.sub(r" \(discriminator \d+\)", "", place) for place in found]
    # A label that is no file, such as a notebook cell's, was taken for a relative path.
    places = [re.sub(r"^(\./)+", "", place) for place in places if not _OWN_CODE.search(place)]
    return [f"    {'called from' if i else 'at'} {place}" for i, place in enumerate(places)]


def _binutil(*command: str) -> str:
    """Return what one of the tools that come with the linker prints, or nothing without it."""
    try:
        return subprocess.run(command, input="", capture_output=True, text=True).stdout
    except OSError:
        return ""
