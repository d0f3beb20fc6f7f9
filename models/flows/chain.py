"""Runs transforms one after another, and lets each coupling layer do its neighbours' copying."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributions import Transform
from torch.nn.modules import module as torch_module

from .coupling import Carry, Coupling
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
        step, context = steps[position], contexts[position]
        position += 1
        if is_plain(step, Coupling) and step.event_dim == event_dim:
            destination = None
            if _continues(step, steps, position, Permutation):
                moves = steps[position]
                destination = moves.inverse_destination if inverse else moves.forward_destination
                position += 1
            following = steps[position] if _continues(step, steps, position, Coupling) else None
            if following is not None and (following.by_pixel or not following.kept):
                following = None
            carry = step.advance(carry, context, inverse, destination, following)
            continue
        call = step.inverse if inverse else step
        x, log_det = call(carry.x) if context is None else call(carry.x, context=context)
        before, after = event_dims(step, inverse)
        log_det = sum_trailing(log_det, event_dim - before)
        event_dim += after - before
        carry = Carry(x, log_det if carry.log_det is None else carry.log_det + log_det)
    if carry.log_det is None:
        return x, x.new_zeros(x.shape[: x.dim() - event_dim])
    return carry.x, carry.log_det


def is_plain(module: nn.Module, kind: Any) -> bool:
    """Tell whether ``module`` is a ``kind`` that nobody would notice being run by other means."""
    own: Any = type(module)
    return (
        isinstance(module, kind)
        and own.forward is kind.forward
        and getattr(own, "inverse", None) is getattr(kind, "inverse", None)
        and not (module._forward_hooks or module._forward_pre_hooks)
        and not (module._backward_hooks or module._backward_pre_hooks)
        and not (torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)
    )


def _continues(layer: Coupling, steps: Sequence[Any], position: int, kind: type) -> bool:
    if position == len(steps) or not is_plain(steps[position], kind):
        return False
    step = steps[position]
    return bool(step.features == layer.features and step.event_dim == layer.event_dim)


def _modules_in(transform: Any) -> list[nn.Module]:
    if isinstance(transform, nn.Module):
        return [transform]
    inner = [*getattr(transform, "parts", ()), *getattr(transform, "transforms", ())]
    inner += [getattr(transform, name, None) for name in ("_inv", "base_transform")]
    return [module for part in inner if isinstance(part, Transform) for module in _modules_in(part)]
