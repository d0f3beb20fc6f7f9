"""Masked autoregressive layers: each feature is mapped by parameters from those before it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from bridge.ops.coupling import AFFINE, CouplingOptions, Operands, couple, parameters_per_element
from bridge.ops.flow_description import Input
from bridge.ops.flow_guard import Guard
from bridge.ops.flow_networked import Networked
from bridge.ops.flow_steps import Layers
from bridge.ops.spline import Settings

from .conditioner import join_context
from .described import VectorLayer, conditioned, transform_of
from .flow import Flow
from .libraries.networks import Reader
from .made import masked_mlp
from .permutation import check_order
from .spline import check_bins, settings_for
from .validation import check_count


class MaskedAutoregressive(VectorLayer):
    """A layer of a masked autoregressive flow (Papamakarios and others, 2017).

    ``forward`` maps all features at once, and ``inverse`` solves for one after another.

    Args:
        dim: The number of features.
        context: The size of the context vector.
        hidden: The hidden sizes of the masked MLP.
        transform: "affine" for the map of :class:`AffineCoupling`, or "spline".
        order: The features from the first to the last; by default ``0 .. dim - 1``.
        bins, bound, convention: As for :class:`SplineCoupling`.
    """

    targets: Tensor

    def __init__(
        self,
        dim: int,
        context: int = 0,
        hidden: Sequence[int] = (64, 64),
        transform: str = "affine",
        *,
        order: Tensor | Sequence[int] | None = None,
        bins: int = 8,
        bound: float = 5.0,
        convention: str = "zuko",
    ) -> None:
        super().__init__(dim, context)
        for size in hidden:
            check_count("each hidden size", size)
        if transform == "spline":
            check_count("bins", bins)
            check_bins(bins)
            self.bins, self.settings = bins, settings_for(convention, bound)
        elif transform == "affine":
            self.bins, self.settings = AFFINE, Settings.clipped(bound=0.0)
        else:
            raise ValueError(f"transform must be 'affine' or 'spline', got {transform!r}")
        order = torch.as_tensor(range(dim) if order is None else order)
        check_order(order)
        if len(order) != dim:
            raise ValueError(f"order must name all {dim} features, got {len(order)}")
        each = parameters_per_element(self.bins)
        self.conditioner = masked_mlp(order.argsort(), context, hidden, each)
        self.register_buffer("targets", torch.arange(dim, dtype=torch.int32), persistent=False)

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.bins == AFFINE else f", bins={self.bins}")

    def _describe(self, guard: Guard) -> Layers:
        features, transform = tuple(range(self.features)), transform_of(self)
        head = Reader(guard, None).head(self.conditioner, Input(features, self.context))
        described = conditioned(self, features, head)
        return [
            Networked(
                transform,
                targets=features,
                units=described.units,
                reads=features,
                network=self._condition,
                described=described,
                is_pure=True,
                passes=self.features,
            )
        ]

    def _condition(self, x: Tensor, context: Tensor | None) -> Tensor:
        if self.context and context is not None:
            x = join_context(x, context, 1)
        return self.conditioner(x.to(next(self.conditioner.parameters()).dtype))

    def _in_torch(self, x: Tensor, context: Tensor | None, inverse: bool) -> tuple[Tensor, Tensor]:
        options = CouplingOptions(1, self.bins, inverse, 0, self.settings)
        y = torch.zeros_like(x) if inverse else x
        # Each pass of the inverse settles one more feature.
        for _ in range(self.features if inverse else 1):
            parameters = self._condition(y, context).to(x.dtype)
            y, log_det = couple(Operands(x, parameters, self.targets), options)
        return y, log_det


class AutoregressiveFlow(Flow):
    """A masked autoregressive flow on a standard normal, or with splines a neural spline flow.

    Layers take the features from the first to the last and back in turn, from the data to the base.

    Args:
        layers: The number of layers.
        dim, context, hidden, transform, bins, bound, convention: As for
            :class:`MaskedAutoregressive`.
    """

    def __init__(
        self,
        dim: int,
        context: int = 0,
        layers: int = 5,
        hidden: Sequence[int] = (64, 64),
        transform: str = "affine",
        *,
        bins: int = 8,
        bound: float = 5.0,
        convention: str = "zuko",
    ) -> None:
        check_count("dim", dim)
        check_count("layers", layers)
        transforms: list[nn.Module] = [
            MaskedAutoregressive(
                *(dim, context, hidden, transform),
                order=range(dim)[:: -1 if index % 2 else 1],
                bins=bins,
                bound=bound,
                convention=convention,
            )
            for index in range(layers)
        ]
        super().__init__(dim, transforms, normalizing=True)
