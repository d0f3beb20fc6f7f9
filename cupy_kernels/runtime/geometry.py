"""Checks a launch's grid, block and shared memory against CUDA's limits."""

import math
import numbers
from collections.abc import Sequence

Dims = int | Sequence[int]
Triple = tuple[int, int, int]

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024
MAX_STATIC_SHARED = 48 * 1024


def check_grid(grid: Dims) -> Triple:
    """Return ``grid`` with three axes. An empty grid is valid, and launches nothing."""
    if type(grid) is tuple and len(grid) == 1:
        grid = grid[0]
    if type(grid) is int and 0 <= grid <= MAX_GRID[0]:
        return grid, 1, 1
    return _triple("grid", grid, 0, MAX_GRID)


def check_block(block: Dims) -> Triple:
    """Return ``block`` with three axes."""
    if type(block) is tuple and len(block) == 1:
        block = block[0]
    if type(block) is int and 1 <= block <= MAX_THREADS:
        return block, 1, 1
    triple = _triple("block", block, 1, MAX_BLOCK)
    if math.prod(triple) > MAX_THREADS:
        raise ValueError(f"block {block} has {math.prod(triple)} threads; the limit is 1024")
    return triple


def check_shared(shared_mem: int, limit: int) -> None:
    """Refuse a size of dynamic shared memory that the device cannot give."""
    if not isinstance(shared_mem, numbers.Integral):
        raise TypeError(f"shared_mem must be a number of bytes, got {shared_mem!r}")
    if not 0 <= shared_mem <= limit:
        raise ValueError(f"shared_mem is {shared_mem} bytes; this device allows 0 to {limit}")


def _triple(role: str, dims: Dims, lowest: int, highest: Triple) -> Triple:
    if type(dims) is tuple and len(dims) == 3:  # As host code gives them, at every launch.
        x, y, z = dims
        is_plain = type(x) is type(y) is type(z) is int and min(dims) >= lowest
        if is_plain and x <= highest[0] and y <= highest[1] and z <= highest[2]:
            return x, y, z
    sizes = tuple(dims) if isinstance(dims, (tuple, list)) else (dims,)
    if not 1 <= len(sizes) <= 3 or not all(
        type(size) is int or isinstance(size, numbers.Integral) for size in sizes
    ):
        raise TypeError(f"{role} must be one to three integers, got {dims!r}")
    x, y, z = map(int, (*sizes, 1, 1)[:3])
    if min(x, y, z) < lowest or x > highest[0] or y > highest[1] or z > highest[2]:
        raise ValueError(f"{role} {dims} is out of range: its axes run from {lowest} to {highest}")
    return x, y, z
