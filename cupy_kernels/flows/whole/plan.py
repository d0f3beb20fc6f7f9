"""Launch plans for ``flow.cu``, ``weights.cu`` and ``pick.cu``."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...runtime.device import Device
from ...runtime.dtypes import C_TYPE
from ...runtime.kernel import Kernel, Plan
from ...runtime.source import Define
from ..spline import MAX_BINS, MIN_BINS
from .backward import Backward, backward_program
from .description import Conditioned, Layer, Spline
from .forward import Forward, forward_program
from .instructions import RUNNERS
from .layout import FlowLayout

FLOW, WEIGHTS, PICK = [Path(__file__).with_name(f"{n}.cu") for n in ("flow", "weights", "pick")]
ROWS = 16
# A larger batch goes through backward in several rounds.
MAX_TAPE_BYTES = 2**30
_WEIGHT_THREADS = 128
_PAGE_BYTES = 1024  # Of shared memory, for instructions.


class Variant(NamedTuple):
    """What ``flow.cu`` is compiled for."""

    dtype: str
    tensor_cores: bool
    splines: str
    backward: bool
    relays: bool
    wide: bool

    @property
    def most_threads(self) -> int:
        """As many as the registers of a multiprocessor serve."""
        return 256 if self.dtype == "float64" else 512 if self.backward or self.wide else 640


def obstacle(layer: Layer, features: int, context: int, dtype: str, device: Device) -> str:
    """Why the kernels do not take this layer; empty if they do. ``dtype`` is the arithmetic's."""
    spline = layer.transform if isinstance(layer, Conditioned) else None
    if isinstance(spline, Spline) and not MIN_BINS <= spline.bins <= MAX_BINS:
        return f"its spline has {spline.bins} bins, and the kernel takes {MIN_BINS} to {MAX_BINS}"
    try:
        needed = FlowLayout([layer], features, context).fewest_columns * _column_bytes(dtype)
    except ValueError as error:
        return str(error)
    needed += _PAGE_BYTES
    if needed > device.shared_per_block:
        return (
            f"it is too wide: it needs {-(-needed // 1024)} KiB of shared memory, and the card has "
            f"{device.shared_per_block // 1024}"
        )
    return ""


class FlowPlans:
    """The programs and launches of a sequence of layers on one card."""

    def __init__(
        self, layers: Sequence[Layer], features: int, context: int, dtype: str, device: Device
    ) -> None:
        self.layout, self._device = FlowLayout(layers, features, context), device
        self._column_bytes = _column_bytes(dtype)
        self._most_columns = (device.shared_per_block - _PAGE_BYTES) // self._column_bytes
        self._dtype, self._tensor_cores = dtype, dtype == "float32" and device.arch >= 80
        self._splines = ", ".join(self.layout.splines)
        self._relays = any(placed.network.has_small_steps for placed in self.layout.placed_layers)

    @functools.cached_property
    def forward(self) -> Forward:
        return forward_program(self.layout, self._most_columns)

    @functools.cached_property
    def backward(self) -> Backward:
        return backward_program(self.layout, self._most_columns)

    def forward_plan(self, tiles: int) -> Plan:
        """Plan ``whole_flow_forward`` for so many tiles of `ROWS` rows."""
        return self._plan(False, tiles, self.forward)

    def backward_plan(self, tiles: int) -> Plan:
        """Plan ``whole_flow_backward``."""
        return self._plan(True, tiles, self.backward)

    def round_tiles(self, tiles: int) -> int:
        """How many tiles one round of backward takes."""
        most = MAX_TAPE_BYTES // max(self.backward.tape_columns * self._column_bytes, 1)
        return min(tiles, max(most, 1))

    def shares(self, tiles: int) -> int:
        """In how many parts the gradient of a weight is summed."""
        wanted = 16 * self._device.multiprocessors // max(len(self.backward.patches), 1)
        return max(min(wanted, self.round_tiles(tiles) // 16), 1)

    def weights_plan(self, tiles: int) -> Plan:
        """Plan ``whole_flow_weights``, for each round of a batch of so many tiles."""
        grid = len(self.backward.patches), self.shares(tiles)
        return Plan(_weights_kernel(self._dtype, self._tensor_cores), grid, _WEIGHT_THREADS)

    def _plan(self, backward: bool, tiles: int, program: Forward | Backward) -> Plan:
        relays = self._relays and not backward
        wide = program.code.is_wide and self._tensor_cores and not relays
        variant = Variant(self._dtype, self._tensor_cores, self._splines, backward, relays, wide)
        threads = 32 * RUNNERS if relays else self._threads(tiles, program.columns, variant)
        return Plan(_flow_kernel(variant), tiles, threads, program.columns * self._column_bytes)

    def _threads(self, tiles: int, columns: int, variant: Variant) -> int:
        """With few blocks at once, more warps shorten each. With many, they repeat each other."""
        blocks = min(-(-tiles // self._device.multiprocessors), self._most_columns // columns)
        return min(512 if blocks == 1 else 256 if blocks <= 3 else 128, variant.most_threads)


@functools.lru_cache(maxsize=1024)
def pick_plan(count: int, dtype: str) -> Plan:
    """Plan ``whole_flow_pick`` for so many numbers."""
    return Plan(_pick_kernel(dtype), -(-count // 1024), 256)


@functools.cache
def _pick_kernel(dtype: str) -> Kernel:
    return Kernel(PICK, "whole_flow_pick", {"REAL": C_TYPE[dtype]})


def _column_bytes(dtype: str) -> int:
    return ROWS * np.dtype(dtype).itemsize


@functools.cache
def _flow_kernel(variant: Variant) -> Kernel:
    defines: dict[str, Define] = {
        "REAL": C_TYPE[variant.dtype],
        "MOST_THREADS": variant.most_threads,
    }
    defines |= {name.upper(): getattr(variant, name) for name in Variant._fields[1:]}
    return Kernel(
        FLOW, "whole_flow_backward" if variant.backward else "whole_flow_forward", defines
    )


@functools.cache
def _weights_kernel(dtype: str, tensor_cores: bool) -> Kernel:
    defines: dict[str, Define] = {"REAL": C_TYPE[dtype], "TENSOR_CORES": tensor_cores}
    return Kernel(WEIGHTS, "whole_flow_weights", defines)
