"""Launch plans for ``sylvester.cu`` and ``sylvester_fold.cu``."""

import functools
from pathlib import Path
from typing import NamedTuple

from ..runtime.device import Device
from ..runtime.dtypes import C_TYPE, ITEMSIZE, compute_dtype
from ..runtime.kernel import Kernel, Plan
from ..runtime.source import Define
from .row_group import WARP, RowLayout

SOURCE = Path(__file__).with_suffix(".cu")
FOLD_SOURCE = SOURCE.with_name("sylvester_fold.cu")
MAX_DIM = 256
FOLD_WARPS = 16
MAX_STAGED_DIM = 64
MAX_PARTIAL_BYTES = 2**28


class Sylvester(NamedTuple):
    """What a kernel is compiled for."""

    dim: int
    reflections: int
    dtype: str
    weight_dtype: str
    inverse: bool = False


class Tiling(NamedTuple):
    """How ``across * down`` threads share a tile: see ``sylvester_tile.cuh``."""

    across: int
    down: int
    rows_each: int

    @property
    def block(self) -> int:
        return self.across * self.down

    @property
    def rows(self) -> int:
        return self.down * self.rows_each

    @property
    def padded(self) -> int:
        return 4 * self.across

    @property
    def slices(self) -> int:
        """The most parts, dividing ``down``, into which idle threads can cut a sum over rows."""
        tasks = 2 * self.across**2
        return min(1 << (max(self.block // tasks, 1).bit_length() - 1), self.down)


def padded_dim(dim: int) -> int:
    """Round ``dim`` up to whole patches."""
    return -(-dim // 4) * 4


def folded_size(dim: int) -> int:
    """Return the numbers in one ``Folded``."""
    return 6 * padded_dim(dim) ** 2 + 2 * padded_dim(dim)


def gradient_size(dim: int) -> int:
    """Return the numbers in one ``FoldedGradient``."""
    return 2 * padded_dim(dim) ** 2 + 2 * padded_dim(dim)


def choose_tiling(stack: Sylvester, backward: bool, device: Device) -> Tiling:
    """Give each thread 4 features of up to 8 rows. Backward has the registers for half as many.

    Where shared memory is short, a thread takes fewer rows. Tiles of one row each fit any card.
    """
    across = padded_dim(stack.dim) // 4
    threads = 128 if across <= 8 else 256
    down = 1 << ((threads // across).bit_length() - 1)
    rows_each = (16 if backward else 32) // ITEMSIZE[compute_dtype(stack.dtype)]
    tiling = Tiling(across, down, rows_each)
    while tiling.rows_each > 1 and not _room(stack, tiling, backward, device).resident:
        tiling = tiling._replace(rows_each=tiling.rows_each // 2)
    return tiling


class Room(NamedTuple):
    """The size of a block's ``ForwardRoom`` or ``BackwardRoom``, and how many blocks then fit."""

    nbytes: int
    staged: bool
    resident: int


def _room(stack: Sylvester, tiling: Tiling, backward: bool, device: Device) -> Room:
    itemsize, padded = ITEMSIZE[compute_dtype(stack.dtype)], tiling.padded
    tile = tiling.rows * (padded // 4 | 1) * 4
    tiles = (4 * tile + 2 * tiling.down * padded if backward else 2 * tile) * itemsize
    matrices = 2 * padded**2 * itemsize
    staged = padded <= MAX_STAGED_DIM and tiles + matrices <= device.shared_per_block
    nbytes = tiles + staged * matrices
    # 512 threads have 128 registers each, which a patch of floats needs; doubles need them all.
    threads = 512 if itemsize == 4 else 256
    return Room(nbytes, staged, min(device.shared_per_block // nbytes, threads // tiling.block))


@functools.cache
def _tile_kernel(backward: bool, stack: Sylvester, tiling: Tiling, room: Room) -> Kernel:
    defines: dict[str, Define] = {
        "STORAGE": C_TYPE[stack.dtype],
        "DIM": stack.dim,
        "PADDED": tiling.padded,
        "BLOCK": tiling.block,
        "ROWS_EACH": tiling.rows_each,
        "SLICES": tiling.slices,
        "STAGED": int(room.staged),
        "RESIDENT": room.resident,
        "INVERSE": int(stack.inverse),
        "BACKWARD": int(backward),
    }
    return Kernel(SOURCE, "sylvester_backward" if backward else "sylvester_forward", defines)


@functools.lru_cache(maxsize=1024)
def forward_plan(stack: Sylvester, rows: int, device: Device) -> Plan:
    """Plan ``sylvester_forward``."""
    tiling = choose_tiling(stack, False, device)
    room = _room(stack, tiling, False, device)
    kernel = _tile_kernel(False, stack._replace(reflections=0), tiling, room)
    grid = min(-(-rows // tiling.rows), 64 * device.multiprocessors)
    return Plan(kernel, grid, tiling.block, room.nbytes)


@functools.lru_cache(maxsize=1024)
def backward_plan(stack: Sylvester, layers: int, rows: int, device: Device) -> tuple[Plan, int]:
    """Plan ``sylvester_backward`` as one wave, and count the partial sums that it leaves."""
    tiling = choose_tiling(stack, True, device)
    room = _room(stack, tiling, True, device)
    kernel = _tile_kernel(True, stack._replace(reflections=0), tiling, room)
    partial = tiling.slices * layers * gradient_size(stack.dim)
    affordable = max(MAX_PARTIAL_BYTES // (partial * ITEMSIZE[compute_dtype(stack.dtype)]), 1)
    grid = min(-(-rows // tiling.rows), room.resident * device.multiprocessors, affordable)
    return Plan(kernel, grid, tiling.block, room.nbytes), grid * tiling.slices


@functools.cache
def _fold_kernel(backward: bool, stack: Sylvester) -> Kernel:
    layout = RowLayout(stack.dim, lanes=WARP, pack=1)
    defines = layout.defines(stack.weight_dtype, stack.weight_dtype, batch_axes=0) | {
        "BLOCK": FOLD_WARPS * WARP,
        "PADDED": padded_dim(stack.dim),
        "REFLECTIONS": stack.reflections,
        "INVERSE": int(stack.inverse),
        "BACKWARD": int(backward),
    }
    return Kernel(FOLD_SOURCE, "sylvester_unfold" if backward else "sylvester_fold", defines)


def fold_plan(stack: Sylvester, layers: int) -> Plan:
    """Plan ``sylvester_fold``."""
    return Plan(_fold_kernel(False, stack), layers, FOLD_WARPS * WARP)


def unfold_plan(stack: Sylvester, layers: int) -> Plan:
    """Plan ``sylvester_unfold``, which is the same in both directions."""
    kernel = _fold_kernel(True, stack._replace(inverse=False))
    return Plan(kernel, layers, FOLD_WARPS * WARP)
