"""Names a library's classes and functions, so that they are known without importing it."""

from types import FunctionType
from typing import Any

# Libraries decorate their own methods with these packages' wrappers, such as `torch.no_grad()`.
_DECORATORS = ("torch.", "contextlib.")


def path_of(thing: Any) -> str:
    """The dotted name of a class or a function. glasflow's copy of nflows counts as nflows.

    A function goes by where its code is: ``functools.wraps`` gives a patch the original's name.
    """
    if not isinstance(thing, FunctionType):
        path = f"{getattr(thing, '__module__', '')}.{getattr(thing, '__qualname__', '')}"
    else:
        path = f"{thing.__globals__.get('__name__')}.{thing.__code__.co_qualname}"
        if path.startswith(_DECORATORS) and hasattr(thing, "__wrapped__"):
            return path_of(thing.__wrapped__)
    return path.removeprefix("glasflow.") if path.startswith("glasflow.nflows.") else path


def package_of(thing: Any) -> str:
    """The first part of `path_of`."""
    return path_of(thing).partition(".")[0]
