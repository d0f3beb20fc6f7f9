"""The launch plans of ``planar.cu`` and ``planar_gram.cu``."""

import functools
from pathlib import Path
from typing import NamedTuple

from ..runtime.device import Device
from ..runtime.dtypes import C_TYPE, ITEMSIZE, compute_dtype
from ..runtime.kernel import Kernel, Plan
from . import planar_gram
from .row_tile import WARP, RowTile, choose_tile

SOURCE = Path(__file__).with_suffix(".cu")
GRAM_SOURCE = SOURCE.with_name("planar_gram.cu")

# A row must fit in the registers of one block.
MAX_DIM = 32768

# Bytes of a tile per thread. Backward holds two tiles.
_FORWARD_TILE_BYTES = 256
_BACKWARD_TILE_BYTES = 160
_FORWARD_BLOCK = 256
_BACKWARD_BLOCK = 128
# Beyond this, deriving the table in each block costs more than a launch, and costs occupancy.
_SHARED_TABLE_BYTES = 72 * 1024
# Many short blocks stream memory best, but each derives the table, and that must stay cheap.
_FORWARD_TABLE_BYTES_PER_MULTIPROCESSOR = 512 * 1024
_DEEP = 16  # Beyond this many layers, arithmetic binds.
_GRAM_WAVES = 2
_BACKWARD_THREADS_PER_MULTIPROCESSOR = 512
_BACKWARD_SCRATCH_BYTES = 256 * 2**20


class Stack(NamedTuple):
    """What a plan depends on. The batch size is not among it."""

    dim: int
    layers: int
    dtype: str
    parameter_dtype: str
    inverse: bool
    device: Device


class Pass(NamedTuple):
    """One direction's launch. Sizes count elements of the compute type.

    If ``prepare`` is a plan, it first fills ``table_size`` elements. Each block needs
    ``workspace_size`` elements of scratch.
    """

    kernel: Kernel
    block: int
    shared_mem: int
    rows_per_block: int
    most_blocks: int
    prepare: Plan | None
    table_size: int
    workspace_size: int = 0

    def grid(self, rows: int) -> int:
        """Return the number of blocks for a batch of ``rows``."""
        return min(-(-rows // self.rows_per_block), self.most_blocks)


@functools.cache
def forward_pass(stack: Stack) -> Pass:
    """Plan ``planar_gram_forward`` where it is the faster, and else ``planar_forward``."""
    tile = planar_gram.choose_tile(stack.dim, stack.layers, ITEMSIZE[stack.dtype], stack.device)
    return _gram_pass(stack, tile) if tile else _tile_pass(stack)


def _gram_pass(stack: Stack, tile: planar_gram.GramTile) -> Pass:
    def kernel(name: str, inverse: bool) -> Kernel:
        return _shared_kernel(
            GRAM_SOURCE,
            _instance(name, stack),
            DIM=stack.dim,
            PACK=tile.pack,
            LANES=tile.lanes,
            BLOCK=tile.block,
            BLOCKS=tile.resident,
            INVERSE=inverse,
            TABLE_IN_SHARED=tile.table_in_shared,
        )

    prepare = Plan(kernel("planar_gram_prepare", False), tile.chunks, planar_gram.CHUNK * WARP)
    return Pass(
        kernel("planar_gram_forward", stack.inverse),
        tile.block,
        tile.shared_mem,
        tile.teams * planar_gram.HEIGHT,
        stack.device.multiprocessors * tile.resident * _GRAM_WAVES,
        None if tile.table_in_shared else prepare,
        tile.chunks * tile.chunk_size,
    )


def _tile_pass(stack: Stack) -> Pass:
    tile = _tile(stack, _FORWARD_TILE_BYTES, sums_columns=False)
    block = tile.team if tile.team > WARP else _FORWARD_BLOCK
    table = _table_size(stack, tile)
    in_shared = tile.team == WARP and _table_in_shared(stack, table)
    shared_mem = table * _word(stack) if in_shared else 0
    affordable = _FORWARD_TABLE_BYTES_PER_MULTIPROCESSOR // max(shared_mem, 1)
    costly_table = in_shared and stack.layers > _DEEP and tile.owned == 1
    blocks = min(affordable // 4 * 4, 12 if costly_table else 64)
    return Pass(
        _kernel("planar_forward", stack, tile, block, in_shared),
        block,
        shared_mem,
        block // tile.team * tile.height,
        stack.device.multiprocessors * blocks,
        None if in_shared else _per_layer("planar_prepare", stack, tile),
        table,
    )


@functools.cache
def backward_pass(stack: Stack) -> Pass:
    """Plan ``planar_backward``, each block of which writes ``layers * (2 dim + 2)`` partials."""
    tile = _tile(stack, _BACKWARD_TILE_BYTES, sums_columns=True)
    block = tile.team if tile.team > WARP else _BACKWARD_BLOCK
    table, word = _table_size(stack, tile), _word(stack)
    work = stack.layers * (2 * tile.kept + 2 + 2 * tile.owned) * block
    room = stack.device.shared_per_block - 4096  # The rest is for the tile's static arrays.
    work_in_shared = work * word <= room // max(1, _BACKWARD_BLOCK // block)
    # The table joins the sums in shared memory only where it crowds out few blocks.
    table_in_shared = work_in_shared and 4 * table <= work and (table + work) * word <= room
    shared_mem = (table * table_in_shared + work * work_in_shared) * word

    resident = min(_BACKWARD_THREADS_PER_MULTIPROCESSOR // block, room // max(shared_mem, 1))
    scratch = (stack.layers * (2 * stack.dim + 2) + work * (not work_in_shared)) * word
    most_blocks = min(stack.device.multiprocessors * resident, _BACKWARD_SCRATCH_BYTES // scratch)
    return Pass(
        _kernel("planar_backward", stack, tile, block, table_in_shared, work_in_shared),
        block,
        shared_mem,
        block // tile.team * tile.height,
        max(most_blocks, 1),
        None if table_in_shared else _per_layer("planar_prepare", stack, tile),
        table,
        0 if work_in_shared else work,
    )


@functools.cache
def finish_plan(stack: Stack) -> Plan:
    """Plan ``planar_finish``."""
    return _per_layer("planar_finish", stack, RowTile(stack.dim, 1, 1, 1))


def _word(stack: Stack) -> int:
    return ITEMSIZE[compute_dtype(stack.dtype)]


def _tile(stack: Stack, tile_bytes: int, sums_columns: bool) -> RowTile:
    if not 1 <= stack.dim <= MAX_DIM:
        raise ValueError(f"a planar flow's dim must be from 1 to {MAX_DIM}, got {stack.dim}")
    # More rows would take too many registers, and the inverse solves for one after another.
    most_owned = 8 if stack.dim <= 2 and not stack.inverse else 4
    budget = tile_bytes // _word(stack)
    return choose_tile(stack.dim, ITEMSIZE[stack.dtype], budget, sums_columns, most_owned)


def _table_size(stack: Stack, tile: RowTile) -> int:
    """Count the elements of ``ck::planar::Layer[layers]``."""
    return stack.layers * (8 + 2 * -(-tile.items * tile.lanes // 4) * 4)


def _table_in_shared(stack: Stack, table: int) -> bool:
    return table * _word(stack) <= min(_SHARED_TABLE_BYTES, stack.device.shared_per_block - 4096)


def _per_layer(name: str, stack: Stack, tile: RowTile) -> Plan:
    kernel = _kernel(name, stack._replace(inverse=False), tile, WARP)
    return Plan(kernel, stack.layers, min(-(-stack.dim // WARP) * WARP, 256))


def _kernel(
    name: str,
    stack: Stack,
    tile: RowTile,
    block: int,
    table_in_shared: bool = False,
    work_in_shared: bool = False,
) -> Kernel:
    return _shared_kernel(
        SOURCE,
        _instance(name, stack),
        DIM=stack.dim,
        PACK=tile.pack,
        LANES=tile.lanes,
        ROWS=tile.rows,
        BLOCK=block,
        INVERSE=stack.inverse,
        TABLE_IN_SHARED=table_in_shared,
        WORK_IN_SHARED=work_in_shared,
    )


def _instance(name: str, stack: Stack) -> str:
    return f"{name}<{C_TYPE[stack.dtype]}, {C_TYPE[stack.parameter_dtype]}>"


@functools.cache
def _shared_kernel(source: Path, name: str, **defines: int) -> Kernel:
    """Stacks that differ only in their depth mostly run the same kernel."""
    return Kernel(source, name, defines)
