"""The callable that `fuse` puts in place of a method or a function."""

import functools
import inspect
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch

from .compiled import Options
from .guards import Call
from .nested import call_nested, fused_by_id
from .runner import Family, Runner, call_module
from .strict import check_without_inputs

__all__ = ["FusedCall", "Options", "as_function", "fused_call_of"]

_functions: "weakref.WeakKeyDictionary[Any, FusedCall]" = weakref.WeakKeyDictionary()


class FusedCall:
    """Stands for ``owner.name``, with its signature; or without a name, for `owner` itself.

    Args:
        inplace: it is itself set as that attribute of `owner`.
        shadowed: what `owner` had there before, if its class's method did not serve.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> "FusedCall":
        # torch.compile limits the recompilations of each code object, so none is shared.
        call = FunctionType(FusedCall.__call__.__code__.replace(), globals())
        return super().__new__(type("FusedCall", (FusedCall,), {"__call__": call}))

    def __init__(
        self,
        owner: Any,
        name: str | None,
        options: Options,
        inplace: bool = False,
        shadowed: Callable[..., Any] | None = None,
    ) -> None:
        self.owner, self.name, self.options = owner, name, options
        self.inplace, self.shadowed = inplace, shadowed
        self.id, self.nested = hex(id(self)), SimpleNamespace()
        self.forget()
        fused_by_id[self.id] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return call_nested(self, args, kwargs)
        return self.runner(self.call(args, kwargs))

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return Call(*self.target(), args, kwargs)

    def target(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """The function to run now, and the `self` to give it, if any."""
        owner, name = self.owner, self.name
        if name is None:
            found = owner
        elif self.inplace or owner.__dict__.get(name) is self:
            if self.shadowed is None:
                return getattr(type(owner), name), (owner,)
            found = self.shadowed
        elif name == "forward":
            return call_module, (owner,)
        else:
            found = getattr(owner, name)
        return (found.__func__, (found.__self__,)) if isinstance(found, MethodType) else (found, ())

    def forget(self) -> None:
        """Drop all captures, and with them their plans and CUDA graphs."""
        self.runner = Runner(self.options, Family(self.options))

    def check_strict(self) -> None:
        """Raise now for what would stay in torch on any input. The rest is found at the call."""
        check_without_inputs(self.runner, self.call((), {}), inspect.signature(self))

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        function, bound = self.target()
        if function is call_module:
            return self.owner.forward
        return MethodType(function, *bound) if bound else function

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__annotations__", "__code__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        # The owner may hold this object, so it can only come with the state.
        state = self.owner, self.name, tuple(self.options), self.inplace, self.shadowed
        return FusedCall, (None, None, Options()), state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        owner, name, options, inplace, shadowed = state
        FusedCall.__init__(self, owner, name, Options(*options), inplace, shadowed)

    def __repr__(self) -> str:
        return f"fused {getattr(self, '__qualname__', type(self.owner).__name__)}"


def as_function(call: FusedCall) -> Callable[..., Any]:
    """A fused function as a real one, which in a class's body is a method."""

    def fused(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    fused.__code__ = fused.__code__.replace()
    _functions[fused] = call
    return functools.wraps(call.owner)(fused)


def fused_call_of(function: Any) -> FusedCall | None:
    """What stands behind a callable that `fuse` gave, if it is one."""
    if isinstance(function, FunctionType):
        return _functions.get(function)
    return function if isinstance(function, FusedCall) else None
