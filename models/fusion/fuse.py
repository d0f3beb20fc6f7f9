"""`fuse`, and `unfuse`, which undoes it."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from bridge.fuser.call import FusedCall, Options, as_function, fused_call_of

from ..flows.libraries.fuse_flow import unfuse_flow
from ..flows.spline_libraries import unfuse_splines
from .module import Fused


def fuse(
    module: Any,
    strict: bool = False,
    *,
    tune: bool = True,
    graphs: bool = True,
    methods: Sequence[str] = ("forward",),
    inplace: bool = False,
) -> Any:
    """Return a module that computes what `module` does, in fewer launches and passes over memory.

    Pointwise ops, pools, reductions, norms, losses and data movement run in generated kernels,
    forward and backward. Convs run in torch, in a pose that suits them, and the rest stays there.
    The result shares the original's parameters, buffers, children and attributes, under the same
    ``state_dict`` keys, and follows any later change to them.

    Args:
        module: any module; or a function or a bound method, for which a callable is returned.
        strict: raise `FusionError` if anything but a conv, a view or dropout stays in torch:
            here if that shows without inputs, else at the call.
        tune: on a GPU, measure the ways to pose each large conv, once for each size class and for
            at most 30 s in a call, and remember the fastest on disk.
        graphs: replay repeated calls as CUDA graphs, where that pays.
        methods: the module's methods to fuse.
        inplace: fuse them on `module` itself, and return it. Otherwise it is not changed.
    """
    options = Options(strict, tune, graphs)
    if not isinstance(module, nn.Module):
        check_fusable("fuse", module)
        if inplace or tuple(methods) != ("forward",):
            raise TypeError("methods and inplace apply to modules, not to functions")
        (call,) = _checked([FusedCall(unfuse(module), None, options)])
        return as_function(call) if inspect.isfunction(module) else call
    _check_methods(module, methods)
    if not inplace:
        fused = Fused(module, options, methods)
        _checked(list(fused._calls.values()))
        return fused
    if isinstance(module, Fused):
        raise TypeError("this module is already fused; give inplace=True the original")
    calls = [FusedCall(module, name, options, True, _shadowed(module, name)) for name in methods]
    vars(module).update(zip(methods, _checked(calls), strict=True))
    return module


def unfuse(module: Any) -> Any:
    """Undo `fuse`, `fuse_flow` and `fuse_splines` throughout `module`; return the plain module."""
    while isinstance(module, Fused) or fused_call_of(module):
        module = module._original if isinstance(module, Fused) else module.__wrapped__
    if not isinstance(module, nn.Module):
        check_fusable("unfuse", module)
        return module
    for name, call in list(vars(module).items()):
        if isinstance(call, FusedCall) and call.owner is module and call.name == name:
            del vars(module)[name]
            if call.shadowed is not None:
                vars(module)[name] = call.shadowed
    unfuse_flow(module)
    unfuse_splines(module)
    for name, child in module._modules.items():
        module._modules[name] = child if child is None else unfuse(child)
    return module


def check_fusable(verb: str, function: Any) -> None:
    """Refuse what is neither a module nor code in Python."""
    if not callable(function) or inspect.isclass(function) or inspect.isbuiltin(function):
        raise TypeError(
            f"{verb} takes a torch.nn.Module, a Python function or a bound method, "
            f"not a {type(function).__name__}"
        )


def _check_methods(module: nn.Module, methods: Sequence[str]) -> None:
    if isinstance(methods, str) or not methods:
        raise TypeError(
            f"methods must be a sequence of names, such as ('forward',), not {methods!r}"
        )
    for name in methods:
        method = getattr(module, name, None)
        is_plain = name in vars(module) or inspect.ismethod(method)
        if not callable(method) or isinstance(method, nn.Module) or not is_plain:
            raise ValueError(f"{type(module).__name__} has no method {name!r}")


def _shadowed(module: nn.Module, name: str) -> Callable[..., Any] | None:
    own = vars(module).get(name)
    return own.shadowed if isinstance(own, FusedCall) and own.owner is module else own


def _checked(calls: list[FusedCall]) -> list[FusedCall]:
    for call in calls:
        if call.options.strict:
            call.check_strict()
    return calls
