"""Run a torch.fx graph as fused chains between calls of torch."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.fx.node import map_arg
from torch.utils._python_dispatch import _disable_current_modes

from .calls import function_of, label_of
from .capture import autocast_state
from .convs.arrange import arrange_convs
from .convs.tuning import conditions, is_capturing
from .errors import FusionError
from .lower.aliasing import resolve_writes
from .planner import Numbers, Planner, Segment
from .signature import signature
from .steps import Observer, Step, compile_ahead, freeing, run_steps

_MAX_PLANS = 512


def refuse(unfused: Sequence[str]) -> FusionError:
    """The error of ``strict=True``."""
    lines = "".join(f"\n  {line}" for line in unfused)
    return FusionError(f"strict=True, but this stays in torch:{lines}")


class Program:
    """A graph with its plans, one for each set of shapes, layouts and dtypes that it has met.

    Args:
        graph: ``get_attr`` nodes hold their value in ``meta["value"]``, and ``call_module``
            nodes their module in ``meta["module"]``. The output is a flat list.
        protect_inputs: compute on a copy wherever the graph would write to an input.
        numbers: shared by the graphs of one module, so that a number which changes is noticed.
        tune: let the pose of large convs be chosen by measuring.
        call_module: runs a submodule that stays in torch.
    """

    def __init__(
        self,
        graph: fx.Graph,
        *,
        strict: bool,
        protect_inputs: bool,
        numbers: Numbers,
        tune: bool = True,
        call_module: Callable[..., Any] = nn.Module.__call__,
    ) -> None:
        resolve_writes(graph, protect_inputs)
        inputs = [node for node in graph.nodes if node.op == "placeholder"]
        attributes = [node for node in graph.nodes if node.op == "get_attr"]
        work = [node for node in graph.nodes if node.op not in ("placeholder", "get_attr")]
        self.nodes: list[fx.Node] = [*inputs, *attributes, *work]
        self.attributes = [node.meta["value"] for node in attributes]
        self.calls_modules = any(node.op == "call_module" for node in work)
        self._first = len(inputs) + len(attributes)
        self._index = {node: index for index, node in enumerate(self.nodes)}
        self._strict, self._numbers, self._call_module = strict, numbers, call_module
        self._tune = tune
        # By first node, then by the registers that a plan looked at, then by what they held.
        self._plans: dict[int, dict[tuple[int, ...], dict[Hashable, Segment]]] = {}
        self._planning = threading.RLock()

    @property
    def text(self) -> str:
        """The graph, one node on each line."""
        return "\n".join(str(node.format_node()) for node in self.nodes)

    def run(self, values: Sequence[Any], observe: Observer | None = None) -> Sequence[Any]:
        """The graph's outputs. `values` are its inputs, followed by `attributes`."""
        grad_mode = torch.is_grad_enabled()
        try:
            return self._run(values, observe)
        except BaseException:
            torch.set_grad_enabled(grad_mode)  # The error may have come within a no_grad block.
            raise

    def _run(self, values: Sequence[Any], observe: Observer | None) -> Sequence[Any]:
        registers = dict(enumerate(values))
        start, end = self._first, len(self.nodes)
        while start < end:
            segment = self._segment(start, registers)
            run_steps(segment.steps, registers, observe)
            if self._strict and segment.unfused:
                raise refuse(segment.unfused)
            start = segment.stop + (segment.reason is not None)
        return registers[end - 1]

    def _segment(self, start: int, registers: dict[int, Any]) -> Segment:
        is_trained = torch.is_grad_enabled()
        tuned = conditions() if self._tune and not is_trained else None
        settings = autocast_state(), is_trained, torch._C._get_cudnn_enabled(), tuned
        for inspected, plans in self._plans.get(start, {}).items():
            key = (settings, *[signature(registers[register]) for register in inspected])
            if (segment := plans.get(key)) is not None:
                return segment
        with self._planning, _disable_current_modes():
            segment = Planner(self.nodes, registers, self._numbers).plan(start)
            if self._strict and segment.unfused and not segment.invalid:
                raise refuse(segment.unfused)
            if not is_trained:  # Backward needs each conv as it was given, and its whole output.
                segment = segment._replace(steps=arrange_convs(segment.steps, tuned))
            segment = self._complete(segment)
            compile_ahead(segment.steps, {read: registers[read] for read in segment.inspected})
            if tuned and is_capturing():
                return segment  # A later call can measure.
            # Other threads read these tables with no lock, so the outer one is replaced whole.
            groups = {segment.inspected: {}, **self._plans.get(start, {})}
            plans = groups[segment.inspected]
            if len(plans) >= _MAX_PLANS:
                del plans[next(iter(plans))]
            plans[(settings, *[signature(registers[read]) for read in segment.inspected])] = segment
            self._plans[start] = groups
        return segment

    def _complete(self, segment: Segment) -> Segment:
        """Add the node that ends the segment, and drop each tensor after its last use."""
        steps, following = list(segment.steps), segment.stop
        if segment.reason is not None:
            node = self.nodes[segment.stop]
            reads = tuple(self._index[operand] for operand in node.all_input_nodes)
            steps.append(
                Step(self._bind(node), reads, segment.stop, label_of(node), segment.reason)
            )
            following += 1
        return segment._replace(steps=freeing(steps, lambda r: self._is_dead(r, following)))

    def _is_dead(self, register: int, following: int) -> bool:
        if 0 <= register < self._first or register == len(self.nodes) - 1:
            return False  # The caller holds the inputs anyway, and wants the output.
        return register < 0 or all(self._index[u] < following for u in self.nodes[register].users)

    def _bind(self, node: fx.Node) -> Callable[..., Any]:
        """The node as a function of its operands' values."""
        operands = node.all_input_nodes
        if node.op == "output" and list(node.args[0]) == operands:  # type: ignore[arg-type]
            return lambda *values: values

        def call(*values: Any) -> Any:
            found = dict(zip(operands, values, strict=True))
            args, kwargs = map_arg((node.args, node.kwargs), found.__getitem__)
            if node.op == "call_module":
                return self._call_module(node.meta["module"], *args, **kwargs)
            return args[0] if node.op == "output" else function_of(node)(*args, **kwargs)

        return call
