"""Launch plans for ``flow.cu`` and ``weights.cu``."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...runtime.device import Device
from ...runtime.dtypes import C_TYPE
from ...runtime.kernel import Kernel, Plan
from ...runtime.source import Define
from ..spline import MAX_BINS, MIN_BINS
from .backward import Backward, backward_program
from .description import Conditioned, Layer, Spline
from .forward import Program, forward_program
from .layout import Layout

FLOW, WEIGHTS = Path(__file__).with_name("flow.cu"), Path(__file__).with_name("weights.cu")
ROWS = 16
# A larger batch goes through backward in several rounds.
MAX_TAPE_BYTES = 2**30
_WEIGHT_THREADS = 128


def obstacle(layer: Layer, features: int, context: int, dtype: str, device: Device) -> str:
    """Why the kernels do not take this layer; empty if they do. ``dtype`` is the arithmetic's."""
    spline = layer.transform if isinstance(layer, Conditioned) else None
    if isinstance(spline, Spline) and not MIN_BINS <= spline.bins <= MAX_BINS:
        return f"its spline has {spline.bins} bins, and the kernel takes {MIN_BINS} to {MAX_BINS}"
    try:
        needed = Layout([layer], features, context).fewest_columns * _column_bytes(dtype)
    except ValueError as error:
        return str(error)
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
        self.layout, self._device = Layout(layers, features, context), device
        self._column_bytes = _column_bytes(dtype)
        self._most_columns = device.shared_per_block // self._column_bytes
        self._build = dtype, dtype == "float32" and device.arch >= 80
        self._splines = ", ".join(self.layout.splines)
        self._solves = any(stage.network.steps > 1 for stage in self.layout.stages)

    @functools.cached_property
    def forward(self) -> Program:
        return forward_program(self.layout, self._most_columns)

    @functools.cached_property
    def backward(self) -> Backward:
        return backward_program(self.layout, self._most_columns)

    def forward_plan(self, tiles: int) -> Plan:
        """Plan ``whole_flow_forward`` for so many tiles of `ROWS` rows."""
        kernel = _flow_kernel(False, self._splines, *self._build)
        return Plan(kernel, tiles, self._threads(tiles), self.forward.columns * self._column_bytes)

    def backward_plan(self, tiles: int) -> Plan:
        """Plan ``whole_flow_backward``."""
        kernel = _flow_kernel(True, self._splines, *self._build)
        return Plan(kernel, tiles, self._threads(tiles), self.backward.columns * self._column_bytes)

    def round_tiles(self, tiles: int) -> int:
        """How many tiles one round of backward takes."""
        most = MAX_TAPE_BYTES // max(self.backward.tape_columns * self._column_bytes, 1)
        return min(tiles, max(most, 1))

    def weights_plan(self, tiles: int) -> tuple[Plan, int]:
        """Plan ``whole_flow_weights`` for a round, and count the shares of its sums."""
        patches = len(self.backward.patches)
        shares = max(min(16 * self._device.multiprocessors // patches, tiles // 16), 1)
        return Plan(_weights_kernel(*self._build), (patches, shares), _WEIGHT_THREADS), shares

    def _threads(self, tiles: int) -> int:
        """With few blocks, more warps shorten each. With many, they only repeat work."""
        is_sparse = tiles <= 2 * self._device.multiprocessors
        return (256 if is_sparse else 128) // (2 if self._solves else 1)


def _column_bytes(dtype: str) -> int:
    return ROWS * np.dtype(dtype).itemsize


@functools.cache
def _flow_kernel(backward: bool, splines: str, dtype: str, tensor_cores: bool) -> Kernel:
    name = "whole_flow_backward" if backward else "whole_flow_forward"
    defines: dict[str, Define] = {
        "REAL": C_TYPE[dtype],
        "TENSOR_CORES": tensor_cores,
        "SPLINES": splines,
    }
    return Kernel(FLOW, name, defines | {"BACKWARD": backward})


@functools.cache
def _weights_kernel(dtype: str, tensor_cores: bool) -> Kernel:
    defines: dict[str, Define] = {"REAL": C_TYPE[dtype], "TENSOR_CORES": tensor_cores}
    return Kernel(WEIGHTS, "whole_flow_weights", defines)
