"""Collects the instructions of ``flow.cu`` with their weights, and places the barriers."""

import enum
import functools
import operator
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .description import ZERO, Indices

NONE = -1
STRIP, SLAB, RUNNERS = 8, 16, 4
_ALL = -1  # The set of all columns.
_ALIGNMENT = 32  # Of each instruction's numbers, so that a warp reads whole cache lines.


class Opcode(enum.IntEnum):
    """What an instruction does to ``count`` columns. ``g(c)`` is the gradient of column ``c``."""

    DENSE = 0  # out = function(weight in + bias + other), for `depth` columns in
    TRANSFORM = enum.auto()  # Maps the features in table by the parameters in, and echoes them.
    GATHER = enum.auto()  # out = the columns in table
    ACTIVATE = enum.auto()  # out = function(in)
    SUM = enum.auto()  # out = in + other
    GATE = enum.auto()  # out = in sigmoid(other)
    SAVE = enum.auto()  # tape[table] = in
    RELAY = enum.auto()  # Runs `count` instructions, which lie `table` past the program's end.
    DENSE_BACK = enum.auto()  # out += weight in, times the slope of function at its result other
    TRANSFORM_BACK = enum.auto()  # The parameters in become their gradients.
    SCATTER = enum.auto()  # g(the columns in table) += g(out)
    ACTIVATE_BACK = enum.auto()  # g(in) += g(out), times the slope of function at in
    PASS_BACK = enum.auto()  # g(in) += g(out), times the slope of function at its result in
    GATE_BACK = enum.auto()  # g(in) and g(other) gain their shares of g(out).
    RESTORE = enum.auto()  # out = checkpoints[table]
    CLEAR = enum.auto()  # out = 0


# `Instruction` of tile.cuh.
_BYTES = ("op", "waits", "function", "flags")
_WORDS = ("count", "out", "in_", "other", "depth", "table", "numbers")
_INSTRUCTION = np.dtype([(name, "u1") for name in _BYTES] + [(name, "i4") for name in _WORDS])


class Code(NamedTuple):
    """A finished program. Its weights are ``flat[picks]``, for the flow's numbers ``flat``."""

    instructions: NDArray[np.int32]
    length: int  # The instructions of relays follow.
    tables: NDArray[np.int32]
    picks: NDArray[np.int32]
    is_wide: bool  # A long product has more than three strips for each of eight warps.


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
        self._relayed: list[tuple[int, ...]] = []
        self._tables: list[int] = []
        self._picks: list[Indices] = []
        self._picked = self._read = self._written = 0
        # In a relay, what the instructions write that may still run while the next one prepares.
        self._running: deque[int] | None = None

    @property
    def is_relaying(self) -> bool:
        return self._running is not None

    def add(self, op: Opcode, reads: int, writes: int, **fields: int) -> None:
        """Append an instruction that reads and writes these sets of columns."""
        if not fields["count"]:
            return
        if self._running is not None:
            if op == Opcode.DENSE:
                fields["flags"] = _early_pairs(fields["in_"], fields["depth"], self._running)
            self._running.append(writes)
            self._relayed.append(_record(op=op, **fields))
            return
        waits = bool(self._written & (reads | writes) or self._read & writes)
        if waits:
            self._read = self._written = 0
        self._read, self._written = self._read | reads, self._written | writes
        self._instructions.append(_record(op=op, waits=waits, **fields))

    @contextmanager
    def relay(self) -> Iterator[None]:
        """Run the instructions that are added inside as relay.cuh does."""
        first, self._running = len(self._relayed), deque(maxlen=RUNNERS - 1)
        yield
        self._running = None
        self.add(Opcode.RELAY, _ALL, _ALL, count=len(self._relayed) - first, table=first)

    def table(self, columns: Iterable[int]) -> int:
        """Store a list of columns, and return where it starts: where a pair may."""
        start = len(self._tables)
        self._tables += columns
        self._tables += [NONE] * (len(self._tables) % 2)
        return start

    def numbers(self, picks: Iterable[int] | Indices) -> int:
        """Ask for these of the flow's numbers, and return where they will start."""
        picks = np.asarray(picks, np.int64)
        start = self._picked
        self._picks.append(_padded(picks, _ALIGNMENT))
        self._picked += len(self._picks[-1])
        return start

    def product(self, weight: Indices, bias: Indices, number: int) -> tuple[int, int]:
        """Ask for a product's numbers, and return where its weights and its biases will start."""
        fragments = _fragments(weight)
        start = self.numbers(np.r_[fragments, number, _padded(bias, STRIP)])
        return start, start + len(fragments) + 1

    def finish(self) -> Code:
        records = np.array(self._instructions + self._relayed, _INSTRUCTION)
        # A product reads up to two slabs past its last.
        picks = np.concatenate([*self._picks, np.full(2 * SLAB * STRIP, ZERO)])
        return Code(
            records.view(np.int32).reshape(-1, 1 + len(_WORDS)),
            len(self._instructions),
            np.array(self._tables, np.int32),
            np.where(picks == ZERO, self._zero, picks).astype(np.int32),
            bool(((records["count"] > 24 * STRIP) & (records["depth"] > 4 * SLAB)).any()),
        )


def _record(**fields: int) -> tuple[int, ...]:
    return tuple(fields.get(name, 0) for name in (*_BYTES, *_WORDS))


def _early_pairs(first: int, depth: int, running: Iterable[int]) -> int:
    """How many pairs of slabs from column ``first`` on nothing is writing, short of the last."""
    unsafe = functools.reduce(operator.or_, running, span(first + max(depth - 1, 0), 1)) >> first
    return min(((unsafe & -unsafe).bit_length() - 1) // (2 * SLAB), 255)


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
