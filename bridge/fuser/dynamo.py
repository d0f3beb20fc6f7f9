"""Dynamo as a tracer: a call becomes one graph, the code around it, and guards.

Nothing here goes through Dynamo's frame hook, so its caches, their limits and the user's settings
play no part. All of the compiler's private names are here and in `guards.py`.
"""

import builtins
import contextlib
import random
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch._dynamo import config, convert_frame, exc, guards, pgo, utils
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import set_torch_function_mode_stack
from torch._guards import Guard, TracingContext
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from .calls import pure_name
from .errors import CaptureError
from .guards import Call, Guards, code_of, without_dispatch_modes
from .snapshot import Watch

__all__ = ["TRACED_TENSORS", "Captured", "Tracer", "without_dispatch_modes"]

TRACED_TENSORS = frozenset({FakeTensor, FunctionalTensor})

# Dynamo's defaults give up some guards for speed, and change what some Python does.
_SETTINGS = {
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "skip_guards_on_constant_func_defaults": False,
    "use_recursive_dict_tags_for_guards": False,
    "assume_dunder_attributes_remain_unchanged": False,
    "guard_nn_modules": True,
    "replay_side_effects": True,
    "rewrite_assert_with_torch_assert": False,
    "use_numpy_random_stream": True,
    "enable_dynamo_decompositions": False,
    "reorderable_logging_functions": set(),
    "ignore_logging_functions": set(),
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": True,
    "specialize_float": False,
    "specialize_int": False,
    "allow_unspec_int_on_nn_module": True,
    "allow_rnn": True,
    "record_runtime_overhead": False,
}
# No float that these take decides the shape of their result.
_ANY_FLOAT_WILL_DO = frozenset(
    {"leaky_relu", "elu", "celu", "hardtanh", "softplus", "batch_norm", "instance_norm"}
    | {"group_norm", "layer_norm", "rms_norm", "dropout", "dropout1d", "dropout2d", "dropout3d"}
)
_AMBIENT_GUARDS = ("GLOBAL_STATE", "GRAD_MODE", "TORCH_FUNCTION_STATE", "DEFAULT_DEVICE")
_TRACERS = ("torch.fx.", "torch._export.")
_CACHED = re.compile(r"\b(\w+)(?:'\])?\.__wrapped__")

_thread = threading.local()


class Captured(NamedTuple):
    """A traced call.

    Attributes:
        graph: its tensor operations, if it has any.
        code: every function that was traced into it.
        cached: the names of those under `functools.cache`, which Dynamo traces straight through.
        link: given what runs the graph, returns the function that stands for ``_call``. It
            gathers the graph's inputs, and then builds the result and makes the side effects.
    """

    graph: fx.GraphModule | None
    code: Sequence[CodeType]
    cached: set[str]
    link: Callable[[Any], Callable[..., Any]]
    guards: Guards


class Tracer:
    """Captures the calls of one function. A size or a number that changes becomes a symbol."""

    def __init__(self) -> None:
        self._history: dict[Any, Any] = {}
        self._watch = Watch()

    def capture(self, call: Call, nested: bool = False) -> Captured:
        """Trace `call`, changing nothing. Raises `CaptureError` unless it is one graph.

        A `nested` capture serves another trace, which itself guards the arguments and the modes.
        """
        try:
            return self._capture(call, nested, free_batch=not nested)
        except CaptureError as error:
            if nested or not error.raised:
                raise
        # Some of torch's functions fail on a symbol, as 2.11's weighted cross-entropy does.
        history, self._history = self._history, {}
        try:
            return self._capture(call, nested, free_batch=False)
        finally:
            self._history = history

    def rehearse(self, call: Call) -> None:
        """Trace `call` as far as it goes, for the functions that run while Dynamo traces."""
        with self._tracing(None), contextlib.suppress(Exception), _function_modes_handed_over():
            convert_frame.fullgraph_capture(FunctionType(_call.__code__, _scope()), tuple(call))

    def _capture(self, call: Call, nested: bool, free_batch: bool) -> Captured:
        scope = _scope()
        frame = FunctionType(_call.__code__, scope)
        with self._tracing(call if free_batch else None):
            try:
                with _function_modes_handed_over():
                    output = convert_frame.fullgraph_capture(frame, tuple(call))
                traced, backend = output.graph_capture_output, output.backend_input
                graph = backend.graph_module if backend else None
                methods = _methods_traced(call, graph, traced.traced_code)
                checks = Guards(
                    methods,
                    self._watch,
                    frame.__code__,
                    traced.output_graph,
                    guard_filter_fn=_state if nested else None,
                )
            except Exception as error:
                raise _explained(error) from None
        name, bytecode = backend.backend_id if backend else "", traced.bytecode
        scope.pop(name, None)
        return Captured(
            graph,
            traced.traced_code,
            {name for guard in traced.output_graph.guards for name in _CACHED.findall(guard.name)},
            lambda run: FunctionType(bytecode, {**scope, name: run}),
            checks,
        )

    @contextlib.contextmanager
    def _tracing(self, call: Call | None) -> Iterator[None]:
        settings = {name: value for name, value in _SETTINGS.items() if hasattr(config, name)}
        # Dynamo saves the random state, which it may not while the current stream is captured.
        stream = torch.cuda.default_stream() if torch.cuda.is_initialized() else None
        with (
            convert_frame.compile_lock,
            config.patch(settings),
            without_dispatch_modes(),
            torch.cuda.stream(stream) if stream else contextlib.nullcontext(),
            utils.get_metrics_context(),
            utils.dynamo_timed("fullgraph_capture"),
        ):
            history, was_tracing = pgo.get_code_state(), is_tracing()
            users, drawn = dict(history), random.getstate()
            history.clear()
            history.update(self._history)
            if call:
                _free_batch_size(history[pgo.CodeId.make(_call.__code__)], call)
            _thread.tracing = True
            try:
                yield
            finally:
                _thread.tracing, self._history = was_tracing, dict(history)
                history.clear()
                history.update(users)
                random.setstate(drawn)  # From 2.14 on, the frame hook does this.


@contextlib.contextmanager
def _function_modes_handed_over() -> Iterator[None]:
    """After 2.11, Dynamo wants modes such as the default device's taken off torch's stack."""
    manager = convert_frame.torch_function_mode_stack_state_mgr
    outer, modes = manager.stack, torch.overrides._get_current_function_mode_stack()
    # Those of torch.export and make_fx are to see our graph run, and not our trace.
    set_torch_function_mode_stack([m for m in modes if not type(m).__module__.startswith(_TRACERS)])
    try:
        with manager if torch.__version__ >= "2.12" else contextlib.nullcontext():
            yield
    finally:
        manager.stack = outer
        set_torch_function_mode_stack(modes)


def _scope() -> dict[str, Any]:
    return {"__builtins__": builtins, "_begin": _begin}


def _call(function: Callable[..., Any], bound: Any, args: Any, kwargs: Any) -> Any:
    _begin()
    return function(*bound, *args, **kwargs)


@torch.compiler.assume_constant_result
def _begin() -> None:
    """Keep the ops of `_ANY_FLOAT_WILL_DO` from fixing a float that is annealed or computed."""
    symbols: Any = TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]
    evaluate = symbols.evaluate_sym_node

    def evaluate_unless_float(number: Any, *args: Any, **kwargs: Any) -> Any:
        node, free = utils.get_current_node(), number.expr.free_symbols
        has_float = number.pytype is float or not all(symbol.is_integer for symbol in free)
        if has_float and node is not None and pure_name(node) in _ANY_FLOAT_WILL_DO:
            return number.pytype(0.5) if number.hint is None else number.hint
        return evaluate(number, *args, **kwargs)

    symbols.evaluate_sym_node = evaluate_unless_float


def _free_batch_size(history: Any, call: Call) -> None:
    """Start with dim 0 as a symbol, so that no number that follows from it enters a kernel."""
    for group, values in (("args", enumerate(call.args)), ("kwargs", call.kwargs.items())):
        for place, value in values:
            if type(value) is Tensor and value.ndim and not value.is_nested:
                sizes = (pgo.auto_dynamic, *value.shape[1:])
                entry = pgo.FrameStateSizeEntry(scalar=pgo.auto_dynamic, size=sizes)
                history.automatic_dynamic[f"L[{group!r}][{place!r}]"] |= entry


def _methods_traced(
    call: Call, graph: fx.GraphModule | None, code: Sequence[CodeType]
) -> list[tuple[type, str]]:
    """Each class of module, with the name of each of its methods that the trace went through."""
    owners = [owner for owner in call.bound if isinstance(owner, nn.Module)]
    stacks = [node.meta.get("nn_module_stack", {}) for node in graph.graph.nodes] if graph else []
    classes = {type(module) for owner in owners for module in owner.modules()}
    classes |= {cls for stack in stacks for _, cls in stack.values() if isinstance(cls, type)}
    traced = set(code)
    return [
        (cls, name)
        for cls in classes
        for base in cls.__mro__
        for name, member in vars(base).items()
        if base is not nn.Module
        and isinstance(member, (FunctionType, property, staticmethod, classmethod))
        and code_of(getattr(member, "__func__", member)) in traced
    ]


def _state(entries: Sequence[Any]) -> list[bool]:
    return [
        not entry.orig_guard.name.startswith(("L['args']", "L['kwargs']"))
        and entry.guard_type not in _AMBIENT_GUARDS
        for entry in entries
    ]


def _explained(error: Exception) -> CaptureError:
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    if frames := getattr(error, "real_stack", None):
        last = ([frame for frame in frames if "/torch/" not in frame.filename] or frames)[-1]
        if last.filename != __file__:
            reason += f" ({last.filename.rpartition('/')[2]}:{last.lineno})"
    raised = isinstance(error, (exc.TorchRuntimeError, exc.ObservedException)) or any(
        words in reason for words in ("Observed exception", "fake tensor")
    )
    return CaptureError(reason, raised)


def is_tracing() -> bool:
    """Whether it is a `Tracer` that traces in this thread."""
    return getattr(_thread, "tracing", False)


def may_break_graph() -> bool:
    """Whether the trace in progress may end here and begin anew, as ``fullgraph`` forbids."""
    tracer = InstructionTranslator.current_tx()
    return not (is_tracing() or tracer.one_graph or tracer.export or tracer.error_on_graph_break)


def has_pending_writes(modules: Iterator[nn.Module]) -> bool:
    """Whether the code that torch.compile is tracing has assigned to any of the modules."""
    effects = InstructionTranslator.current_tx().output.side_effects
    return any(module in effects and effects.is_modified(effects[module]) for module in modules)


def guard_outer_trace(holds: Callable[[], bool]) -> None:
    """Make what torch.compile is tracing depend on `holds`."""

    def create(builder: Any, guard: Guard) -> None:
        builder.add_python_lambda_leaf_guard_to_root(["holds()"], ["holds()"], {"holds": holds})

    guards.install_guard(Guard(GlobalStateSource(), create))
