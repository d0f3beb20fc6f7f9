"""Runs the described layers of a flow, conditioners and all, as one op."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cupy_kernels.flows.whole.degrees import degrees_of
from cupy_kernels.flows.whole.description import Conditioned, Layer, entries_of

from .whole_flow_formula import flow_formula


def obstacle(
    layer: Layer, features: int, context: int, dtype: torch.dtype, device: torch.device
) -> str:
    """Why the kernel does not take ``layer`` in its direction on ``device``; empty if it does."""
    try:
        if isinstance(layer, Conditioned):
            degrees_of(layer)
    except ValueError as error:
        return str(error)
    return ""


class WholeFlow:
    """Layers that meet no `obstacle`, in the order in which they run. Keep it: it holds plans."""

    def __init__(self, layers: Sequence[Layer], features: int, context: int = 0) -> None:
        self.layers, self.features, self.context = list(layers), features, context
        self._sources = [entries.source for entries in entries_of(layers)]

    def __call__(
        self, x: Tensor, context: Tensor | None = None, density: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return ``y`` and the log-det for rows ``(N, features)`` and ``(N, context)``.

        With ``density``, the log-det has the standard normal's log-density of ``y`` added to it.
        """
        context = x.new_empty(len(x), 0) if context is None else context
        tensors = [source() for source in self._sources]
        return flow_formula(self.layers, x, context, tensors, density)
