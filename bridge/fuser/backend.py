"""The fusion pass as a torch.compile backend, for models that torch.fx cannot trace."""

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from .calls import is_static
from .program import Program

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)


def fuse_backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """Use as ``torch.compile(model, backend=models.fuse_backend)``.

    torch.compile captures the graphs, splitting at control flow, and each is then run as
    `models.fuse` would run it, with two differences: in-place writes to inputs do take place,
    and torch.compile's own guards decide when to capture again.
    """
    graph = copy.deepcopy(module.graph)
    for node in graph.nodes:
        if node.op in ("get_attr", "call_module"):
            place = "value" if node.op == "get_attr" else "module"
            node.meta[place] = operator.attrgetter(node.target)(module)
        elif node.op == "placeholder":
            node.meta["static"] = isinstance(node.meta.get("example_value"), _NUMBERS)
        elif node.op != "output":
            is_number = isinstance(node.meta.get("example_value"), _NUMBERS)
            is_python = getattr(node.target, "__module__", "") == "_operator"
            node.meta["static"] = is_static(node) or (is_number and is_python)
    for node in reversed(graph.nodes):
        if node.target is operator.getitem and not node.users:  # Such as the indices of a max.
            graph.erase_node(node)
    program = Program(graph, strict=False, protect_inputs=False, numbers={})
    return lambda *inputs: program.run([*inputs, *program.attributes])
