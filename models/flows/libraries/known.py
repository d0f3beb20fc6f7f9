"""Tells whether a module is a library's own, and so computes what its adapter assumes."""

from collections.abc import Callable, Container
from functools import partial, partialmethod
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from bridge.modes import runs_kernels
from bridge.ops.flow_guard import Guard, UnfitError
from bridge.ops.flow_steps import FlowRunner, must_run_as_is

from ..origin import package_of, path_of
from ..spline_libraries import is_fused_spline

# A subclass may define these and still compute the same.
_HARMLESS = frozenset(
    [
        *("__init__", "__new__", "__repr__", "__str__", "extra_repr", "reset_parameters"),
        *("__getstate__", "__setstate__", "_load_from_state_dict", "_initialize", "train"),
        *("__dict__", "__weakref__"),
    ]
)


def class_among(module: nn.Module, paths: Container[str]) -> type | None:
    """The nearest of these classes that ``module`` is an instance of."""
    return next((base for base in type(module).__mro__ if path_of(base) in paths), None)


def recognise(guard: Guard, module: Any, paths: Container[str], hooks: bool = True) -> str:
    """Which of these classes ``module`` behaves as. If none, `UnfitError` says why.

    Args:
        hooks: Whether its hooks matter. Those of a module that is being called run anyway.
    """
    name = type(module).__name__
    if (known := class_among(module, paths)) is None:
        raise UnfitError(f"{name} is unknown")
    if hooks and guard.has_hooks(module):
        raise UnfitError(f"{name} has hooks")
    if own := _overridden(guard, module, known):
        raise UnfitError(f"{name} has its own {own}")
    guard.watch(module)
    return path_of(known)


def _overridden(guard: Guard, module: nn.Module, known: type) -> str:
    """A method of ``known`` that a subclass, the instance or a patch of the library replaces."""
    for base in type(module).__mro__:
        if base in (nn.Module, object):
            continue
        for name, value in vars(base).items():
            if name in _HARMLESS or not (callable(value) or hasattr(value, "__get__")):
                continue
            if isinstance(value, FunctionType):
                guard.attribute(type(module), name)  # A notebook may assign to it later.
            if base not in known.__mro__:
                if hasattr(known, name) or name in vars(module):
                    return name
            elif isinstance(value, partial | partialmethod) or (
                isinstance(value, FunctionType) and package_of(value) != package_of(base)
            ):
                return name
    for name, value in vars(module).items():
        is_ours = is_patch(value) or is_fused_spline(value)
        if isinstance(getattr(known, name, None), FunctionType) and not is_ours:
            return name
    return ""


def has_method(module: nn.Module, name: str, paths: Container[str]) -> bool:
    """Whether this method of ``module`` is that of one of these classes."""
    owner, _, method = path_of(getattr(type(module), name, None)).rpartition(".")
    is_free = name not in vars(module) or is_patch(vars(module)[name])
    return is_free and method == name and owner in paths


def keeps_method(guard: Guard, module: nn.Module, name: str, paths: Container[str]) -> bool:
    """`has_method`, of one that we stand in for. A later patch of the class is watched for."""
    guard.attribute(type(module), name)
    return has_method(module, name, paths)


def is_for_kernels(tensor: Any) -> bool:
    """If not, the library's own code runs. On a CPU it is faster than the kernel's formula."""
    return not must_run_as_is() and isinstance(tensor, Tensor) and runs_kernels(tensor)


def patch(function: Callable[..., Any], module: nn.Module, runner: FlowRunner, *rest: Any) -> Any:
    """A method to set on ``module`` itself. Unlike a closure, it follows a copy or a pickle."""
    return partial(function, module, runner, *rest)


def is_patch(value: Any) -> bool:
    return type(value) is partial and any(type(each) is FlowRunner for each in value.args[1:2])
