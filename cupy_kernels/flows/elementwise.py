"""The launch shapes that go with elementwise.cuh."""

from typing import NamedTuple

import numpy as np

from ..runtime.device import Device
from ..runtime.dtypes import ITEMSIZE, compute_dtype

WARP = 32
THREADS = 128
STATIC_SHARED_BYTES = 48 * 1024
# A row is split only if its block would take more passes than this: the sum then needs a second
# launch, which costs about as much.
LONG_ROW_PASSES = 16
BLOCKS_PER_MULTIPROCESSOR = 4

_ROWS = np.dtype([(name, np.int64) for name in ("count", "length", "per_block", "parts")])


class RowLayout(NamedTuple):
    """A ``ck::Rows`` argument, the parts of each row, and the blocks of the two passes."""

    rows: np.void
    parts: int
    forward_blocks: int
    backward_blocks: int


def threads_for(parameters: int, dtype: str) -> int:
    """Return the largest block whose tiles, of ``parameters`` per thread, fit in shared memory."""
    per_thread = ((parameters | 1) + 1) * ITEMSIZE[compute_dtype(dtype)]
    return min(THREADS, STATIC_SHARED_BYTES // per_thread // WARP * WARP)


def lay_out_rows(count: int, length: int, threads: int, device: Device) -> RowLayout:
    """Divide ``count`` rows of ``length`` elements among blocks of ``threads``."""
    per_block = max(threads // length, 1) if length else 1
    parts = 1
    if count and length > LONG_ROW_PASSES * threads:
        wanted = BLOCKS_PER_MULTIPROCESSOR * device.multiprocessors
        parts = min(-(-wanted // count), length // threads)
    rows = np.array([(count, length, per_block, parts)], _ROWS)[0]
    return RowLayout(rows, parts, -(-count // per_block) * parts, -(-count * length // threads))
