"""Says which layers of our own flows run in which kernel, and why."""

from dataclasses import replace
from typing import Any

from torch import nn

from bridge.ops.flow_guard import Guard
from bridge.ops.flow_stage import InputKind
from bridge.ops.flow_steps import Steps

from .conditioner import joins_context
from .coupling import Coupling
from .described import VectorLayer, read_transforms
from .flow import Flow


def explain_own_flows(module: nn.Module) -> str:
    """A report for each `Flow` in ``module``, or for a single layer; empty if there is none."""
    if isinstance(module, VectorLayer):
        return explain_own_flows(Flow(module.features, [module]))
    lines = []
    for name, flow in module.named_modules():
        if isinstance(flow, Flow):
            guard = Guard()
            steps = read_transforms(flow.transforms, guard)
            if reason := _why_none_is_described(flow):
                steps = [replace(step, describe=reason) for step in steps]
            title = f"{name} {type(flow).__name__}".strip()
            lines += Steps(steps, guard).report(title, _kind(flow))
    return "\n".join(lines)


def _why_none_is_described(flow: Flow) -> str:
    if min(flow._event_axes(None)) > 1:
        return "the flow's events are not vectors"
    if flow.context_dims != 1 and flow.conditional:
        return "the flow's context is no vector"
    return ""


def _kind(flow: Flow) -> InputKind:
    """The input that the layers and their weights call for."""
    layers = [each for each in flow.transforms if isinstance(each, (Coupling, VectorLayer))]
    sizes = [layer.features for layer in layers] or getattr(flow.base, "event_shape", None) or [1]
    context = max(map(_context_size, layers), default=0)
    return InputKind.of(flow, sizes[0], context or None)


def _context_size(layer: Any) -> int:
    if layer.context is not None:
        return layer.context
    if not joins_context(layer.conditioner):
        return getattr(layer.conditioner, "context_features", None) or 0
    linears = (each for each in layer.conditioner.modules() if isinstance(each, nn.Linear))
    return next((linear.in_features - layer.kept for linear in linears), 0)
