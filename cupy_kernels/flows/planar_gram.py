"""Decides which planar stacks run ``planar_gram.cu``, and with what tile."""

from typing import NamedTuple

from ..runtime.device import Device
from .row_tile import WARP

CHUNK = 8
HEIGHT = 32

_LANES_PER_WARP = 4
_SHEET_BYTES = 2 * (HEIGHT + 4) * 16
# Below this the recurrence outweighs the products, and above it a tile outgrows the registers.
_DIMS = range(24, 1025)
# A warp holds 64 columns in the 128 registers that 16 resident warps get, or 80 at a pinch.
_RESIDENT_WARPS = 16
_COLUMNS_PER_WARP = 64
_MOST_COLUMNS_PER_WARP = 80
_TEAMS_OF_ONE_WARP = 8
_SHARED_TABLE_BYTES = 72 * 1024


class GramTile(NamedTuple):
    """How the threads of a block hold their rows, and where the block finds the layers."""

    dim: int
    layers: int
    pack: int
    warps: int
    resident: int  # Blocks per multiprocessor.

    @property
    def lanes(self) -> int:
        """The threads that share a row."""
        return _LANES_PER_WARP * self.warps

    @property
    def teams(self) -> int:
        """Tiles per block."""
        return _TEAMS_OF_ONE_WARP if self.warps == 1 else 1

    @property
    def block(self) -> int:
        """Threads per block."""
        return self.teams * self.warps * WARP

    @property
    def padded(self) -> int:
        """The columns that a team holds."""
        return _round_up(self.dim, self.pack * self.lanes)

    @property
    def chunks(self) -> int:
        """The chunks of the stack, of which the last may be padded."""
        return -(-self.layers // CHUNK)

    @property
    def chunk_size(self) -> int:
        """Count the floats of ``ck::planar::GramLayer[CHUNK]``."""
        return CHUNK * (_round_up(8 + 2 * self.padded, 32) + CHUNK)

    @property
    def table_in_shared(self) -> bool:
        """Whether each block derives the table, which pays only if several teams share it."""
        return self.teams > 1 and 4 * self.chunks * self.chunk_size <= _SHARED_TABLE_BYTES

    @property
    def shared_mem(self) -> int:
        """The bytes of the whole table, or of the two chunks through which it streams."""
        return 4 * self.chunk_size * (self.chunks if self.table_in_shared else 2)


def choose_tile(dim: int, layers: int, itemsize: int, device: Device) -> GramTile | None:
    """Return the tile for a stack, or None if ``planar.cu`` has to run it or is as fast."""
    if device.arch < 80 or itemsize > 4 or dim not in _DIMS or layers <= _shallow(dim, itemsize):
        return None
    warps = 1 if dim <= _MOST_COLUMNS_PER_WARP else -(-dim // _COLUMNS_PER_WARP)
    resident = _RESIDENT_WARPS // (_TEAMS_OF_ONE_WARP if warps == 1 else warps)
    if resident == 1 and itemsize == 2:
        # The products are short here, and fewer warps leave fewer shares to add up between them.
        warps = -(-warps // 2)
    packs = [pack for pack in (8, 4, 2) if pack * itemsize <= 16]
    tiles = (GramTile(dim, layers, pack, warps, resident) for pack in packs)
    tile = min(tiles, key=lambda tile: tile.padded)
    sheets = tile.teams * (1 + warps) * _SHEET_BYTES
    return tile if tile.shared_mem + sheets <= device.shared_per_block else None


def _shallow(dim: int, itemsize: int) -> int:
    """The most layers at which ``planar.cu`` keeps up, since memory binds or suits it better."""
    if dim % 2:  # A warp's accesses are then single elements, scattered over eight rows.
        return 3 * CHUNK
    return CHUNK // 2 if itemsize == 2 and dim % 8 == 0 else CHUNK


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step
