"""Runs a call through a capture whose guards hold, or else as it is written, child by child."""

import re
import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn

from bridge.internals import is_traced, module_call, needs_formula, saved_tensor_hooks

from .children import calls_of_modules
from .compiled import Options, compile_graph
from .convs.tuning import Budget
from .dynamo import Captured, Tracer
from .errors import CaptureError, refuse
from .explain import report
from .guards import Call, Guards, module_of
from .obstacles import hook_in, obstacle_in
from .planner import Numbers

# Enough for training and evaluation, with and without gradients, at several ranks and dtypes.
_MOST_CAPTURES = 32
# If one guard fails in this many calls in a row, the next capture would not serve twice either.
_MOST_MISSES = 8


class Capture(NamedTuple):
    """A function that stands for a call while the guards hold."""

    guards: Guards
    run: Callable[..., Any]


class Runner:
    """The captures of one module, method or function. It holds none of them."""

    def __init__(self, options: Options, family: "Family") -> None:
        self.options, self._family = options, family
        self._tracer, self._capturing = Tracer(), threading.RLock()
        self._captures: list[Capture] = []
        self._failures: dict[Hashable, str] = {}
        self._misses: list[str] = []
        self._numbers: Numbers = {}

    def __call__(self, call: Call) -> Any:
        if needs_formula():
            reason = "it runs under torch.func, forward-mode AD or torch.jit.trace"
            self.fall_back(call, reason, "")
            return _plainly(call)
        try:
            capture = self._find(call)
        except CaptureError as error:
            failure = CaptureError(str(error), error.raised)  # Without the frames of the trace.
        else:
            return capture.run(*call)
        consequence = "; the modules that it calls are fused one by one"
        if not failure.raised:
            self.fall_back(call, str(failure), consequence)
            return self._family.as_written(call)
        result = self._family.as_written(call)
        self._failures[_kind_of(call)] = str(failure)
        self.fall_back(call, str(failure), consequence)
        return result

    def fall_back(self, call: Call, reason: str, consequence: str) -> None:
        """Say, or under `strict` raise, that the call's own operations stay in torch."""
        label = label_of(call)
        if report.lines is not None:
            report.in_torch(label, reason + consequence)
        elif self.options.strict:
            raise refuse([f"{label}: {reason}"])
        elif (cause := re.sub(r"its submodule \S+|^it\b", "", reason)) not in self._family.warned:
            self._family.warned.add(cause)
            warnings.warn(f"fuse: {label} runs in eager torch: {reason}{consequence}", stacklevel=2)

    def trace(self, call: Call, nested: bool = False) -> tuple[Captured, Callable[..., Any] | None]:
        """A new capture, and the function of its graph. Raises `CaptureError`."""
        captured = (Tracer() if nested else self._tracer).capture(call, nested)
        if captured.graph is None:
            return captured, None
        if obstacle := obstacle_in(captured.graph, captured.code, captured.cached):
            raise CaptureError(obstacle)
        options = self.options._replace(graphs=False) if nested else self.options
        return captured, compile_graph(captured.graph, options, self._numbers, self._family.budget)

    def _find(self, call: Call) -> Capture:
        if torch.compiler.is_exporting() or is_traced():  # The tensors are fake, and come once.
            check_hooks(call)
            captured, graph = self.trace(call, nested=True)
            return Capture(captured.guards, captured.link(graph))
        captures = self._captures
        for capture in captures:
            if capture.guards.hold(call):
                if capture is not captures[0]:
                    self._captures = [capture, *(c for c in captures if c is not capture)]
                self._misses = []
                return capture
        check_hooks(call)
        with self._capturing:
            return self._capture(call) if captures is self._captures else self._find(call)

    def _capture(self, call: Call) -> Capture:
        kind = _kind_of(call)
        if self._captures and kind not in self._failures and not self.options.strict:
            failed = self._captures[0].guards.failure(call)
            same = re.sub(r"[\d.]+", "", failed)
            self._misses = [*(miss for miss in self._misses if miss == same), same]
            if len(self._misses) >= _MOST_MISSES:
                self._failures[kind] = f"what it reads changes in every call ({failed})"
        if kind in self._failures:
            raise CaptureError(self._failures[kind])
        try:
            captured, graph = self.trace(call)
        except CaptureError as error:
            if not error.raised:
                self._failures[kind] = str(error)
            raise
        capture = Capture(captured.guards, captured.link(graph))
        self._captures = [capture, *self._captures][:_MOST_CAPTURES]
        return capture


class Family:
    """What the runners of one fused object share: those of its children, and their warnings."""

    def __init__(self, options: Options) -> None:
        self.warned: set[str] = set()
        self.budget = Budget()
        self._options = options._replace(strict=False)
        self._children: WeakKeyDictionary[nn.Module, Runner] = WeakKeyDictionary()

    def as_written(self, call: Call) -> Any:
        """Run the call's own Python, with each module that it calls fused by itself."""
        hooks, owner = saved_tensor_hooks(), module_of(call)

        def call_child(child: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            runner = self._children.get(child)
            if runner is None:
                runner = self._children[child] = Runner(self._options, self)
                # A module that is made anew in each call is not worth a capture.
                if owner is None or not any(child is member for member in owner.modules()):
                    runner = None
            # A checkpoint runs its part again in backward, unfused: it must save the same tensors.
            if runner is None or child is owner or saved_tensor_hooks() != hooks:
                return module_call(child, *args, **kwargs)
            has_own_call = type(child).__call__ is not nn.Module.__call__  # It has run by now.
            call = Call(module_call if has_own_call else call_module, (child,), args, kwargs)
            with calls_of_modules(None):
                return runner(call)

        with calls_of_modules(call_child):
            return _plainly(call)


def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The function of a `Call` of a module as a whole, with its hooks."""
    return module(*args, **kwargs)


def _plainly(call: Call) -> Any:
    return call.function(*call.bound, *call.args, **call.kwargs)


def _is_whole(call: Call) -> bool:
    return call.function in (call_module, module_call)


def label_of(call: Call) -> str:
    name = getattr(call.function, "__name__", type(call.function).__name__)
    if not call.bound:
        return name
    return f"the {'forward' if _is_whole(call) else name} of {type(call.bound[0]).__name__}"


def check_hooks(call: Call) -> None:
    """Raise `CaptureError` if the call may run a hook."""
    module = module_of(call)
    if module is not None and (reason := hook_in(module, _is_whole(call))):
        raise CaptureError(reason)


def _kind_of(call: Call) -> tuple[Any, ...]:
    """A call that cannot be captured is not tried again with arguments of the same kinds."""
    values = (*call.args, *call.kwargs.values())
    kinds = [value if isinstance(value, bool) else type(value) for value in values]
    return torch.is_grad_enabled(), getattr(module_of(call), "training", None), *call.kwargs, *kinds
