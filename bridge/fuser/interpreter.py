"""Runs a torch.fx graph as fused chains between calls of torch."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_arg

from bridge.internals import autocast_state, is_cudnn_enabled

from .calls import function_of, label_of
from .casts import gather_casts
from .convs.arrange import arrange_convs
from .convs.conditions import conditions, is_capturing
from .convs.tuning import Budget
from .dynamo import without_dispatch_modes
from .errors import refuse
from .explain import report
from .kept_vectors import gather_kept_vectors
from .lower.table import Kind, lowering_of
from .place.echoes import with_echoes
from .planner import Numbers, Planner, Segment
from .signature import signature
from .steps import Step, compile_ahead, freeing, run_steps, trained_registers

_MAX_PLANS = 512


def _is_conv(node: fx.Node) -> bool:
    lowering = lowering_of(node)
    return lowering is not None and lowering.kind is Kind.CONV


class Interpreter:
    """A graph with its plans, one for each set of shapes, layouts and dtypes that it has met.

    Args:
        graph: its placeholders come first, and its output is a list of nodes.
        numbers: shared by the graphs of one module, so that a number which changes is noticed.
        budget: for choosing the pose of large convs by measuring; None to measure nothing.
    """

    def __init__(
        self, graph: fx.Graph, strict: bool, budget: Budget | None, numbers: Numbers
    ) -> None:
        self.nodes: list[fx.Node] = list(graph.nodes)
        self._first = len(graph.find_nodes(op="placeholder"))
        self._index = {node: index for index, node in enumerate(self.nodes)}
        self._strict, self._budget, self._numbers = strict, budget, numbers
        self._has_convs = any(map(_is_conv, self.nodes))
        # By first node, then by the registers that a plan looked at, then by what they held.
        self._plans: dict[int, dict[tuple[int, ...], dict[Hashable, Segment]]] = {}
        self._planning = threading.RLock()

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        registers = dict(enumerate(inputs))
        start, end = self._first, len(self.nodes)
        observe = None if report.lines is None else report.step
        while start < end:
            segment = self._segment(start, registers)
            run_steps(segment.steps, registers, observe)
            if self._strict and segment.unfused and not observe:
                raise refuse(segment.unfused)
            start = segment.stop + (segment.reason is not None)
        return registers[end - 1]

    def _segment(self, start: int, registers: dict[int, Any]) -> Segment:
        is_trained = torch.is_grad_enabled()
        tuned = conditions() if self._budget and self._has_convs else None
        settings = autocast_state(), is_trained, is_cudnn_enabled(), tuned
        for inspected, plans in self._plans.get(start, {}).items():
            key = (settings, *[signature(registers[register]) for register in inspected])
            if (segment := plans.get(key)) is not None:
                return segment
        with self._planning, without_dispatch_modes():
            segment = Planner(self.nodes, registers, self._numbers).plan(start)
            if self._strict and segment.unfused and not segment.invalid and report.lines is None:
                raise refuse(segment.unfused)
            given = {read: registers[read] for read in segment.inspected}
            if convs := [node for node in self.nodes[start : segment.stop] if _is_conv(node)]:
                trained = trained_registers(segment.steps, given) if is_trained else None
                budget = self._budget or Budget()
                budget.plan((id(self._numbers), convs[0].name))  # The same in each capture.
                segment = segment._replace(
                    steps=arrange_convs(segment.steps, trained, tuned, budget)
                )
            steps = gather_casts(segment.steps, given)
            steps = gather_kept_vectors(with_echoes(steps), given) if is_trained else steps
            segment = self._complete(segment._replace(steps=steps))
            compile_ahead(segment.steps, given)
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
        if node.op == "output":
            return lambda *values: values
        function = function_of(node)

        def call(*values: Any) -> Any:
            found = dict(zip(operands, values, strict=True))
            args, kwargs = map_arg((node.args, node.kwargs), found.__getitem__)
            return function(*args, **kwargs)

        return call
