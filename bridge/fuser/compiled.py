"""A graph of Dynamo's, compiled: its parts in order, each planned and perhaps replayed."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.node import map_arg

from bridge.op.graphed import Graphed

from .annotate import annotated
from .calls import MODE_CHANGES, name_of
from .convs.tuning import Budget
from .explain import report
from .interpreter import Interpreter
from .lower.aliasing import resolve_writes
from .lower.saving import mark_exposed
from .partition import Part, is_weight, partition
from .planner import Numbers
from .steps import Step, freeing, run_steps


class Options(NamedTuple):
    """The switches of `fuse`."""

    strict: bool = False
    tune: bool = True
    graphs: bool = True


def fuse_backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """Use as ``torch.compile(model, backend=models.fuse_backend)``.

    torch.compile captures the graphs, splitting at control flow, and each is then run as
    `models.fuse` would run it. torch.compile's own guards and limits apply.
    """
    return compile_graph(module, Options(), {}, Budget())


def compile_graph(
    module: fx.GraphModule, options: Options, numbers: Numbers, budget: Budget
) -> Callable[..., Any]:
    """A function that takes the graph's inputs and gives its outputs.

    `numbers` is shared by the graphs of one function, so that a number which changes is noticed.
    """
    graph = annotated(module)
    resolve_writes(graph)
    mark_exposed(graph)
    parts, inputs = partition(graph), graph.find_nodes(op="placeholder")
    results: Any = graph.output_node().args[0]
    functions = [_function_of(part, options, numbers, budget) for part in parts]
    if len(parts) == 1 and parts[0].outputs == list(results):
        run = _reordered(functions[0], list(map(inputs.index, parts[0].inputs)))
    else:
        run = _in_turn(parts, functions, inputs, results)
    changes_modes = any(name_of(node) in MODE_CHANGES for node in graph.nodes)
    return _modes_restored_on_error()(run) if changes_modes else run


def _function_of(
    part: Part, options: Options, numbers: Numbers, budget: Budget
) -> Callable[..., Any]:
    interpreter = Interpreter(part.graph, options.strict, budget if options.tune else None, numbers)
    work = [node for node in part.graph.nodes if node.op not in ("placeholder", "output")]
    if all(node.meta.get("python") for node in work):
        return interpreter
    obstacle = "" if options.graphs else "graphs=False"
    if any(name_of(node) in ("as_strided", "as_strided_", "data_ptr") for node in work):
        obstacle = "it addresses memory by itself"
    graphed = Graphed(
        interpreter,
        steady=[node.meta["owned"] for node in part.graph.find_nodes(op="placeholder")],
        aside=[place for place, node in enumerate(part.outputs) if is_weight(node)],
        obstacle=obstacle,
    )

    def run(*inputs: Any) -> Any:
        if report.lines is None:
            return graphed(*inputs)
        results, obstacle = graphed.examine(*inputs)
        report.replay(obstacle)
        return results

    return run


def _reordered(function: Callable[..., Any], order: list[int]) -> Callable[..., Any]:
    return lambda *values: function(*map(values.__getitem__, order))


def _in_turn(
    parts: Sequence[Part], functions: Sequence[Any], inputs: Sequence[fx.Node], results: Any
) -> Callable[..., Any]:
    nodes = [*inputs, *(node for part in parts for node in part.outputs)]
    register = {node: index for index, node in enumerate(nodes)}
    steps = [
        Step(
            function,
            tuple(register[n] for n in part.inputs),
            tuple(register[n] for n in part.outputs),
        )
        for part, function in zip(parts, functions, strict=True)
    ]
    returned = {register[node] for node in results if isinstance(node, fx.Node)}
    steps = freeing(steps, lambda index: index >= len(inputs) and index not in returned)

    def run(*values: Any) -> Any:
        registers = dict(enumerate(values))
        run_steps(steps, registers)
        return map_arg(results, lambda node: registers[register[node]])

    return run


@contextlib.contextmanager
def _modes_restored_on_error() -> Iterator[None]:
    """In a graph, a `with` block is two calls, and an error would skip the second."""
    grad_mode, depth = torch.is_grad_enabled(), _autocast_depth()
    autocast = [
        (k, torch.is_autocast_enabled(k), torch.get_autocast_dtype(k)) for k in ("cpu", "cuda")
    ]
    try:
        yield
    except BaseException:
        torch.set_grad_enabled(grad_mode)
        for kind, enabled, dtype in autocast:
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
        while _autocast_depth() > depth:
            torch.autocast_decrement_nesting()
            torch.clear_autocast_cache()
        raise


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
