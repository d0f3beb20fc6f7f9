"""Runs consecutive coupling layers: as one op if their conditioners allow, else one by one."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bridge.internals import has_hooks, is_any_autocast_enabled, is_traced
from bridge.modes import runs_kernels
from bridge.ops.coupling_run import LayerSizes, LayerTables, is_worth_running, run_layers
from bridge.tensors import PLAIN

from .coupling import AffineCoupling, Carry, Coupling, SplineCoupling
from .origin import package_of

# What a call of a layer, or of its conditioner, goes through.
_METHODS = (
    *("__call__", "_wrapped_call_impl", "_call_impl", "__getattr__", "__getattribute__"),
    *("forward", "inverse", "advance", "kept_features", "__iter__", "_run"),
)


class Link(NamedTuple):
    """A layer, its context, and where the permutation that follows it sends each feature."""

    layer: Coupling
    context: Tensor | None
    destination: Tensor | None


def run_links(links: Sequence[Link], carry: Carry, inverse: bool) -> Carry:
    """Apply ``links``, whose layers all have the same features."""
    # A compiler fuses what it can see, and autocast has to see each linear layer.
    watched = torch.compiler.is_compiling() or is_traced() or is_any_autocast_enabled()
    if not watched and len(links) > 1 and (joint := _run_jointly(links, carry.x, inverse)):
        y, log_det = joint
        return Carry(y, log_det if carry.log_det is None else carry.log_det + log_det)
    for index, (layer, context, destination) in enumerate(links):
        following = links[index + 1].layer if index + 1 < len(links) else None
        if following is not None and (following.by_pixel or not following.kept):
            following = None
        carry = layer.advance(carry, context, inverse, destination, following)
    return carry


def is_plain(module: nn.Module, kind: Any) -> bool:
    """Tell whether ``module`` is a ``kind`` that nobody would notice being run by other means."""
    own: Any = type(module)
    if own is not kind:
        if not isinstance(module, kind):
            return False
        if own not in (AffineCoupling, SplineCoupling) and any(
            [getattr(own, name, None) is not getattr(kind, name, None) for name in _METHODS]
        ):
            return False
    return not (has_hooks(module) or "forward" in module.__dict__ or "inverse" in module.__dict__)


def _run_jointly(links: Sequence[Link], x: Tensor, inverse: bool) -> tuple[Tensor, Tensor] | None:
    """Run the layers as one op; or return None if it takes anything less usual than plain MLPs.

    What does not fit is left to the layers themselves, which also word the errors.
    """
    first, context = links[0].layer, links[0].context
    first.check_input(x, context)
    if first.event_dim != 1 or not runs_kernels(x):
        return None
    if _is_patched(nn.Sequential.forward, nn.Linear.forward, nn.ReLU.forward):
        return None
    batch, dtype, device = x.shape[:-1], x.dtype, x.device
    if context is not None and (context.dim() != x.dim() or context.shape[:-1] != batch):
        return None
    context_size = 0 if context is None else context.shape[-1]

    weights: list[Tensor] = []
    layers, tables = [], []
    for index, (layer, own_context, destination) in enumerate(links):
        sizes = _read_mlp(layer._modules["conditioner"], layer.kept + context_size, weights)
        if not sizes or sizes[-1] != layer.outputs or own_context is not context:
            return None
        if layer.context not in (None, context_size):
            return None
        feed_slot = links[index + 1].layer.slot if index + 1 < len(links) else None
        layers.append(LayerSizes(sizes, layer.kept, layer.bins, layer.settings))
        tables.append(LayerTables(layer.order, None, destination, feed_slot))
    for tensor in weights if context is None else (*weights, context):
        if type(tensor) not in PLAIN or tensor.dtype != dtype or tensor.device != device:
            return None

    rows = batch.numel()
    if not is_worth_running(rows, x.itemsize, layers):
        return None
    run = layers, tables, first.kept_index(), inverse
    if len(batch) == 1:
        return run_layers(x, context, weights, *run)
    context = None if context is None else context.reshape(rows, context_size)
    y, log_det = run_layers(x.reshape(rows, -1), context, weights, *run)
    return y.view(x.shape), log_det.view(batch)


@functools.lru_cache(maxsize=16)
def _is_patched(*methods: Any) -> bool:
    return any(package_of(method) != "torch" for method in methods)


def _read_mlp(conditioner: Any, inputs: int, weights: list[Tensor]) -> tuple[int, ...] | None:
    """If ``conditioner`` is linear layers with ReLUs between them, add its weights and biases to
    ``weights``, and return its sizes."""
    if not is_plain(conditioner, nn.Sequential) or len(conditioner._modules) % 2 == 0:
        return None
    sizes = [inputs]
    for position, module in enumerate(conditioner._modules.values()):
        if not is_plain(module, nn.ReLU if position % 2 else nn.Linear):
            return None
        if position % 2 == 0:
            # A weight that is computed, as by weight_norm, is not among the parameters.
            weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
            if weight is None or bias is None or weight.shape[1] != sizes[-1]:
                return None
            sizes.append(weight.shape[0])
            weights += (weight, bias)
    return tuple(sizes)
