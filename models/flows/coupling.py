"""Coupling layers: some features are mapped by parameters that are computed from the others."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bridge.ops.coupling import AFFINE, CouplingOptions, Operands, couple, parameters_per_element
from bridge.ops.spline import Settings

from .conditioner import condition, default_conditioner
from .permutation import refresh_tables
from .spline import check_bins, settings_for
from .validation import autocast_inputs, check_context, check_count, check_floating

Mask = Tensor | Sequence[bool] | Sequence[int]


class Carry(NamedTuple):
    """What passes from layer to layer: the values, the log-det so far, and the kept features of
    the layer that comes next, if the one before has written them."""

    x: Tensor
    log_det: Tensor | None = None
    kept: Tensor | None = None


class Coupling(nn.Module):
    """What :class:`AffineCoupling` and :class:`SplineCoupling` share."""

    mask: Tensor
    order: Tensor
    slot: Tensor

    def __init__(
        self,
        mask: Mask,
        conditioner: nn.Module | None,
        context: int,
        hidden: Sequence[int],
        bins: int,
        settings: Settings,
    ) -> None:
        super().__init__()
        self.bins, self.settings = bins, settings
        self.register_buffer("mask", _as_mask(mask))
        self.event_dim, self.features = self.mask.dim(), len(self.mask)
        # A mask over pixels leaves no whole channel out: all are read, and all get parameters.
        self.by_pixel = self.mask.numel() > self.features
        self.kept = self.features if self.by_pixel else int(self.mask.sum())
        self.mapped = self.features if self.by_pixel else self.features - self.kept
        self.outputs = self.mapped * parameters_per_element(bins)
        self._derive_tables()

        if context:
            check_count("context", context)
        # None: the conditioner is the user's, and gets whatever context there is.
        self.context = context if context or conditioner is None else None
        if conditioner is None:
            for size in hidden:
                check_count("each hidden size", size)
            if not self.kept + context:
                raise ValueError("the conditioner has no input: keep a feature, or give a context")
            sizes = (self.kept + context, *hidden, self.outputs)
            conditioner = default_conditioner(sizes, self.event_dim - 1)
        self.conditioner = conditioner

    @property
    def conditional(self) -> bool:
        """Whether a flow gives the layer its context."""
        return self.context != 0

    def forward(self, z: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return ``y`` and the log-det, for ``z`` of shape ``(..., features, pixels...)``."""
        return self.advance(Carry(z), context, False)[:2]  # type: ignore[return-value]

    def inverse(self, y: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return ``z`` and the log-det of the inverse map."""
        return self.advance(Carry(y), context, True)[:2]  # type: ignore[return-value]

    def advance(
        self,
        carry: Carry,
        context: Tensor | None,
        inverse: bool,
        destination: Tensor | None = None,
        following: "Coupling | None" = None,
    ) -> Carry:
        """Run the layer, and in its launch move the features to ``destination`` and write those
        that ``following`` keeps."""
        x, earlier, kept = carry
        self.check_input(x, context)
        if kept is None:
            (x,) = autocast_inputs(x)
            kept = self.kept_features(x)
        parameters = condition(self.conditioner, kept, context, self.event_dim, bool(self.context))
        check_floating(input=x, parameters=parameters)
        axis = x.dim() - self.event_dim
        if parameters.shape != (*x.shape[:axis], self.outputs, *x.shape[axis + 1 :]):
            x, parameters = self._broadcast(x, parameters)
        if parameters.dtype != x.dtype:
            x = x.to(torch.promote_types(x.dtype, parameters.dtype))
        if earlier is not None:
            earlier = _conform(earlier, x.shape[: -self.event_dim], x.dtype)

        frozen = (
            self.mask.expand(x.shape[-self.event_dim :]).contiguous() if self.by_pixel else None
        )
        slot, fed = (None, 0) if following is None else (following.slot, following.kept)
        operands = Operands(x, parameters, self.order, earlier, frozen, destination, slot)
        options = CouplingOptions(self.event_dim, self.bins, inverse, fed, self.settings)
        return Carry(*couple(operands, options))

    def check_input(self, x: Tensor, context: Tensor | None) -> None:
        """Refuse an input or a context that does not fit the layer."""
        check_floating(input=x)
        event = x.shape[-self.event_dim :]
        fits = len(event) == self.event_dim and event[0] == self.features
        if fits and self.by_pixel:
            fits = all([own in (1, size) for own, size in zip(self.mask.shape, event, strict=True)])
        if not fits:
            raise ValueError(
                f"an input of shape {tuple(x.shape)} does not end in the {self.features} features "
                f"of a mask of shape {tuple(self.mask.shape)}"
            )
        if self.context is not None:
            check_context(context, self.context)

    def kept_features(self, x: Tensor) -> Tensor:
        """Return the conditioner's input: a view, where the kept features are evenly spaced."""
        if self.by_pixel:
            return torch.where(self.mask, x, 0)
        index = self.kept_index()
        if isinstance(index, Tensor):
            return x.index_select(-self.event_dim, index)
        with_pixels: Any = (..., index, *[slice(None)] * (self.event_dim - 1))
        return x[with_pixels]

    def kept_index(self) -> slice | Tensor:
        """Return the index of the kept features: a slice if there is one."""
        return self.order[self.mapped :] if self._kept_slice is None else slice(*self._kept_slice)

    def extra_repr(self) -> str:
        shape = f"mask={tuple(self.mask.shape)}, mapped={self.mapped}"
        return shape if self.bins == AFFINE else f"{shape}, bins={self.bins}"

    def _broadcast(self, x: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
        dims = self.event_dim
        wanted = (self.outputs, *x.shape[-dims:][1:])
        batches = zip(reversed(x.shape[:-dims]), reversed(parameters.shape[:-dims]), strict=False)
        if parameters.shape[-dims:] != wanted or any([1 != a != b != 1 for a, b in batches]):
            raise ValueError(
                f"the conditioner must return shape {(*x.shape[:-dims], *wanted)}, with "
                f"{self.outputs // self.mapped} parameters for each of {self.mapped} mapped "
                f"features, got {tuple(parameters.shape)}"
            )
        batch = torch.broadcast_shapes(x.shape[:-dims], parameters.shape[:-dims])
        return x.expand(*batch, *x.shape[-dims:]), parameters.expand(*batch, *wanted)

    def _derive_tables(self) -> None:
        keeps = self.mask.new_zeros(self.features) if self.by_pixel else self.mask.flatten()
        order = keeps.int().argsort(stable=True)
        self.register_buffer("order", order.int(), persistent=False)
        self.register_buffer("slot", (order.argsort() - self.mapped).int(), persistent=False)
        self._kept_slice = _as_slice(order[self.mapped :].tolist())

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        mask = state.get(prefix + "mask")
        if mask is not None and not self.by_pixel and (kept := int(mask.bool().sum())) != self.kept:
            raise ValueError(f"{prefix}mask keeps {kept} features, but the layer {self.kept}")
        super()._load_from_state_dict(state, prefix, *args)
        if mask is not None:
            refresh_tables(self)


class AffineCoupling(Coupling):
    """An affine coupling layer (Dinh and others, 2017).

    Each mapped feature becomes ``y = z exp(a / (1 + |a / ln 0.001|)) + shift``, where the
    conditioner gives ``(shift, a)`` for each in turn. The soft clip is zuko's.

    Args:
        mask: True for the features that are kept, which the conditioner reads. ``(D,)`` for
            vectors; for images ``(C, 1, 1)`` over channels, or ``(C, H, W)`` over pixels.
        conditioner: Maps the kept features (and the context) to the parameters of the mapped
            ones. By default an MLP, or a conv net for images.
        context: The size of the context vector.
        hidden: The hidden sizes of the default conditioner.
    """

    def __init__(
        self,
        mask: Mask,
        conditioner: nn.Module | None = None,
        *,
        context: int = 0,
        hidden: Sequence[int] = (64, 64),
    ) -> None:
        super().__init__(mask, conditioner, context, hidden, AFFINE, Settings.clipped(bound=0.0))


class SplineCoupling(Coupling):
    """A rational-quadratic spline coupling layer (Durkan and others, 2019).

    The conditioner gives ``bins`` widths, ``bins`` heights and ``bins - 1`` derivatives for each
    mapped feature in turn. ``bound`` and ``convention`` are those of ``rq_spline``; the other
    arguments are those of :class:`AffineCoupling`.
    """

    def __init__(
        self,
        mask: Mask,
        conditioner: nn.Module | None = None,
        *,
        context: int = 0,
        hidden: Sequence[int] = (64, 64),
        bins: int = 8,
        bound: float = 5.0,
        convention: str = "zuko",
    ) -> None:
        check_count("bins", bins)
        check_bins(bins)
        super().__init__(mask, conditioner, context, hidden, bins, settings_for(convention, bound))


def _as_mask(mask: Mask) -> Tensor:
    given = torch.as_tensor(mask)
    if given.dim() == 0 or not bool(((given == 0) | (given == 1)).all()):
        raise ValueError(f"mask must have a boolean for each feature, got {given}")
    if bool(given.all()):
        raise ValueError("mask keeps every feature, so the layer would map none")
    return given.to(torch.bool, copy=True)


def _as_slice(indices: list[int]) -> tuple[int, int, int] | None:
    if not indices:
        return 0, 0, 1
    limits = indices[0], indices[-1] + 1, indices[1] - indices[0] if len(indices) > 1 else 1
    return limits if list(range(*limits)) == indices else None


def _conform(log_det: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    if log_det.shape != shape or log_det.dtype != dtype:
        log_det = log_det.to(dtype).expand(shape)
    return log_det.contiguous()
