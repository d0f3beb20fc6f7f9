"""Divert this thread's calls of modules to a handler, leaving the modules themselves untouched."""

import builtins
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

Handler = Callable[..., Any]


class _Diversion:
    """A global function that is replaced only while some thread has a handler for it."""

    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name = owner, name
        self._lock = threading.Lock()
        self._users = 0
        self._local = threading.local()
        self.original: Handler = getattr(owner, name)

    @contextmanager
    def to(self, handler: Handler | None) -> Iterator[None]:
        """Send this thread's calls to `handler`, or with None to the original function."""
        outer = getattr(self._local, "handler", None)
        with self._lock:
            if self._users == 0:
                self._install()
            self._users += 1
        self._local.handler = handler
        try:
            yield
        finally:
            self._local.handler = outer
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    setattr(self._owner, self._name, self.original)

    def _install(self) -> None:
        original = self.original = getattr(self._owner, self._name)
        local = self._local

        def dispatch(*args: Any, **kwargs: Any) -> Any:
            return (getattr(local, "handler", None) or original)(*args, **kwargs)

        setattr(self._owner, self._name, dispatch)


module_calls = _Diversion(nn.Module, "__call__")
isinstance_calls = _Diversion(builtins, "isinstance")
print_calls = _Diversion(builtins, "print")

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
GLOBAL_HOOK_TABLES = tuple(getattr(nn.modules.module, f"_global{name}") for name in HOOK_TABLES)


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` runs more than its ``forward``."""
    return any(getattr(module, name) for name in HOOK_TABLES) or any(GLOBAL_HOOK_TABLES)
