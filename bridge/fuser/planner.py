"""Turn a run of graph nodes into steps, for the shapes, layouts and dtypes at hand.

A segment goes from some node up to the first whose result cannot be foreseen. That node runs in
torch, on tensors laid out as in eager mode, and the next segment is planned from what it gave.
"""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from .calls import (
    MODE_CHANGES,
    first_operand,
    function_of,
    is_number,
    label_of,
    name_of,
    pure_name,
    written_by,
)
from .errors import UnsupportedError
from .lower.ahead import feeds_chain
from .lower.layout import dense_like
from .lower.lazy import NO_FORM, Lazy, Role, VaryingFloat, VaryingInt, floating, lazy_of
from .lower.reductions import Extremum
from .lower.saving import expose
from .lower.table import Kind, Lowering, lowering_of
from .place.placement import Placement
from .signature import is_constant, is_plain
from .steps import Step

_ANSWERS: dict[str, Callable[[Lazy], Any]] = {
    "device": lambda x: x.device,
    "is_cuda": lambda x: x.device.type == "cuda",
    "is_cpu": lambda x: x.device.type == "cpu",
    "is_meta": lambda x: x.device.type == "meta",
}
_NEED_THE_TENSOR = ("requires_grad", "get_device", "type")
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
_OTHER = object()  # Stands for a value that is neither a plain tensor nor a constant.

# The first number seen in each place of each node; None once another has been seen.
Numbers = dict[tuple[str, int | str], Any]


class Segment(NamedTuple):
    """Planned steps, and the node after them.

    Attributes:
        stop: the index of the node that ends it.
        reason: why that node runs in torch; empty if it computes nothing, and None if it
            begins the next segment instead.
        inspected: the registers whose signatures the plan depends on.
        unfused: what ``strict=True`` objects to.
        invalid: the node's arguments look wrong, so torch should have its say first.
    """

    steps: list[Step]
    stop: int
    reason: str | None
    inspected: tuple[int, ...]
    unfused: list[str]
    invalid: bool


def refusal(node: fx.Node) -> str:
    """Why the node stays in torch whatever its inputs are; empty if it need not."""
    if node.op in ("placeholder", "get_attr", "output") or node.meta.get("static"):
        return ""
    if name_of(node) in MODE_CHANGES or (node.meta.get("python") and name_of(node) != "item"):
        return ""
    if getattr(node.target, "namespace", None) in ("cupy_kernels", "bridge"):
        return ""  # It launches kernels by itself.
    lowering = lowering_of(node)
    if lowering is None or lowering.kind is Kind.TORCH:
        is_given = name_of(node) == "item" and is_number(node.all_input_nodes[0])
        return "" if is_given else "it has no kernel"
    if written_by(node) is None or node.meta.get("unobserved") or _counts(node):
        return ""
    is_harmless = lowering.kind is Kind.DROPOUT
    return "" if is_harmless else "it writes in place to memory that something else can see"


def _counts(node: fx.Node) -> bool:
    """Whether the node is a batch norm's ``num_batches_tracked.add_(1)``."""
    target = written_by(node)
    if pure_name(node) != "add" or node.users or node.kwargs or not isinstance(target, fx.Node):
        return False
    is_counter = target.meta.get("example", ())[:2] == (torch.int64, 0)
    return is_counter and type(node.args[1]) is int and node.args[1] == 1


def _reads_values_only(node: fx.Node) -> bool:
    """Whether no user of a ``max(dim)`` reads its indices."""
    return all(
        name_of(user) == "values" or (name_of(user) == "getitem" and user.args[1] in (0, -2))
        for user in node.users
    )


class _ConflictError(Exception):
    """The node must wait until what is planned so far has run."""


class Planner:
    """Plans one segment. Register i holds the value of ``nodes[i]``."""

    def __init__(
        self, nodes: Sequence[fx.Node], registers: Mapping[int, Any], numbers: Numbers
    ) -> None:
        self._nodes, self._registers, self._numbers = nodes, registers, numbers
        self._index = {node: index for index, node in enumerate(nodes)}
        self._values: dict[fx.Node, Any] = {}
        self._given: dict[Lazy, int] = {}
        self._inspected: list[int] = []
        self._forced: list[Lazy] = []
        self._counters: list[Lazy] = []
        # For each given value, the first that shares its storage, and so stands for it below.
        self._memory: dict[Lazy, Lazy] = {}
        self._owners: dict[torch.UntypedStorage, Lazy] = {}
        self._read: set[Lazy] = set()
        self._written: set[Lazy] = set()
        self._unfused: list[str] = []

    def plan(self, start: int) -> Segment:
        """The segment that begins at ``nodes[start]``."""
        reason, invalid = "", False
        for stop in range(start, len(self._nodes)):
            node = self._nodes[stop]
            if node.op == "output":
                break
            try:
                self._values[node] = self._lower(node)
            except _ConflictError:
                return self._close(start, stop, None, False)
            except UnsupportedError as error:
                reason = str(error)
                break
            except Exception as error:
                reason, invalid = refusal(node) or f"{type(error).__name__}: {error}", True
                break
        lowering = lowering_of(node)
        is_allowed = lowering and lowering.kind in (Kind.DROPOUT, Kind.CONV)
        if reason and not (is_allowed or node.meta.get("writes_argument")):
            self._unfused.append(f"{label_of(node)}: {reason}")
        return self._close(start, stop, reason, invalid)

    def _close(self, start: int, stop: int, reason: str | None, invalid: bool) -> Segment:
        live = {
            self._index[node]: self._values[node]
            for node in self._nodes[start:stop]
            if any(self._index[user] >= stop for user in node.users)
        }
        results = [leaf for leaf in pytree.tree_leaves(live) if isinstance(leaf, Lazy)]
        placement = Placement(self._given, results, self._forced, self._counters)
        steps = _publish(placement, live)
        return Segment(steps, stop, reason, tuple(self._inspected), self._unfused, invalid)

    def _value(self, node: fx.Node) -> Any:
        if node not in self._values:
            register = self._index[node]
            value = self._registers[register]
            self._inspected.append(register)
            if is_plain(value):
                memory, value = value.untyped_storage(), lazy_of(value)
                expose(node, value)
                self._given[value] = register
                self._memory[value] = self._owners.setdefault(memory, value)
            elif not is_constant(value):
                value = _OTHER
            self._values[node] = value
        return self._values[node]

    def _lower(self, node: fx.Node) -> Any:
        lowering = lowering_of(node)
        if node.meta.get("python") or not (lowering or node.meta.get("static")):
            raise UnsupportedError(refusal(node))  # The plan then need not know its operands.
        varies = any(source.meta.get("python") for source in node.all_input_nodes)
        if lowering and lowering.kind is Kind.DROPOUT and varies:
            raise UnsupportedError("its probability changes from call to call")
        operands = pytree.tree_leaves([self._value(operand) for operand in node.all_input_nodes])
        tensors = [operand for operand in operands if isinstance(operand, Lazy)]
        is_python = node.meta.get("static") or name_of(node) in ("getitem", "values", "indices")
        if any(operand is _OTHER for operand in operands):
            raise UnsupportedError("" if is_python else refusal(node) or "it takes no plain tensor")
        args: Any = map_arg(node.args, self._value)
        kwargs: Any = map_arg(node.kwargs, self._value)
        if node.meta.get("static"):
            return answer(node, args, kwargs)
        reason = refusal(node)
        if lowering is None or (reason and written_by(node) is not None):
            raise UnsupportedError(reason)
        if self._written.intersection(map(self._memory.get, tensors)):
            raise _ConflictError
        if _counts(node) and args[0].role is Role.GIVEN:
            self._write(args[:1])
            self._counters.append(args[0])
            return args[0]

        if lowering.kind is Kind.FUSED:
            args = tuple(self._number(node, place, value) for place, value in enumerate(args))
            kwargs = {name: self._number(node, name, value) for name, value in kwargs.items()}
        result = apply_lowering(node, lowering, args, kwargs)
        if isinstance(result, Extremum) and result.indices is None and not _reads_values_only(node):
            raise UnsupportedError("its indices are used, and the kernels give none")
        if written_by(node) is not None:
            result = _as_written(result, self._value(first_operand(node)))
        self._adopt(node, result, tensors)
        if isinstance(result, Lazy) and result.reason == NO_FORM and result not in tensors:
            reason = NO_FORM  # Such as a bicubic resize.
        if reason:
            self._unfused.append(f"{label_of(node)}: {reason}")
        return result

    def _adopt(self, node: fx.Node, result: Any, tensors: Sequence[Lazy]) -> None:
        """Note the effects of the node's new values, and name them for `explain`."""
        for value in pytree.tree_leaves(result):
            if not isinstance(value, Lazy) or value in tensors:
                continue
            self._write(value.writes)
            expose(node, value)
            self._forced += [each for each in (*value.operands, value) if each.forced]
            if value.label:  # The bias of a conv or a linear layer.
                value = value.operands[0]
            value.label = pure_name(node) if value.build else label_of(node)
        self._read.update(self._memory.get(tensor, tensor) for tensor in tensors)

    def _write(self, targets: Sequence[Lazy]) -> None:
        targets = [self._memory.get(target, target) for target in targets]
        if self._read.intersection(targets):
            raise _ConflictError
        self._written.update(targets)

    def _number(self, node: fx.Node, place: int | str, value: Any) -> Any:
        """Mark a number that comes from a shape, or that was another one last time."""
        if type(value) not in (int, float):
            return value
        written = node.args[place] if isinstance(place, int) else node.kwargs[place]
        first = self._numbers.setdefault((node.name, place), value)
        if first == value and not isinstance(written, fx.Node):
            return value
        self._numbers[node.name, place] = None
        return VaryingInt(value) if type(value) is int else VaryingFloat(value)


def apply_lowering(node: fx.Node, lowering: Lowering, args: Any, kwargs: Any) -> Any:
    """The node's result for lazy operands."""
    kwargs = {_NUMPY_KEYWORDS.get(name, name): value for name, value in kwargs.items()}
    call = (function_of(node),) if lowering.takes_call else ()
    if written_by(node) is not None and lowering.kind is Kind.VIEW:
        raise UnsupportedError("it changes a tensor's shape in place")
    if "out" in kwargs and kwargs.pop("out") is not None:
        raise UnsupportedError("it writes to a given tensor")
    if lowering.looks_ahead:
        kwargs["feeds_chain"] = feeds_chain(node)
    try:
        inspect.signature(lowering.lower).bind(*call, *args, **kwargs)
    except TypeError as error:
        raise UnsupportedError(f"the kernels lack this form of it ({error})") from None
    return lowering.lower(*call, *args, **kwargs)


def answer(node: fx.Node, args: Any, kwargs: Any) -> Any:
    """The value of a node that asks about shapes, or computes with the answers."""
    name = name_of(node)
    if name in _ANSWERS and isinstance(args[0], Lazy):
        return _ANSWERS[name](args[0])
    if name in _NEED_THE_TENSOR:
        raise UnsupportedError("")
    args = [arg.meta() if isinstance(arg, Lazy) else arg for arg in args]
    return function_of(node)(*args, **kwargs)


def _as_written(result: Lazy, target: Lazy) -> Lazy:
    """An in-place result has the dtype and the layout of the tensor that it overwrites."""
    if result is target:
        return result
    if floating(result).shape != floating(target).shape:
        raise ValueError(f"a result of shape {result.shape} does not fit in {target.shape}")
    if target.strides != dense_like(target):
        raise UnsupportedError("it writes in place to a view with gaps")
    if not result.build and (result.dtype, result.strides) != (target.dtype, target.strides):
        raise UnsupportedError("its kernel gives another layout than the tensor that it overwrites")
    return dataclasses.replace(result, dtype=target.dtype, strides=target.strides)


def _publish(placement: Placement, live: dict[int, Any]) -> list[Step]:
    """The placement's steps, ending with each live value in its node's register."""
    renamed: dict[int, int] = {}
    others = {}
    for register, value in live.items():
        source = placement.registers[value] if isinstance(value, Lazy) else 0
        if source < 0 and source not in renamed:
            renamed[source] = register
        else:
            others[register] = value

    steps = list(placement.steps)
    if others:
        leaves, nesting = pytree.tree_flatten(tuple(others.values()), is_leaf=is_constant)
        tensors = list(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Lazy)))

        def assemble(*stored: Tensor) -> Any:
            found = dict(zip(tensors, stored, strict=True))
            filled = [found[leaf] if isinstance(leaf, Lazy) else leaf for leaf in leaves]
            return pytree.tree_unflatten(filled, nesting)

        reads = tuple(placement.registers[tensor] for tensor in tensors)
        steps.append(Step(assemble, reads, tuple(others)))

    def rename(registers: Any) -> Any:
        is_one = isinstance(registers, int)
        return renamed.get(registers, registers) if is_one else tuple(map(rename, registers))

    return [step._replace(reads=rename(step.reads), writes=rename(step.writes)) for step in steps]
