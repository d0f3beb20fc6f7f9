"""Call a module through a trace that is still true of it, or else child by child."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from bridge.internals import needs_formula, saved_tensor_hooks

from .calls import label_of
from .capture import NeedsShapesError, autocast_state, capture
from .errors import UntraceableError
from .intercept import has_hooks, module_calls
from .layers import is_opaque
from .planner import Numbers, refusal
from .program import Program, refuse
from .signature import flatten, is_constant, signature
from .steps import Observer, Step
from .watch import Watch

# Enough for training and evaluation, with and without gradients, at several shapes.
_MAX_TRACES = 32


@dataclass
class Trace:
    """The outcome of tracing, and the conditions under which it holds.

    Attributes:
        call: the arguments' nesting and constants, the grad mode and autocast.
        watch: the module's Python state; None if any state will do.
        hooked: the names of the submodules that have hooks.
        program: None if the module runs child by child, for `reason`.
        result: how the program's outputs nest; None for a lone value.
        shapes: the signatures of all tensors, if the forward branched on a shape.
    """

    call: Hashable
    watch: Watch | None
    hooked: list[str]
    program: Program | None = None
    result: pytree.TreeSpec | None = None
    shapes: list[Hashable] | None = None
    reason: str = ""

    def holds(self, call: Hashable, tensors: Sequence[Tensor]) -> bool:
        """Whether this trace may serve a call."""
        if self.call != call:
            return False
        if self.program and self.shapes and self.shapes != _shapes(tensors, self.program):
            return False
        return self.watch is None or self.watch.unchanged()


def _shapes(tensors: Sequence[Tensor], program: Program) -> list[Hashable]:
    return [(signature(t), t.requires_grad) for t in (*tensors, *program.attributes)]


class Runner:
    """Runs one module fused.

    Args:
        root: the runner of the module that was given to `fuse`, if this is one of its children.
            A child's in-place writes must reach its parent, so only the root protects its inputs.
    """

    # Code that torch.compile traces can hand over a string, but not an object.
    by_id: ClassVar["WeakValueDictionary[str, Runner]"] = WeakValueDictionary()

    def __init__(
        self, module: nn.Module, strict: bool, tune: bool, root: "Runner | None" = None
    ) -> None:
        self.module, self.strict, self.tune = module, strict, tune
        self.observe: Observer | None = None
        self.compiled: list[object] = []  # What torch.compile's graphs of this module refer to.
        self.id = hex(id(self))
        Runner.by_id[self.id] = self
        self._parent = root
        self._traces: list[Trace] = []
        self._numbers: Numbers = {}
        self._children: dict[int, Runner] = {}

    @property
    def _root(self) -> "Runner":
        return self._parent or self

    def forget(self) -> None:
        """Drop the traces, and with them the tensors that they hold."""
        self._traces, self._children = [], {}

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if needs_formula():
            return self._in_torch(args, kwargs)
        trace, tensors = self.find(args, kwargs)
        program = trace.program
        if program is None:
            self.report(trace.reason)
            try:
                result = self._root.by_children(self.module, *args, **kwargs)
            except BaseException:
                # Tracing may have failed only because this input is bad.
                self._traces = [other for other in self._traces if other is not trace]
                raise
        else:
            leaves = program.run([*tensors, *program.attributes], self._root.observe)
            result = pytree.tree_unflatten(leaves, trace.result) if trace.result else leaves[0]
        ran_python = program is None or program.calls_modules
        if ran_python and trace.watch and not trace.watch.unchanged():
            self._stop_tracing(trace, self._trace(trace.call, args, kwargs, tensors))
        return result

    def _stop_tracing(self, trace: Trace, now: Trace) -> None:
        """The call itself changed what the forward can read, so no trace would serve twice."""
        if trace.hooked != now.hooked:  # Unless it was a hook for one call, as a lazy layer's is.
            return
        was_stale = trace.program and not (now.program and now.program.text == trace.program.text)
        trace.reason = trace.reason or "a hook changes Python state that the forward can reach"
        trace.watch = trace.program = None
        if was_stale:
            raise RuntimeError(
                f"a hook changed an attribute that {type(self.module).__name__}.forward reads, "
                "after fuse() had read it. Later calls are fused child by child, and are right."
            )

    def _in_torch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.strict:
            raise refuse(["everything, under torch.func, forward-mode AD or torch.jit.trace"])
        with module_calls.to(None):
            return self.module(*args, **kwargs)

    def report(self, reason: str) -> None:
        """Say, or under `strict` raise, that the module's own forward stays in torch."""
        label = type(self.module).__name__
        if self.strict:
            raise refuse([f"the forward of {label}: {reason}"])
        if observe := self._root.observe:
            consequence = "; its children are fused one by one" if self.module._modules else ""
            observe(Step(self.module, (), (), f"the forward of {label}", reason + consequence), ())

    def find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Trace, Sequence[Tensor]]:
        """The trace for these arguments, made now if need be, and the tensors among them."""
        tensors: Sequence[Tensor] = args
        arguments: Hashable = len(args)
        if kwargs or not all(type(arg) is Tensor for arg in args):
            leaves, nesting = flatten((args, kwargs))
            tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
            if kwargs or len(tensors) != len(args) or not all(map(torch.is_tensor, args)):
                arguments = (
                    nesting,
                    *(repr(v) if is_constant(v) else torch.is_tensor(v) for v in leaves),
                )
        call = arguments, torch.is_grad_enabled(), autocast_state()
        traces = self._traces
        for trace in traces:
            if trace.holds(call, tensors):
                if trace is not traces[0]:
                    self._traces = [trace, *(other for other in traces if other is not trace)]
                return trace, tensors
        trace = self._trace(call, args, kwargs, tensors)
        # A trace of tensors that the module no longer has would only keep them in memory.
        assert trace.watch is not None
        owned = trace.watch.tensors.keys()
        kept = [old for old in traces if not old.watch or old.watch.tensors.keys() == owned]
        self._traces = [trace, *kept][:_MAX_TRACES]
        return trace, tensors

    def _trace(self, call: Hashable, args: Any, kwargs: Any, tensors: Sequence[Tensor]) -> Trace:
        watch = Watch(self.module)
        hooked = [name for name, module in self.module.named_modules() if has_hooks(module)]
        leaves, nesting = flatten((args, kwargs))
        try:
            self._check_traceable(leaves)
            graph, result, specialized = capture(self.module, leaves, nesting, watch)
        except UntraceableError as error:
            return Trace(call, watch, hooked, reason=str(error))
        program = Program(
            graph,
            strict=self.strict,
            protect_inputs=self._root is self,
            numbers=self._numbers,
            tune=self.tune,
            call_module=self._root.by_children,
        )
        shapes = _shapes(tensors, program) if specialized else None
        return Trace(call, watch, hooked, program, None if result.is_leaf() else result, shapes)

    def _check_traceable(self, leaves: Sequence[Any]) -> None:
        if has_hooks(self.module):
            raise UntraceableError("it has a hook")
        if is_opaque(self.module):
            raise UntraceableError("it has no kernel")
        if any(
            "__call__" in vars(cls) for cls in type(self.module).__mro__ if cls is not nn.Module
        ):
            raise UntraceableError("it defines __call__")
        for leaf in leaves:
            if not isinstance(leaf, Tensor) and not is_constant(leaf):
                raise UntraceableError(f"it takes a {type(leaf).__name__}")

    def check_strict(self) -> None:
        """Raise now for what would stay in torch on any input. The rest is found at the call."""
        parameters = inspect.signature(self.module.forward).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        required = [p for p in named if p.default is p.empty]
        if not required or any(p.kind is not p.POSITIONAL_OR_KEYWORD for p in required):
            return
        leaves, nesting = flatten((tuple(torch.empty(0) for _ in required), {}))
        try:
            self._check_traceable(leaves)
            graph = capture(self.module, leaves, nesting, Watch(self.module), real=False).graph
        except NeedsShapesError:
            return
        except UntraceableError as error:
            # Further arguments need not be tensors, so they may be what the trace failed on.
            return self.report(str(error)) if len(required) == 1 else None
        nodes = Program(graph, strict=True, protect_inputs=True, numbers={}).nodes
        reached = {nodes[0]}
        for node in nodes:
            if len(required) == 1 or reached.intersection(node.all_input_nodes):
                reached.add(node)
        unfused = [f"{label_of(n)}: {why}" for n in nodes if n in reached and (why := refusal(n))]
        if unfused:
            raise refuse(unfused)

    def by_children(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Run the module's own Python, with each child that it calls fused by itself."""
        hooks = saved_tensor_hooks()

        def call_child(child: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # A checkpoint runs its part again in backward, unfused: it must save the same tensors.
            runner = self._child(child) if saved_tensor_hooks() == hooks else None
            if runner is None or child is module:
                return module_calls.original(child, *args, **kwargs)
            return runner(args, kwargs)

        handler: Callable[..., Any] | None = call_child
        if is_opaque(module) or not module._modules:
            handler = None
        with module_calls.to(handler):
            return module(*args, **kwargs)

    def _child(self, module: nn.Module) -> "Runner | None":
        if id(module) not in self._children:
            members = {id(member) for member in self.module.modules()}
            if id(module) not in members or type(module).__call__ is not nn.Module.__call__:
                return None
            self._children = {key: child for key, child in self._children.items() if key in members}
            self._children[id(module)] = Runner(module, strict=False, tune=self.tune, root=self)
        return self._children[id(module)]
