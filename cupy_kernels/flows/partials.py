"""The launch plan of ``partials.cu``."""

import functools
from pathlib import Path

from ..runtime.dtypes import C_TYPE, compute_dtype
from ..runtime.kernel import Kernel, Plan

_WARP = _SLICES = 32


@functools.cache
def _kernel(dtype: str) -> Kernel:
    name = f"sum_partials<{C_TYPE[compute_dtype(dtype)]}, {C_TYPE[dtype]}>"
    return Kernel(Path(__file__).with_suffix(".cu"), name)


@functools.lru_cache(maxsize=1024)
def sum_plan(columns: int, dtype: str) -> Plan:
    """Plan ``(partials, total, blocks, columns)``: ``total`` has ``dtype`` and ``columns`` items.

    ``partials`` is ``(blocks, columns)`` in the compute type. No blocks give zeros.
    """
    return Plan(_kernel(dtype), -(-columns // _WARP), (_WARP, _SLICES))
