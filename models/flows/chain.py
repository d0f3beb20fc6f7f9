"""Runs transforms one after another, and lets each coupling layer do its neighbours' copying."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributions import Transform

from .coupling import Carry, Coupling
from .coupling_links import Link, is_plain, run_links
from .permutation import Permutation


class TransformStep(nn.Module):
    """A ``torch.distributions.Transform`` in the form of a flow module."""

    def __init__(self, transform: Transform) -> None:
        super().__init__()
        self.transform = transform
        if not isinstance(transform, nn.Module):
            # The inverse of a transform with parameters is no module itself.
            self.owners = nn.ModuleList(_modules_in(transform))

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        y = self.transform(z)
        return y, self.transform.log_abs_det_jacobian(z, y)

    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        z = self.transform.inv(y)
        return z, -self.transform.log_abs_det_jacobian(z, y)

    def extra_repr(self) -> str:
        return "" if isinstance(self.transform, nn.Module) else repr(self.transform)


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


def takes_context(step: nn.Module) -> bool:
    """Tell whether ``step`` is to be given the flow's context."""
    if hasattr(step, "conditional"):
        return bool(step.conditional)
    return "context" in inspect.signature(step.forward).parameters


def event_dims(step: nn.Module, inverse: bool) -> tuple[int, int]:
    """Return how many trailing axes ``step`` treats as one event, in its input and its output."""
    if isinstance(step, TransformStep):
        before, after = step.transform.domain.event_dim, step.transform.codomain.event_dim
        return (after, before) if inverse else (before, after)
    dims = getattr(step, "event_dim", 1)
    return dims, dims


def sum_trailing(tensor: Tensor, dims: int) -> Tensor:
    """Sum over the last ``dims`` axes, which may be none."""
    return tensor.flatten(-dims).sum(-1) if dims else tensor


def run_chain(
    steps: Sequence[Any],
    contexts: Sequence[Tensor | None],
    x: Tensor,
    event_dim: int,
    inverse: bool,
) -> tuple[Tensor, Tensor]:
    """Apply ``steps`` in the order given, and sum their log-dets over events of ``event_dim``."""
    carry, position = Carry(x), 0
    while position < len(steps):
        links, position = _take_links(steps, contexts, position, event_dim, inverse)
        if links:
            carry = run_links(links, carry, inverse)
            continue
        step, context = steps[position], contexts[position]
        position += 1
        call = step.inverse if inverse else step
        x, log_det = call(carry.x) if context is None else call(carry.x, context=context)
        before, after = event_dims(step, inverse)
        log_det = sum_trailing(log_det, event_dim - before)
        event_dim += after - before
        carry = Carry(x, log_det if carry.log_det is None else carry.log_det + log_det)
    if carry.log_det is None:
        return x, x.new_zeros(x.shape[: x.dim() - event_dim])
    return carry.x, carry.log_det


def _take_links(
    steps: Sequence[Any],
    contexts: Sequence[Tensor | None],
    position: int,
    event_dim: int,
    inverse: bool,
) -> tuple[list[Link], int]:
    """Return the coupling layers from ``position`` on, each with the permutation that follows it,
    and the position after them."""
    links: list[Link] = []

    def comes_next(kind: type) -> bool:
        if position == len(steps) or not is_plain(steps[position], kind):
            return False
        step = steps[position]
        return step.event_dim == event_dim and (
            not links or step.features == links[0].layer.features
        )

    while comes_next(Coupling):
        links.append(Link(steps[position], contexts[position], None))
        position += 1
        if comes_next(Permutation):
            moves = steps[position]
            destination = moves.inverse_destination if inverse else moves.forward_destination
            links[-1] = Link(links[-1].layer, links[-1].context, destination)
            position += 1
    return links, position


def _modules_in(transform: Any) -> list[nn.Module]:
    if isinstance(transform, nn.Module):
        return [transform]
    inner = [*getattr(transform, "parts", ()), *getattr(transform, "transforms", ())]
    inner += [getattr(transform, name, None) for name in ("_inv", "base_transform")]
    return [module for part in inner if isinstance(part, Transform) for module in _modules_in(part)]
