"""Trace a module's forward into a torch.fx graph that does exactly what the forward does.

Plain symbolic tracing ignores ``with`` blocks, turns ``+=`` into ``+``, bakes in random tensors
and answers ``isinstance(x, Tensor)`` with False. This tracer records each of those rightly or
gives up. Shapes stay symbolic, unless the forward branches on one: then it is traced again with
real shapes, and that trace serves those shapes only.
"""

import operator
import random
import sys
import threading
from collections.abc import Callable, Sequence
from types import FrameType, FunctionType
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from .calls import is_static, name_of, written_by
from .errors import UntraceableError
from .foresight import Foresight
from .intercept import has_hooks, isinstance_calls, module_calls, print_calls
from .layers import is_opaque, trace_forward
from .reach import is_library
from .signature import flatten, is_constant
from .stand_in import UNRECORDABLE, StandIn
from .watch import Watch

# Two threads must not undo each other's trial runs.
_tracing = threading.RLock()
_thread = threading.local()


class NeedsShapesError(UntraceableError):
    """The forward can be traced only with real inputs at hand."""


class _Stop(BaseException):
    """Ends a trace. It is no Exception, so that the forward's own handlers let it through."""


class Capture(NamedTuple):
    """A traced forward.

    Attributes:
        graph: one placeholder for each tensor argument; its output is the list of result leaves.
        result: how those leaves nest.
        specialized: it holds only for tensors of the shapes, dtypes and layouts that it saw.
    """

    graph: fx.Graph
    result: pytree.TreeSpec
    specialized: bool


def ambient_state() -> tuple[Any, ...]:
    """The settings that a ``with`` block in a forward could change, which a graph cannot hold."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        autocast_state(),
        torch._C._get_cudnn_enabled(),
        torch._C._get_cudnn_benchmark(),
        torch._C._get_cudnn_deterministic(),
        torch._C._get_fp32_precision_getter("cuda", "conv"),
        torch._C._get_fp32_precision_getter("cuda", "matmul"),
        torch._C._get_flash_sdp_enabled(),
        torch._C._get_mem_efficient_sdp_enabled(),
        torch._C._get_math_sdp_enabled(),
        torch._C._autograd._top_saved_tensors_default_hooks(False),
        torch.cuda.current_stream() if torch.cuda.is_initialized() else None,
    )


def autocast_state() -> tuple[torch.dtype | None, ...]:
    """The autocast dtype of each device type, or nothing while autocast is off."""
    if not torch._C._is_any_autocast_enabled():
        return ()
    return tuple(
        torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        for kind in ("cuda", "cpu")
    )


def is_tracing() -> bool:
    """Whether this thread is in a forward that is being traced."""
    return getattr(_thread, "tracing", False)


def capture(
    module: nn.Module,
    leaves: Sequence[Any],
    arguments: pytree.TreeSpec,
    watch: Watch,
    real: bool = True,
) -> Capture:
    """Trace ``module.forward`` on the flattened ``(args, kwargs)``, changing nothing.

    With ``real=False`` the tensors among `leaves` only mark the places of tensors.

    Raises:
        UntraceableError: with the reason, if no graph can stand for the forward.
    """
    if watch.obstacles and (None in watch.obstacles or sys.getprofile()):
        raise UntraceableError(watch.obstacles.get(None) or next(iter(watch.obstacles.values())))
    with _tracing:
        try:
            return _Tracer(module, watch, specialized=False).run(leaves, arguments)
        except NeedsShapesError:
            if not real:
                raise
        return _Tracer(module, watch, specialized=True).run(leaves, arguments)


class _Recorder(TorchFunctionMode):
    """Records calls that have no stand-in among their arguments too, such as ``torch.randn``."""

    def __init__(self, tracer: "_Tracer") -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.device:
            return func(*args, **kwargs)
        if func is torch._C._set_grad_enabled:
            return self.tracer.set_grad_mode(*args)
        name = getattr(func, "__name__", "")
        is_attribute = name == "__get__"
        if is_attribute:
            name = getattr(func.__self__, "__name__", "")
        if name in UNRECORDABLE:
            self.tracer.give_up(f"it uses {name} of a tensor")
        if is_attribute:
            return self.tracer.create_proxy("call_function", getattr, (args[0], name), {})
        if name in ("__len__", "__iter__"):
            return getattr(StandIn(self.tracer.node_of(args[0]), self.tracer), name)()
        if name and getattr(Tensor, name, None) is func:
            result = self.tracer.create_proxy("call_method", name, args, kwargs)
        else:
            result = self.tracer.create_proxy("call_function", func, args, kwargs)
        # `self.count += 1` then assigns the buffer to itself, as it does in eager mode.
        in_place = type(result) is StandIn and written_by(result.node) is not None
        return args[0] if in_place and args and type(args[0]) is not StandIn else result


class _Tracer(fx.proxy.GraphAppendingTracer):
    def __init__(self, root: nn.Module, watch: Watch, specialized: bool) -> None:
        super().__init__(fx.Graph())
        self.active = False
        self._root, self._watch, self._specialized = root, watch, specialized
        self._paths = {id(module): path for path, module in root.named_modules()}
        self._owned = {id(t): name for name, t in (*root.named_parameters(), *root.named_buffers())}
        self._stack = [root]
        self._attributes: dict[int, fx.Node] = {}
        self._foresight = Foresight(self.graph)
        self._failure: UntraceableError | None = None
        self._ambient = ambient_state()

    def run(self, leaves: Sequence[Any], arguments: pytree.TreeSpec) -> Capture:
        given = [self._placeholder(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        args, kwargs = pytree.tree_unflatten(given, arguments)
        result = self._trial_run(args, kwargs)
        after, nesting = flatten((args, kwargs))
        if nesting != arguments or any(map(operator.is_not, after, given)):
            raise UntraceableError("it changes a list or dict that it is given")
        results, nesting = flatten(result)
        for leaf in results:
            if not isinstance(leaf, (StandIn, Tensor)) and not is_constant(leaf):
                raise UntraceableError(f"it returns a {type(leaf).__name__}")
        try:
            self.graph.output(self._argument(results))
        except _Stop:
            raise UntraceableError("it returns a tensor that torch did not compute") from None
        self._check_hooks_cannot_interfere()
        for node in reversed(self.graph.nodes):
            if not node.users and name_of(node) == "getitem":
                self.graph.erase_node(node)
        return Capture(self.graph, nesting, self._specialized)

    def _trial_run(self, args: Any, kwargs: Any) -> Any:
        python_seed, numpy_seed = random.getstate(), np.random.get_state()
        torch_seed, ambient = torch.get_rng_state(), self._ambient
        result = None
        try:
            with (
                module_calls.to(self._call_module),
                isinstance_calls.to(self._isinstance),
                print_calls.to(lambda *args, **kwargs: self.give_up("it prints")),
                _Recorder(self),
            ):
                self.active = _thread.tracing = True
                if self._watch.obstacles:
                    sys.setprofile(self._check_obstacles)
                result = trace_forward(self._root, self._record, *args, **kwargs)
        except _Stop:
            pass
        except Exception as error:
            # A function that cannot take a symbolic size may well take a real one.
            kind = UntraceableError if self._specialized else NeedsShapesError
            self._failure = self._failure or kind(f"{type(error).__name__}: {error}")
        finally:
            if self._watch.obstacles:
                sys.setprofile(None)
            self.active = _thread.tracing = False
            if not self._watch.unchanged():
                self._watch.restore()
                self._failure = UntraceableError("it assigns to attributes or other Python state")
            if ambient_state() != ambient:
                torch.set_grad_enabled(ambient[0])
                self._failure = UntraceableError("it changes a setting of torch")
        drew = random.getstate() != python_seed or not torch.get_rng_state().equal(torch_seed)
        if drew or not all(map(np.array_equal, np.random.get_state(), numpy_seed)):
            random.setstate(python_seed)
            np.random.set_state(numpy_seed)
            torch.set_rng_state(torch_seed)
            raise UntraceableError("it seeds or draws random numbers outside torch's operations")
        if self._failure:
            # A new error, since one that we hold would keep the inputs alive in a cycle.
            raise type(self._failure)(*self._failure.args)
        return result

    def _check_obstacles(self, frame: FrameType, event: str, _: Any) -> None:
        """Stop before a function runs that could reach something unwatchable."""
        if event == "call" and not is_library(frame.f_globals.get("__name__")):
            for key, reason in self._watch.obstacles.items():
                if key is frame.f_code or key in frame.f_code.co_names:
                    self.give_up(reason)

    def _check_hooks_cannot_interfere(self) -> None:
        calls = [node.meta["module"] for node in self.graph.nodes if node.op == "call_module"]
        if any(map(has_hooks, calls)) and self._attributes.keys() - self._owned.keys():
            raise UntraceableError("it reads a tensor that a hook may replace")
        users = [module for module in calls if not type(module).__module__.startswith("torch.")]
        if users and self._watch.tests_identity:
            raise UntraceableError("it may test for None what a module with a hook returns")

    # What stand-ins ask

    def give_up(self, reason: str, kind: type[UntraceableError] = UntraceableError) -> NoReturn:
        """End the trace, naming the submodule that was running."""
        path = self._paths.get(id(self._stack[-1]))
        self._failure = self._failure or kind(f"{reason} (in {path})" if path else reason)
        raise _Stop

    def require_tensor(self, value: StandIn) -> None:
        """A symbolic size cannot answer for itself: start again with real ones."""
        if value.node.meta.get("static"):
            self.give_up("it branches on a shape", NeedsShapesError)

    def example(self, value: StandIn) -> Any:
        """A value with the type, shape, dtype and device of the real one."""
        if not self._specialized:
            self.give_up("it branches on a shape", NeedsShapesError)
        return self._evaluate(value.node)

    def create_proxy(  # type: ignore[override]
        self, kind: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if not self.active:
            raise RuntimeError("the forward kept a tensor's stand-in from the trace by fuse()")
        with isinstance_calls.to(None), torch._C.DisableTorchFunction():
            if ambient_state() != self._ambient:
                self.give_up("it uses autocast, checkpointing, an autograd.Function or the like")
            node = self.graph.create_node(kind, target, *self._argument((args, kwargs)))
            node.meta["scope"] = self._paths.get(id(self._stack[-1]), "")
            node.meta["layer"] = type(self._stack[-1])
            node.meta["static"] = is_static(node)
            if name_of(node) in ("dtype", "layout") and self._watch.tests_identity:
                self.example(StandIn(node, self))
            if not (self._specialized and node.meta["static"]):
                return StandIn(node, self)
            value = self._evaluate(node)
            self.graph.erase_node(node)
            return value

    def set_grad_mode(self, enabled: bool) -> None:
        """Record the start or the end of a ``no_grad`` block."""
        if enabled != torch.is_grad_enabled() and self._failure is None:
            self._record(torch._C._set_grad_enabled, enabled)
            self._ambient = (enabled, *self._ambient[1:])
        torch._C._set_grad_enabled(enabled)

    def node_of(self, tensor: Tensor) -> fx.Node:
        """The node of a parameter, a buffer or another tensor that the module can reach."""
        if id(tensor) not in self._watch.tensors:
            self.give_up("it uses a tensor that is neither the module's nor computed by torch")
        if id(tensor) not in self._attributes:
            node = self.graph.create_node("get_attr", self._owned.get(id(tensor), "constant"))
            self._attributes[id(tensor)] = node
            node.meta["value"] = self._foresight.real[node] = tensor
        return self._attributes[id(tensor)]

    # Diverted calls

    def _record(self, function: Callable[..., Any], *args: Any) -> Any:
        return self.create_proxy("call_function", function, args, {})

    def _call_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if has_hooks(module) or is_opaque(module):
            path = self._paths.get(id(module), type(module).__name__)
            result = self.create_proxy("call_module", path, args, kwargs)
            result.node.meta["module"] = module
            if any(isinstance(value, (list, dict)) for value in (*args, *kwargs.values())):
                self.give_up(f"it gives a list or dict to {path}, which runs in torch")
            return result
        self._stack.append(module)
        try:
            return trace_forward(module, self._record, *args, **kwargs)
        finally:
            self._stack.pop()

    def _isinstance(self, value: Any, types: Any) -> bool:
        if type(value) is StandIn:
            caller = sys._getframe(2)
            home = caller.f_globals.get("__name__", "")
            is_ours = home.startswith(("torch.", f"{__package__}."))
            if not is_ours or caller.f_code.co_name == "is_tensor":
                known = value.node.op == "placeholder" and not self._specialized
                return issubclass(Tensor, types) if known else self._is_a(value, types)
        return isinstance_calls.original(value, types)

    def _is_a(self, value: StandIn, types: Any) -> bool:
        return isinstance_calls.original(self.example(value), types)

    # Building the graph

    def _placeholder(self, tensor: Tensor) -> StandIn:
        node = self.graph.placeholder(f"input{len(self._foresight.real)}")
        self._foresight.real[node] = tensor
        return StandIn(node, self)

    def _argument(self, value: Any) -> Any:
        def convert(leaf: Any) -> Any:
            if type(leaf) is StandIn:
                return leaf.node
            if isinstance(leaf, FunctionType):  # Its closure may hold stand-ins.
                self.give_up("it hands a function to an operation that runs in torch")
            if isinstance(leaf, np.generic):
                return leaf.item()
            return self.node_of(leaf) if isinstance(leaf, Tensor) else leaf

        return map_aggregate(value, convert)

    def _evaluate(self, wanted: fx.Node) -> Any:
        with module_calls.to(None), isinstance_calls.to(None), torch._C.DisableTorchFunction():
            try:
                return self._foresight.value(wanted)
            except Exception as error:  # The forward's own handlers must not take it for theirs.
                self.give_up(str(error).partition("\n")[0] or type(error).__name__)
