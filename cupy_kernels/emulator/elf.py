"""Reads where a built kernel keeps its code and variables, from its 64-bit ELF tables."""

import struct
from typing import NamedTuple

_SECTION = struct.Struct("=IIQQQQIIQQ")
_SYMBOL = struct.Struct("=IBBHQQ")
_OBJECT, _FUNCTION, _THREAD_LOCAL = 1, 2, 6


class Span(NamedTuple):
    """``size`` bytes from ``start``."""

    start: int
    size: int
    name: str


class Tables(NamedTuple):
    """Starts count from the library's base, or for thread-locals from their block's."""

    sections: list[Span]
    functions: list[Span]
    variables: list[Span]
    thread_locals: list[Span]


def read_tables(image: bytes) -> Tables:
    """Return the sections and the defined symbols of a shared library."""
    (table,) = struct.unpack_from("=Q", image, 0x28)
    count, names_index = struct.unpack_from("=HH", image, 0x3C)
    headers = list(_SECTION.iter_unpack(image[table : table + count * _SECTION.size]))

    def text(strings_index: int, offset: int) -> str:
        start = headers[strings_index][4] + offset
        return image[start : image.index(0, start)].decode(errors="replace")

    sections = []
    symbols: dict[int, list[Span]] = {_FUNCTION: [], _OBJECT: [], _THREAD_LOCAL: []}
    for name, _, _, address, offset, size, link, *_ in headers:
        sections.append(Span(address, size, text(names_index, name)))
        if sections[-1].name != ".symtab":
            continue
        for label, info, _, _, start, length in _SYMBOL.iter_unpack(image[offset : offset + size]):
            if length and info & 15 in symbols:
                symbols[info & 15].append(Span(start, length, text(link, label)))
    return Tables(sections, symbols[_FUNCTION], symbols[_OBJECT], symbols[_THREAD_LOCAL])
