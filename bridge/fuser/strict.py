"""Finds, with no input at hand, what ``strict=True`` would refuse in every call.

Dynamo traces the call on a tensor that every op gives back, up to the first question about it.
"""

import inspect
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from .calls import QUERIES, name_of
from .dynamo import Tracer
from .errors import CaptureError, refuse
from .guards import Call, module_of
from .lower.table import Kind, lowering_of
from .planner import refusal
from .runner import Runner, call_module, check_hooks

_thread = threading.local()


class _Unknown(Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():  # Dynamo itself is looking.
            return super().__torch_function__(func, types, args, kwargs)
        _note(func)
        return next(arg for arg in args if isinstance(arg, _Unknown))


@torch.compiler.assume_constant_result
def _note(function: Any) -> None:
    name = getattr(function, "__name__", "")
    is_method = getattr(Tensor, name, None) is function
    node = fx.Graph().create_node(
        *(("call_method", name) if is_method else ("call_function", function))
    )
    lowering = lowering_of(node)
    if not name_of(node) or name in QUERIES or (name.startswith("_") and lowering is None):
        raise CaptureError("what follows depends on the input")
    # A write may turn out to be unobserved.
    if lowering is None or lowering.kind is Kind.TORCH:
        _thread.unfused.append((name_of(node), refusal(node)))
        raise CaptureError("its result is unknown")


def check_without_inputs(runner: Runner, call: Call, signature: inspect.Signature) -> None:
    """Raise `FusionError` for a hook, or for an op with no kernel that the input must reach."""
    try:
        check_hooks(call)
    except CaptureError as error:
        runner.fall_back(call, str(error), "")
    required = [p for p in signature.parameters.values() if p.default is p.empty]
    if len([p for p in required if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]) != 1:
        return  # Further arguments need not be tensors.
    module = module_of(call) if call.function is call_module else None
    layers = [("", call)] if module is None else _layers(module, "")
    unfused = []
    for path, layer in layers:
        _thread.unfused = []
        Tracer().rehearse(layer._replace(args=(torch.empty(0).as_subclass(_Unknown),)))
        unfused += [
            f"{op}{f' in {path}' if path else ''}: {why}" for op, why in _thread.unfused[:1]
        ]
    if unfused:
        raise refuse(unfused)


def _layers(module: nn.Module, path: str) -> Iterator[tuple[str, Call]]:
    """A Sequential is sure to call each of its layers, whatever the one before it asked."""
    if type(module).forward is not nn.Sequential.forward or "forward" in vars(module):
        yield path, Call(call_module, (module,), (), {})
        return
    for name, layer in module.named_children():
        yield from _layers(layer, f"{path}.{name}".lstrip("."))
