"""Runs transforms one after another, as few kernels as their kinds allow."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Transform, constraints

from bridge.internals import InverseTransform
from bridge.ops.flow_steps import Steps

from .context import broadcast_batch, takes_context
from .coupling import Carry, Coupling
from .coupling_links import Link, is_plain, run_links
from .described import VectorLayer
from .permutation import Permutation
from .steps import batch_for_rows, call_step, event_dims
from .transform import FlowTransform, parts_of


class TransformStep(nn.Module):
    """A ``torch.distributions.Transform`` in the form of a flow module."""

    def __init__(self, transform: Transform) -> None:
        super().__init__()
        self.transform = transform
        if not isinstance(transform, nn.Module):
            # The inverse of a transform with parameters is no module itself.
            self.owners = nn.ModuleList(
                [part for part in parts_of(transform) if isinstance(part, nn.Module)]
            )

    @property
    def conditional(self) -> bool:
        """Whether this is a ``FlowTransform``, or its inverse, that still lacks its context."""
        inner = self._uninverted()
        if not isinstance(inner, FlowTransform) or inner.arguments:
            return False
        # A coupling layer that names no context size does not say that it needs one.
        return takes_context(inner.module) and getattr(inner.module, "context", 0) is not None

    def forward(self, z: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if context is not None:
            return self._with_context(z, context, False)
        y = self.transform(z)
        return y, self.transform.log_abs_det_jacobian(z, y)

    def inverse(self, y: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if context is not None:
            return self._with_context(y, context, True)
        z = self.transform.inv(y)
        return z, -self.transform.log_abs_det_jacobian(z, y)

    def forward_shape(self, shape: torch.Size) -> torch.Size:
        return self.transform.forward_shape(shape)

    def inverse_shape(self, shape: torch.Size) -> torch.Size:
        return self.transform.inverse_shape(shape)

    def extra_repr(self) -> str:
        return "" if isinstance(self.transform, nn.Module) else repr(self.transform)

    def _event_axes(self, context: Tensor | None) -> tuple[int, int]:
        return self.transform.domain.event_dim, self.transform.codomain.event_dim

    def _support(self, output: bool) -> constraints.Constraint:
        return self.transform.codomain if output else self.transform.domain

    def _uninverted(self) -> Any:
        is_inverse = isinstance(self.transform, InverseTransform)
        return self.transform.inv if is_inverse else self.transform

    def _with_context(self, x: Tensor, context: Tensor, inverse: bool) -> tuple[Tensor, Tensor]:
        inner = self._uninverted()
        call = inner.module.inverse if inverse == (inner is self.transform) else inner.module
        return call(x, context=context)

    def __getstate__(self) -> dict[str, Any]:
        # torch's copy of an inverse forgets what it is the inverse of.
        state, inner = super().__getstate__(), self._uninverted()
        return state if inner is self.transform else state | {"transform": None, "inverted": inner}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "inverted" in state:
            self.transform = vars(self).pop("inverted").inv


def as_step(transform: nn.Module | Transform) -> nn.Module:
    """Return ``transform`` as a module with ``forward`` and ``inverse``."""
    if isinstance(transform, Transform):
        return TransformStep(transform)
    if not isinstance(transform, nn.Module) or not hasattr(transform, "inverse"):
        raise TypeError(
            "a transform must be a torch.distributions.Transform, or a module whose forward and "
            f"inverse return values and a log-det, got {type(transform).__name__}"
        )
    return transform


class FlowPass(NamedTuple):
    """Steps in the order in which they run, each with its context.

    ``described`` has the same steps for the kernel that takes several at once, and may end in one
    more, which makes the base a standard normal. ``context`` is what those are given.
    """

    steps: Sequence[Any]
    contexts: Sequence[Tensor | None]
    inverse: bool
    described: Steps | None
    context: Tensor | None

    def stage_at(
        self, position: int, x: Tensor, dims: tuple[int, int]
    ) -> tuple[Callable[[bool], tuple[Any, Tensor]] | None, int]:
        """Return the call that runs the described steps from here on, and the position after it."""
        context = self.context
        if self.described is None or dims[0] != 1:
            return None, position
        if context is not None:
            if dims[1] != 1 or not isinstance(context, Tensor):
                return None, position
            is_aligned = context.shape[:-1] == x.shape[:-1]
            if not is_aligned and broadcast_batch(x.shape[:-1], context, 1) is None:
                return None, position
        return self.described.stage_at(position, x, context, self.inverse)


def run_chain(chain: FlowPass, x: Tensor, dims: tuple[int, int]) -> tuple[Any, Tensor]:
    """Apply the steps, and sum their log-dets over each event.

    ``dims`` are the trailing axes of one event of ``x``, and of one context. If a kernel has taken
    in the base as well, this returns None and the log-density.
    """
    steps, contexts, inverse = chain[:3]
    event_dim, context_dims = dims
    if x.dim() < event_dim:
        raise ValueError(f"an event has {event_dim} axes, got an input of shape {tuple(x.shape)}")
    carry, position = Carry(x), 0
    while position < len(steps):
        dims = event_dim, context_dims
        stage, end = chain.stage_at(position, carry.x, dims)
        if stage is not None:
            _show_first_batch(chain, range(position, min(end, len(steps))), carry.x, dims)
            has_base = end > len(steps)
            values, log_det = stage(has_base)
            position, values = end, None if has_base else values
        else:
            links, position = _take_links(chain, position, carry.x, dims)
            if links:
                carry = run_links(links, carry, inverse)
                continue
            step, context = steps[position], contexts[position]
            position += 1
            values, log_det = call_step(step, carry.x, context, inverse, dims)
            before, after = event_dims(step, inverse, context)
            event_dim += after - before
        carry = Carry(values, log_det if carry.log_det is None else carry.log_det + log_det)
    if carry.log_det is None:
        return x, x.new_zeros(x.shape[: x.dim() - event_dim])
    return carry.x, carry.log_det


def _show_first_batch(chain: FlowPass, stage: range, x: Tensor, dims: tuple[int, int]) -> None:
    """Run a stage's layers one by one up to the last that sets itself from its input, if any."""
    steps = chain.steps
    waiting = [i for i in stage if isinstance(steps[i], VectorLayer) and steps[i].awaits_batch]
    if waiting:
        with torch.no_grad():
            for index in range(stage.start, waiting[-1] + 1):
                x, _ = call_step(steps[index], x, chain.contexts[index], chain.inverse, dims)


def _take_links(
    chain: FlowPass, position: int, x: Tensor, dims: tuple[int, int]
) -> tuple[list[Link], int]:
    """Return the coupling layers from ``position`` on, each with the permutation that follows it,
    and the position after them."""
    steps, contexts, inverse = chain[:3]
    links: list[Link] = []

    def comes_next(kind: type) -> bool:
        if position == len(steps) or not is_plain(steps[position], kind):
            return False
        step = steps[position]
        return step.event_dim == dims[0] and (not links or step.features == links[0].layer.features)

    while comes_next(Coupling):
        if batch_for_rows(steps[position], x, contexts[position], dims) is not None:
            break
        if links and chain.stage_at(position, x, dims)[0] is not None:
            break
        links.append(Link(steps[position], contexts[position], None))
        position += 1
        if comes_next(Permutation):
            moves = steps[position]
            destination = moves.inverse_destination if inverse else moves.forward_destination
            links[-1] = Link(links[-1].layer, links[-1].context, destination)
            position += 1
    return links, position
