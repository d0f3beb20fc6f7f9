"""Sends this thread's calls of modules to a handler, and leaves the modules themselves alone."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from bridge.internals import COMPILED_CALL

Handler = Callable[..., Any]


class _Diversion(threading.local):
    """Stands where `Module.compile` would put its function, which takes precedence."""

    handler: Handler | None = None

    def __get__(self, module: nn.Module | None, owner: type) -> Handler | None:

        return (
            functools.partial(self.handler, module) if self.handler and module is not None else None
        )


_diversion, _lock, _users = _Diversion(), threading.Lock(), 0


@contextmanager
def calls_of_modules(handler: Handler | None) -> Iterator[None]:
    """Inside, ``module(*args)`` is ``handler(module, *args)``; or with None, what it always is."""
    outer, _diversion.handler = _diversion.handler, handler
    _count_users(1)
    try:
        yield
    finally:
        _diversion.handler = outer
        _count_users(-1)


def _count_users(change: int) -> None:
    """torch's class is as it was whenever no thread diverts."""
    global _users
    with _lock:
        _users += change
        if _users == (change > 0):
            setattr(nn.Module, COMPILED_CALL, _diversion if _users else None)
