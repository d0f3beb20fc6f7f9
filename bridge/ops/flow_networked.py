"""A layer whose conditioner runs in torch, and its transform in the coupling kernel."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cupy_kernels.flows.coupling import AFFINE
from cupy_kernels.flows.spline import Settings
from cupy_kernels.flows.whole.description import ZERO, Affine, Conditioned, Indices, Spline

from .coupling import CouplingOptions, Operands, couple
from .whole_flow_formula import transform_formula, wrapped


@dataclass(frozen=True, eq=False)
class Networked:
    """A `Conditioned` layer that also has its conditioner as torch code, or has only that.

    Attributes:
        network: From rows of the features ``reads`` and of the context, the results that ``units``
            picks from.
        described: The layer for the kernel, or else why there is none.
        is_pure: A call of ``network`` does nothing but run torch's ops, by what the guard watches.
            A CUDA graph may then stand for it.
        passes: How often the inverse must run the network, if that reads the targets.
        results: How many results the network gives, if ``units`` leaves some out.
    """

    transform: Affine | Spline
    targets: tuple[int, ...]
    units: Indices
    reads: tuple[int, ...]
    network: Callable[[Tensor, Tensor | None], Tensor]
    described: Conditioned | str
    is_pure: bool = False
    passes: int = 1
    inverse: bool = False
    results: int | None = None


class NetworkedLayer:
    """Runs a `Networked` on rows. It keeps its indices on the device, and never waits for that."""

    def __init__(self, layer: Networked, features: int, device: torch.device) -> None:
        self._layer, self._options = layer, _options_of(layer)
        kept = sorted(set(range(features)).difference(layer.targets))
        units = layer.units.flatten()
        self._pads = bool((units == ZERO).any())
        self._results = layer.results or int((units != ZERO).sum())
        self._is_in_order = np.array_equal(units, np.arange(self._results))
        self._reads_all = layer.reads == tuple(range(features))
        self._is_autoregressive = not set(layer.reads).isdisjoint(layer.targets)
        with torch.inference_mode(False):  # Autograd may save them later.
            self._order = torch.tensor([*layer.targets, *kept], dtype=torch.int32, device=device)
            self._targets = torch.tensor(layer.targets, dtype=torch.int64, device=device)
            self._reads = torch.tensor(layer.reads, dtype=torch.int64, device=device)
            self._units = torch.tensor(units + self._pads, device=device)

    def __call__(
        self, given: Tensor, context: Tensor | None, earlier: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return ``y``, and the log-det added to ``earlier``."""
        x, passes = given, 1
        if self._layer.inverse and self._is_autoregressive:
            x, passes = given.index_fill(1, self._targets, 0), self._layer.passes
        if not self._layer.inverse:
            given = self._wrapped(given)
        for _ in range(passes):
            x, log_det = self._transform(given, self._parameters(x, context), earlier)
            x = self._wrapped(x) if self._layer.inverse else x
        return x, log_det

    def _wrapped(self, x: Tensor) -> Tensor:
        spline = self._layer.transform
        if not (isinstance(spline, Spline) and spline.wraps):
            return x
        return x.index_copy(1, self._targets, wrapped(x.index_select(1, self._targets), spline))

    def _parameters(self, x: Tensor, context: Tensor | None) -> Tensor:
        read = x if self._reads_all else x.index_select(1, self._reads)
        results = self._layer.network(read, context).flatten(1)
        expected = len(x), self._results
        if results.shape != expected:
            raise ValueError(f"a conditioner must give {expected}, got {tuple(results.shape)}")
        if self._pads:
            results = F.pad(results, (1, 0))
        return results if self._is_in_order else results.index_select(1, self._units)

    def _transform(
        self, x: Tensor, parameters: Tensor, earlier: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if parameters.itemsize >= x.itemsize:  # The kernel reads autocast's narrower ones.
            parameters = parameters.to(x.dtype)
        if self._options:
            y, log_det = couple(Operands(x, parameters, self._order, earlier), self._options)
            return y, log_det
        layer, parameters = self._layer, parameters.to(x.dtype).unflatten(1, (-1, 2))
        before = x.index_select(1, self._targets)
        y, log_det = transform_formula(layer.transform, before, parameters, layer.inverse)
        log_det = log_det.sum(1) if earlier is None else log_det.sum(1) + earlier
        return x.index_copy(1, self._targets, y.to(x.dtype)), log_det.to(x.dtype)


def _options_of(layer: Networked) -> CouplingOptions | None:
    """None for an affine map with a kind of scale that the coupling kernel lacks."""
    transform = layer.transform
    if isinstance(transform, Spline):
        return CouplingOptions(1, transform.bins, layer.inverse, 0, transform.settings)
    if transform.scale != "exp" or transform.divides:
        return None
    slope = math.exp(-1 / transform.number) if transform.number else 0.0
    return CouplingOptions(1, AFFINE, layer.inverse, 0, Settings.clipped(1.0, slope))
