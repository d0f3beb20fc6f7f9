"""A fused call inside torch.compile: its plan becomes convs and custom ops in the outer graph.

The outer trace stops for a capture of our own, and then traces the code around that graph.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from . import dynamo
from .errors import CaptureError
from .guards import module_of
from .runner import check_hooks
from .signature import is_constant

# Traced code can hand a string to code that runs, but not an object.
fused_by_id: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
_graphs: "weakref.WeakValueDictionary[str, Callable[..., Any]]" = weakref.WeakValueDictionary()
_names = (f"graph{number}" for number in itertools.count())


def call_nested(fused: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Traced by Dynamo. What we cannot capture whole is left to the outer trace."""
    function, bound = fused.target()
    values = [*args, *kwargs.values()]
    if _is_ours() or not all([isinstance(v, Tensor) or is_constant(v) for v in values]):
        return function(*bound, *args, **kwargs)
    for value in values:
        if isinstance(value, Tensor):
            torch._dynamo.mark_static(value)
    name = _capture(fused.id, tuple([_describe(value) for value in values]), tuple(kwargs))
    if not name:
        return function(*bound, *args, **kwargs)
    return getattr(fused.nested, name)(function, bound, args, kwargs)


def _describe(value: Any) -> tuple[Any, ...]:
    if not isinstance(value, Tensor):
        return (guard_scalar(value) if isinstance(value, (int, float)) else value,)
    shape, strides = (tuple(map(guard_scalar, sizes)) for sizes in (value.shape, value.stride()))
    return shape, strides, value.dtype, value.device, value.requires_grad


def _example(described: tuple[Any, ...]) -> Any:
    if len(described) == 1:
        return described[0]
    shape, strides, dtype, device, grad = described
    empty = torch.empty_strided(shape, strides, dtype=dtype, device=device, requires_grad=grad)
    return empty.clone() if grad else empty  # A leaf could not be written in place.


@torch.compiler.assume_constant_result
def _is_ours() -> bool:
    return dynamo.is_tracing()


@torch.compiler.assume_constant_result
def _capture(identity: str, described: tuple[Any, ...], keywords: tuple[str, ...]) -> str:
    """The name in `fused.nested` of the function for such arguments; empty if there is none."""
    fused, values = fused_by_id[identity], list(map(_example, described))
    split = len(values) - len(keywords)
    call = fused.call(tuple(values[:split]), dict(zip(keywords, values[split:], strict=True)))
    try:
        check_hooks(call)
        if (module := module_of(call)) is not None and dynamo.has_pending_writes(module.modules()):
            raise CaptureError("the compiled code assigns to its attributes")
        captured, graph = fused.runner.trace(call, nested=True)
    except CaptureError as error:
        if fused.runner.options.strict:
            fused.runner.fall_back(call, str(error), "")
        return ""
    name, owner = next(_names), weakref.ref(fused)
    if graph is not None:
        _graphs[name] = graph
        setattr(fused.nested, f"{name}_graph", graph)
    setattr(fused.nested, name, captured.link(lambda *inputs: _run(name, *inputs)))
    guards = captured.guards

    def holds() -> bool:
        alive = owner()
        return alive is not None and guards.hold(alive.call((), {}))

    dynamo.guard_outer_trace(holds)
    return name


@torch.compiler.allow_in_graph
def _run(name: str, *inputs: Any) -> Sequence[Any]:
    return tuple(_graphs[name](*inputs))
