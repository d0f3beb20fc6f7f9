"""Collects the instructions of ``flow.cu`` with their weights, and places the barriers."""

import enum
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .description import ZERO, Indices

NONE = -1
STRIP, SLAB = 8, 16
_ALIGNMENT = 32  # Of each instruction's numbers, so that a warp reads whole cache lines.


class Op(enum.IntEnum):
    """What an instruction does to ``count`` columns. ``g(c)`` is the gradient of column ``c``."""

    SAVE = 0  # tape[table] = in
    GATHER = enum.auto()  # out = the columns in table
    DENSE = enum.auto()  # out = function(weight in + bias + other), for `depth` columns in
    ACTIVATE = enum.auto()  # out = function(in)
    SUM = enum.auto()  # out = in + other
    GATE = enum.auto()  # out = in sigmoid(other)
    TRANSFORM = enum.auto()  # Maps the features in table by the parameters in, and echoes them.
    RESTORE = enum.auto()  # out = checkpoints[table]
    CLEAR = enum.auto()  # out = 0
    SCATTER = enum.auto()  # g(the columns in table) += g(out)
    DENSE_BACK = enum.auto()  # out += weight in, times the slope of function at its result other
    ACTIVATE_BACK = enum.auto()  # g(in) += g(out), times the slope of function at in
    PASS_BACK = enum.auto()  # g(in) += g(out), times the slope of function at its result in
    GATE_BACK = enum.auto()
    TRANSFORM_BACK = enum.auto()  # The parameters in become their gradients.


# `Instruction` of tile.cuh.
_BYTES = ("op", "waits", "function", "flags")
_WORDS = ("count", "out", "in_", "other", "depth", "table", "numbers")
_INSTRUCTION = np.dtype([(name, "u1") for name in _BYTES] + [(name, "i4") for name in _WORDS])


class Code(NamedTuple):
    """A finished program. Its weights are ``flat[picks]``, for the flow's numbers ``flat``."""

    instructions: NDArray[np.int32]
    tables: NDArray[np.int32]
    picks: NDArray[np.int32]


def span(first: int, count: int) -> int:
    """A set of consecutive columns, as the bits of an integer."""
    return 0 if first == NONE else ((1 << int(count)) - 1) << int(first)


def scattered(columns: Iterable[int]) -> int:
    """A set of any columns, likewise."""
    return sum(span(column, 1) for column in set(columns))


class Assembler:
    """Takes instructions in order. ``zero`` is the place of a 0 among the flow's numbers."""

    def __init__(self, zero: int) -> None:
        self._zero = zero
        self._instructions: list[tuple[int, ...]] = []
        self._tables: list[int] = []
        self._picks: list[Indices] = [np.empty(0, np.int64)]
        self._picked = self._read = self._written = 0

    def add(self, op: Op, reads: int, writes: int, **fields: int) -> None:
        """Append an instruction that reads and writes these sets of columns."""
        if not fields["count"]:
            return
        waits = bool(self._written & (reads | writes) or self._read & writes)
        if waits:
            self._read = self._written = 0
        self._read, self._written = self._read | reads, self._written | writes
        fields |= {"op": op, "waits": waits}
        self._instructions.append(tuple(fields.get(name, 0) for name in (*_BYTES, *_WORDS)))

    def table(self, columns: Iterable[int]) -> int:
        """Store a list of columns, and return where it starts."""
        start = len(self._tables)
        self._tables += columns
        return start

    def numbers(self, picks: Iterable[int] | Indices) -> int:
        """Ask for these of the flow's numbers, and return where they will start."""
        picks = np.asarray(picks, np.int64)
        start = self._picked
        self._picks.append(_padded(picks, _ALIGNMENT))
        self._picked += len(self._picks[-1])
        return start

    def product(self, weight: Indices, bias: Indices, number: int) -> int:
        """Ask for a product's numbers, as dense.cuh reads them."""
        return self.numbers(np.r_[_fragments(weight), _padded(bias, STRIP), number])

    def finish(self) -> Code:
        """The program, with an instruction at its end that is fetched and not run."""
        records = np.array([*self._instructions, (0,) * len(_BYTES + _WORDS)], _INSTRUCTION)
        picks = np.concatenate(self._picks)
        return Code(
            records.view(np.int32).reshape(len(records), -1),
            np.array(self._tables, np.int32),
            np.where(picks == ZERO, self._zero, picks).astype(np.int32),
        )


def _padded(picks: Indices, *multiples: int) -> Indices:
    shape = [size + -size % each for size, each in zip(picks.shape, multiples, strict=True)]
    padded = np.full(shape, ZERO)
    padded[tuple(map(slice, picks.shape))] = picks
    return padded


def _fragments(weight: Indices) -> Indices:
    """Lane ``8 n + 4 half + t`` gets output ``n + 4 half`` and inputs ``t + 4 quarter``."""
    weight = _padded(weight, STRIP, SLAB)
    strips, slabs = weight.shape[0] // STRIP, weight.shape[1] // SLAB
    strip_half_n_slab_quarter_t = weight.reshape(strips, 2, 4, slabs, 4, 4)
    return strip_half_n_slab_quarter_t.transpose(0, 3, 2, 1, 5, 4).ravel()
