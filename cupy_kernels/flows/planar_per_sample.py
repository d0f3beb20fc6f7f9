"""Launch plans for ``planar_per_sample.cu``."""

import functools
from pathlib import Path
from typing import NamedTuple

from ..runtime.device import Device
from ..runtime.kernel import Kernel, Plan
from .row_group import RowLayout

SOURCE = Path(__file__).with_suffix(".cu")

# Elements per thread, and threads per multiprocessor.
ITEMS = 4
THREADS = 8192


class PerSamplePlanar(NamedTuple):
    """What a kernel is compiled for. ``aligned``: all vectors allow the widest access."""

    dim: int
    dtype: str
    weight_dtype: str
    inverse: bool = False
    batch_axes: int = 1
    aligned: bool = True


@functools.cache
def _kernel(backward: bool, stack: PerSamplePlanar, layout: RowLayout) -> Kernel:
    defines = layout.defines(stack.dtype, stack.weight_dtype, stack.batch_axes)
    defines |= {"INVERSE": int(stack.inverse), "BACKWARD": int(backward)}
    name = "planar_per_sample_backward" if backward else "planar_per_sample_forward"
    return Kernel(SOURCE, name, defines)


@functools.lru_cache(maxsize=1024)
def plan(stack: PerSamplePlanar, rows: int, device: Device, backward: bool) -> Plan:
    """Plan ``planar_per_sample_forward`` or ``planar_per_sample_backward``."""
    layout = RowLayout.choose(stack.dim, stack.dtype, ITEMS, stack.aligned)
    return Plan(_kernel(backward, stack, layout), layout.grid(rows, device, THREADS), layout.block)
