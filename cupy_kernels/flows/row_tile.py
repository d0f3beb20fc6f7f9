"""Chooses the layout of a ``ck::RowTile``, by counting the instructions that each would take."""

import itertools
from typing import NamedTuple

WARP = 32
_POWERS = [2**power for power in range(10)]


class RowTile(NamedTuple):
    """The template arguments of a ``ck::RowTile``, with the sizes that it derives from them."""

    columns: int
    pack: int
    lanes: int
    rows: int

    @property
    def items(self) -> int:
        """Elements per thread and row."""
        return -(-self.columns // (self.pack * self.lanes)) * self.pack

    @property
    def width(self) -> int:
        """The lanes of one warp that share a row."""
        return min(self.lanes, WARP)

    @property
    def team(self) -> int:
        """Threads per tile."""
        return max(self.lanes, WARP)

    @property
    def height(self) -> int:
        """Rows per tile."""
        return WARP // self.width * self.rows

    @property
    def owned(self) -> int:
        """The rows whose scalars a thread computes."""
        return -(-self.rows // self.width)

    @property
    def kept(self) -> int:
        """The column sums that a thread is left with."""
        return -(-self.items * self.width // WARP)


def choose_tile(
    columns: int, itemsize: int, budget: int, sums_columns: bool, most_owned: int
) -> RowTile:
    """Return the cheapest layout that holds ``budget`` elements per thread, or as few as can be.

    ``sums_columns`` says that the kernel also sums over rows, which favours wide, short rows.
    A thread computes the scalars of at most ``most_owned`` rows.
    """
    packs = [pack for pack in (1, 2, 4) if columns % pack == 0 and pack * itemsize <= 16]
    tiles = [RowTile(columns, *rest) for rest in itertools.product(packs, _POWERS, _POWERS[:5])]
    # More owned rows would only take registers, and leave small batches too few warps.
    tiles = [tile for tile in tiles if tile.owned == 1 or (tile.items <= 4 and not sums_columns)]
    tiles = [tile for tile in tiles if tile.owned <= most_owned]
    return min(
        tiles,
        key=lambda tile: (
            max(tile.items * tile.rows, budget),
            _instructions(tile, itemsize, sums_columns) * tile.team / tile.height,
        ),
    )


def _instructions(tile: RowTile, itemsize: int, sums_columns: bool) -> float:
    """Estimate one thread's instructions per layer. A shuffle counts as four."""
    elements, packs = tile.items * tile.rows, tile.items // tile.pack
    vector = 2 * tile.items + 2 * packs  # Measured: a broadcast saves no shared-memory time.
    spread = 4 * tile.rows if tile.width > 1 and tile.rows > 1 else 0
    dot = _scatter(tile.rows, tile.width) + (20 + 3 * tile.lanes // WARP) * (tile.lanes > WARP)
    total: float = 2 * elements + 2 * vector + dot + spread + 30 * tile.owned + 10
    if sums_columns:
        columns = _scatter(tile.items, WARP // tile.width) + 12 * tile.kept
        total += 2 * elements + vector + 3 * spread + 2 * columns + 30 * tile.owned
    # Loads and stores, over a typical eight layers; runs under two 32-byte sectors are repeated.
    run = min(tile.pack * tile.lanes, tile.columns) * itemsize
    repeats = min(max(1.0, 64 / run), packs)
    return total + 2 * packs * tile.rows * repeats


def _scatter(count: int, span: int) -> int:
    cost = 0
    while span > 1:
        cost += 7 * -(-count // 2) if count > 1 else 5
        count, span = -(-count // 2), span // 2
    return cost
