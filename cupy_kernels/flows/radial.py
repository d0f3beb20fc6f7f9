"""Launch plans for ``radial.cu``."""

import functools
from pathlib import Path
from typing import NamedTuple

from ..runtime.device import Device
from ..runtime.kernel import Kernel, Plan
from .row_group import MAX_LANES, RowLayout

SOURCE = Path(__file__).with_suffix(".cu")
MAX_LAYERS = 1024
MAX_PARTIAL_NUMBERS = 2**26

# Elements per thread. More of them spread a layer's scalar maths thinner, and cost registers.
ITEMS = 8
# Threads per multiprocessor.
THREADS = 16384
WAVE_THREADS = 256


class Radial(NamedTuple):
    """What a kernel is compiled for. ``aligned``: all vectors allow the widest access."""

    dim: int
    layers: int
    dtype: str
    weight_dtype: str
    inverse: bool = False
    batch_axes: int = 0
    aligned: bool = True


def chunk_layers(dim: int, layers: int) -> int:
    """Return how many layers backward holds in registers: 8, or fewer where rows are long."""
    items = -(-dim // MAX_LANES)
    return min(layers, 8, max(64 // items, 1))


def checkpoint_count(dim: int, layers: int) -> int:
    """Return how many copies of the batch forward saves for backward."""
    return (layers - 1) // chunk_layers(dim, layers)


@functools.cache
def _kernel(backward: bool, stack: Radial, layout: RowLayout) -> Kernel:
    defines = layout.defines(stack.dtype, stack.weight_dtype, stack.batch_axes) | {
        "LAYERS": stack.layers,
        "CHUNK": chunk_layers(stack.dim, stack.layers),
        "INVERSE": int(stack.inverse),
        "BACKWARD": int(backward),
    }
    return Kernel(SOURCE, "radial_backward" if backward else "radial_forward", defines)


@functools.lru_cache(maxsize=1024)
def forward_plan(stack: Radial, rows: int, device: Device) -> Plan:
    """Plan ``radial_forward``."""
    layout = RowLayout.choose(stack.dim, stack.dtype, ITEMS, stack.aligned)
    grid = layout.grid(rows, device, THREADS)
    return Plan(_kernel(False, stack, layout), grid, layout.block)


@functools.lru_cache(maxsize=1024)
def backward_plan(stack: Radial, rows: int, device: Device) -> tuple[Plan, int]:
    """Plan ``radial_backward``, and count the partial sums that shared weights get from it."""
    layout = RowLayout.choose(stack.dim, stack.dtype, ITEMS, stack.aligned)
    # Shared weights get one wave, as each warp leaves a partial sum. Registers set its size.
    wave = 2 * WAVE_THREADS if stack.dim <= 2 else WAVE_THREADS
    grid = layout.grid(rows, device, THREADS if stack.batch_axes else wave)
    if not stack.batch_axes:
        columns = layout.teams * stack.layers * (stack.dim + 2)
        grid = min(grid, max(MAX_PARTIAL_NUMBERS // columns, 1))
    plan = Plan(_kernel(True, stack, layout), grid, layout.block)
    return plan, grid * layout.teams
