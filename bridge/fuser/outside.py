"""Takes a call out of torch.compile's trace, unless the user has asked for one whole graph."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from . import dynamo

Function = TypeVar("Function", bound=Callable[..., Any])


@torch.compiler.assume_constant_result
def _may_break_graph() -> bool:
    return dynamo.may_break_graph()


def outside_compiler(function: Function) -> Function:
    """``function`` runs between two compiled graphs. Where there may be only one, it is traced."""
    untraced = torch.compiler.disable(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and _may_break_graph():
            return untraced(*args, **kwargs)
        return function(*args, **kwargs)

    # torch.compile limits the recompilations of each code object, so none is shared.
    call.__code__ = call.__code__.replace()
    return cast(Function, functools.wraps(function)(call))
