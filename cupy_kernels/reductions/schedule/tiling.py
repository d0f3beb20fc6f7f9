"""Chooses the shape of a block's tile, by a small cost model of a memory-bound kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

WARP = 32
SECTOR = 32  # The bytes in which memory is read and written.
_PARTS_IN_A_THREAD = 8
# An operand of more bytes has left the L2 cache by the time that the next row of tiles reads it.
_MOST_CACHED = 2**22


class Tiling(NamedTuple):
    """The constants of tile.cuh: a block's threads, and the elements that each holds."""

    threads_x: int
    threads_y: int
    columns: int
    rows: int
    pack: int
    overlap: int = 0
    strips: bool = False

    @property
    def threads(self) -> int:
        return self.threads_x * self.threads_y

    @property
    def tile(self) -> tuple[int, int]:
        return self.threads_x * self.columns, self.threads_y * self.rows

    @property
    def own(self) -> tuple[int, int]:
        """The distance from one tile to the next."""
        return self.tile[0], self.tile[1] - self.overlap


class Work(NamedTuple):
    """What the choice depends on. An extent is None where it grows with the batch."""

    extents: tuple[int | None, int | None]
    pack: int
    itemsize: int
    elements: int  # How many a thread should hold: enough loads in flight, yet few registers.
    resident: int | None  # The group, x or y, that one tile must cover.
    swept: int | None
    sweeps_alone: bool  # Whether one block does a whole sweep, so that blocks may be few.
    state_words: int  # Of all reducers together.
    per_column: int  # Operands that vary along x only: more rows share their loads.
    per_row: int
    turned_itemsize: int  # Of an operand that goes through shared memory, or 0.
    split_sectors: float  # The share of a turned output's rows that start inside a sector.
    may_overlap: bool
    is_light: bool  # Whether registers are plentiful: one large operand, in float32.
    is_plain_row_sweep: bool  # Whether a thread holds little, even of several large operands.
    parts: int  # About how many states it merges along y into each result, or 0.
    drifts: bool  # Whether it sweeps over rows that start inside a sector.
    strip: int = 0  # The rows of a thread, if they must be neighbours.


class Sharing(NamedTuple):
    """What passes through shared memory, and how much of it the card has, in the kernel's reals."""

    turns: bool
    state_sizes: tuple[int, int]  # Of the largest reducer along x and along y, or 0.
    room: int

    def need(self, tiling: Tiling) -> int:
        """The most that any one step of transpose.cuh or reduce.cuh takes."""
        width, height = tiling.tile
        staged = width * height + width // tiling.pack * max(1, WARP // tiling.threads_x)
        along_x = height * (tiling.threads_x // WARP) * self.state_sizes[0]
        along_y = width * min(tiling.threads_y, tiling.threads // WARP) * self.state_sizes[1]
        return max(staged * self.turns, along_x, along_y)


@functools.lru_cache(maxsize=4096)
def choose_tiling(work: Work, sharing: Sharing) -> Tiling:
    """The cheapest that fits. A narrow one always does, since a turned resident line is short."""
    if work.parts > _PARTS_IN_A_THREAD and not sharing.turns:
        return _for_merging(work.parts)
    ranked = sorted(_candidates(work), key=lambda tiling: _cost(work, tiling))
    return next(tiling for tiling in ranked if sharing.need(tiling) <= sharing.room)


def _for_merging(parts: int) -> Tiling:
    """States are few, so the time is one block's latency. That is least if a thread has one line.

    With a pack of lines, every step of merging the threads would be done for each of them.
    """
    threads_y = min(64, 2 ** math.ceil(math.log2(parts / _PARTS_IN_A_THREAD)))
    return Tiling(256 // threads_y, threads_y, columns=1, rows=_PARTS_IN_A_THREAD, pack=1)


def _candidates(work: Work) -> Iterator[Tiling]:
    most = 32 if work.resident is not None else max(2 * work.elements, work.pack)
    if work.strip and work.resident is None:
        most = work.elements
    is_free = work.resident is None and not work.sweeps_alone
    for threads in (256,) if is_free else (256, 128, 512, 1024):
        for threads_x in (2**power for power in range(threads.bit_length())):
            for columns in range(work.pack, most + 1, work.pack):
                for rows in range(1, most // columns + 1):
                    if work.strip not in (0, rows):
                        continue
                    shape = (threads_x, threads // threads_x, columns, rows, work.pack)
                    tiling = Tiling(*shape, strips=work.strip > 0)
                    if work.resident is None or _covers(work, tiling, work.resident):
                        yield tiling
                        height = tiling.tile[1]
                        if work.may_overlap and height >= 64 and threads % height == 0:
                            yield tiling._replace(overlap=SECTOR // work.turned_itemsize)


def _covers(work: Work, tiling: Tiling, group: int) -> bool:
    return tiling.tile[group] >= (work.extents[group] or 1)


def _cost(work: Work, tiling: Tiling) -> float:
    """Time per useful element, where 1 is the speed of a copy. The weights come from an H100."""
    held = tiling.columns * tiling.rows
    cost = 1 + 0.15 * max(0.0, work.elements / held - 1)
    cost += (0.05 if work.is_light and held <= 32 else 0.4) * max(0.0, held / work.elements - 1)
    # A block that sweeps its rows alone may be smaller, and then has fewer threads to merge.
    if tiling.threads > 256 or not (work.sweeps_alone and work.swept == 0):
        cost += 0.06 * abs(math.log2(tiling.threads / 256))
    cost += 0.03 * work.per_column / tiling.rows + 0.05 * (1 + work.per_row) / tiling.columns

    # Memory moves in sectors of 32 bytes and lines of 128, and likes longer runs still.
    width, height = (min(t, e or t) for t, e in zip(tiling.tile, work.extents, strict=True))
    if width != work.extents[0]:
        cost += 8 / (width * work.itemsize)
    if (lanes := tiling.threads_x * work.pack) < (work.extents[0] or math.inf):
        cost += max(0.0, 32 / (lanes * work.itemsize) - 0.25)
    if work.drifts:
        # Warps drift apart in a sweep, and then each fetches the sectors that two of them share.
        run = width if tiling.threads_x <= WARP else WARP * work.pack
        cost += 2 * SECTOR / (run * work.itemsize) * (run < (work.extents[0] or math.inf))
        cost += 0.1 * (tiling.rows - 1)
    if (work.extents[0] or 0) * work.itemsize > _MOST_CACHED:
        cost += 0.1 * work.per_column / min(height, 8)  # A small batch would not fill more rows.
    if work.turned_itemsize:
        if height != work.extents[1]:
            split = 0 if tiling.overlap else work.split_sectors
            cost += (12 + 80 * split) / (height * work.turned_itemsize)
            cost += 0.6 * tiling.overlap / height
        cost += 0.06 * (tiling.threads % tiling.tile[1] != 0)

    threads, lengths = (tiling.threads_x, tiling.threads_y), (tiling.columns, tiling.rows)
    for group in {work.resident, work.swept} - {None}:
        assert group is not None
        steps = min(8, math.ceil((work.extents[group] or 2**30) / tiling.tile[group]))
        crosses_warps = threads[group] > (WARP if group == 0 else 1)
        merges = 1 + (math.log2(threads[group]) + 4 * crosses_warps) / steps
        cost += 0.04 * work.state_words * merges / lengths[group]
        # A sweep keeps a state in registers for each of a thread's lines.
        cost += 0.004 * work.state_words * lengths[1 - group] * (group == work.swept)

    if work.swept == 1 and work.extents[1] is None and not work.sweeps_alone:
        # However small the batch, each block leaves a state for each of its columns.
        cost += 0.03 * work.state_words * width / 1024
    if work.sweeps_alone and work.swept is not None:
        # Many blocks with few steps each, since every step waits for memory.
        length = work.extents[work.swept] or 1
        cost += length * (tiling.tile[1 - work.swept] / 2**16 + 0.03 / tiling.tile[work.swept])

    # Threads past the edge move no bytes, so they cost less than their share.
    padding = math.prod(
        math.ceil(extent / tile) * tile / extent
        for tile, extent in zip(tiling.own, work.extents, strict=True)
        if extent is not None
    )
    return cost * (1 + 0.6 * (padding - 1))
