"""Plans the kernels that are built on elementwise.cuh."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..runtime.device import Device
from ..runtime.dtypes import C_TYPE, ITEMSIZE, compute_dtype
from ..runtime.geometry import MAX_STATIC_SHARED
from ..runtime.kernel import Kernel, Plan
from ..runtime.source import Define

WARP = 32
THREADS = 128
# A row is split only if its block would take more passes than this: the sum then needs a second
# launch, which costs about as much.
LONG_ROW_PASSES = 16
BLOCKS_PER_MULTIPROCESSOR = 4

_ROWS = np.dtype([(name, np.int64) for name in ("count", "length", "per_block", "parts")])


class Launches(NamedTuple):
    """Both passes, and the struct arguments that end their calls.

    If ``parts`` is over 1, forward leaves ``(rows, parts)`` partial sums instead of the log-det.
    """

    forward: Plan
    backward: Plan
    structs: tuple[np.void, ...]
    parts: int


def plan_rows(
    source: Path,
    defines: Mapping[str, Define],
    count: int,
    length: int,
    parameters: int,
    dtype: str,
    settings: np.void,
    device: Device,
) -> Launches:
    """Plan ``STEM_forward`` and ``STEM_backward`` of ``source``, for ``count`` rows of ``length``.

    Each element has ``dtype`` and ``parameters`` parameters. The structs are a ``ck::Rows`` and
    ``settings``.
    """
    # The largest block whose tiles fit in shared memory.
    per_thread = ((parameters | 1) + 1) * ITEMSIZE[compute_dtype(dtype)]
    threads = min(THREADS, MAX_STATIC_SHARED // per_thread // WARP * WARP)
    per_block = max(threads // length, 1) if length else 1
    parts = 1
    if count and length > LONG_ROW_PASSES * threads:
        wanted = BLOCKS_PER_MULTIPROCESSOR * device.multiprocessors
        parts = min(-(-wanted // count), length // threads)
    forward, backward = _kernels(source, threads, VALUE_T=C_TYPE[dtype], **defines)
    return Launches(
        Plan(forward, -(-count // per_block) * parts, threads),
        Plan(backward, -(-count * length // threads), threads),
        (np.array([(count, length, per_block, parts)], _ROWS)[0], settings),
        parts,
    )


@functools.cache
def _kernels(source: Path, threads: int, **defines: Define) -> tuple[Kernel, Kernel]:
    forward, backward = f"{source.stem}_forward<{threads}>", f"{source.stem}_backward<{threads}>"
    return Kernel(source, forward, defines), Kernel(source, backward, defines)
