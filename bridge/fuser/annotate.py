"""Copies a graph of Dynamo's, and notes in each node's `meta` what the passes need to know.

| meta    | says                                                                        |
|---------|-----------------------------------------------------------------------------|
| example | an `Example`, if the node is a tensor                                       |
| static  | it follows from shapes, dtypes and devices alone                            |
| python  | it computes with a number that may change from call to call                 |
| trained | it is, or holds, a tensor that requires a gradient                          |
| owned   | it is a parameter or a buffer, or is computed from such alone               |
| scope   | the path of the submodule that it is in                                     |
"""

import operator
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from .calls import cumulative_momentum, is_static, name_of, pure_name, written_by
from .lower.scans import join_scans

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_ARITHMETIC = ("add", "sub", "mul", "div", "truediv")
_PATH_PART = re.compile(r"\['(\w+)'\]|\.(\w+)|\[(\d+)\]|, '(\w+)'\)")


class Example(NamedTuple):
    """What holds of a tensor in every call."""

    dtype: torch.dtype
    ndim: int
    device: torch.device
    requires_grad: bool


def annotated(module: fx.GraphModule) -> fx.Graph:
    """The copy, which holds no fake tensor. Its output is a flat tuple."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    inputs = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    sizes = {str(n) for t in inputs if isinstance(t, Tensor) for n in (*t.shape, *_strides(t))}
    for old in module.graph.nodes:
        copies[old] = node = graph.node_copy(old, copies.__getitem__)
        value, node.meta = old.meta.get("example_value"), _place(old)
        if isinstance(value, Tensor):
            node.meta["example"] = Example(
                value.dtype, value.ndim, value.device, value.requires_grad
            )
        node.meta["trained"] = any(
            isinstance(leaf, Tensor) and leaf.requires_grad for leaf in pytree.tree_leaves(value)
        )
        sources = node.all_input_nodes
        if node.op == "placeholder":
            is_owned = "_dynamo_static_input_type" in old.meta.get("tensor_dict", ())
            node.meta["owned"] = is_owned or isinstance(value, nn.Parameter)
            if isinstance(value, _NUMBERS):
                node.meta["static" if str(value) in sizes else "python"] = True
        elif node.op in ("get_attr", "call_module"):
            node.meta["value"] = operator.attrgetter(str(node.target))(module)
        elif node.op != "output":
            is_number = isinstance(value, _NUMBERS)
            varies = name_of(node) == "item" or any(s.meta.get("python") for s in sources)
            from_sizes = is_number and all(source.meta.get("static") for source in sources)
            node.meta["python"] = is_number and varies
            from_sizes |= _is_numpy_scalar(node)
            node.meta["static"] = not varies and (is_static(node) or from_sizes)
            node.meta["owned"] = bool(sources) and all(s.meta.get("owned") for s in sources)
    _return_inputs_directly(module.graph, copies)
    for node in reversed(graph.nodes):
        is_pure = node.meta.get("static") or node.target is operator.getitem
        if is_pure and not node.users and node.op != "placeholder" and not node.is_impure():
            graph.erase_node(node)  # Such as the indices of a max.
    for node in list(graph.nodes):
        _count_batches_on_device(node)
        _pass_numbers_as_tensors(node)
        _pass_numpy_scalars_as_numbers(node)
    join_scans(graph)
    return graph


def _return_inputs_directly(graph: fx.Graph, copies: dict[fx.Node, fx.Node]) -> None:
    """``self.count += 1`` gives the very buffer that it wrote, so no CUDA graph has to."""
    inputs = {id(node.meta["example_value"]): node for node in graph.find_nodes(op="placeholder")}
    for result in graph.output_node().all_input_nodes:
        given = inputs.get(id(result.meta.get("example_value")))
        if given and written_by(copies[result]):
            copies[graph.output_node()].replace_input_with(copies[result], copies[given])


def _strides(tensor: Tensor) -> tuple[Any, ...]:
    return (*tensor.stride(), tensor.storage_offset()) if tensor.layout is torch.strided else ()


def _place(node: fx.Node) -> dict[str, Any]:
    source, _ = [("", object), *node.meta.get("nn_module_stack", {}).values()][-1]
    source = re.sub(r"L\['bound'\]\[0\]|L\['\w+'\]", "", source)
    parts = ["".join(groups) for groups in _PATH_PART.findall(source)]
    return {"scope": ".".join(part for part in parts if part != "_modules")}


def _is_numpy_scalar(node: fx.Node) -> bool:
    """Whether it is such as ``np.sqrt(x.shape[1])``, which Dynamo computes as a CPU tensor."""
    is_numpy = str(getattr(node.target, "__name__", "")).startswith("wrapped_")
    is_scalar = "example" in node.meta and not node.meta["example"].ndim
    return is_numpy and is_scalar and all(s.meta.get("static") for s in node.all_input_nodes)


def _pass_numpy_scalars_as_numbers(node: fx.Node) -> None:
    """As eager torch takes them."""
    if node.op != "output" and pure_name(node) in (*_ARITHMETIC, "pow", "clamp"):
        for source in filter(_is_numpy_scalar, node.all_input_nodes):
            with node.graph.inserting_before(node):
                number = node.graph.call_function(_number_of, (source,))
            number.meta = {"static": True}
            node.replace_input_with(source, number)


def _number_of(scalar: Tensor) -> Any:
    return scalar.item()


def _count_batches_on_device(node: fx.Node) -> None:
    """With ``momentum=None``, a batch norm waits for the GPU to read ``1 / float(batches)``."""
    if not (node.meta.get("python") and node.target is operator.truediv and node.args[0] == 1):
        return
    steps = [node]
    while steps[-1].meta.get("python") and len(steps[-1].all_input_nodes) == 1:
        steps += steps[-1].all_input_nodes
    count = steps[-2].prev
    if (
        [name_of(step) for step in steps[1:-1]] == ["sym_float", "item"]
        and (name_of(count), count.args) == ("add_", (steps[-1], 1))
        and [name_of(user) for user in node.users] == ["batch_norm"]
        and [len(step.users) for step in (count, *steps[:-1])] == [0, 1, 1, 1]
    ):
        node.target, node.args, node.meta["python"] = cumulative_momentum, (steps[-1],), False
        for step in (*steps[1:-1], count):
            node.graph.erase_node(step)


def _pass_numbers_as_tensors(node: fx.Node) -> None:
    """A plan and a CUDA graph then serve every value of an annealed number."""
    operands = [operand.meta.get("example") for operand in node.all_input_nodes]
    result, places = node.meta.get("example"), range(0)
    if pure_name(node) in _ARITHMETIC and any(x and x.ndim for x in operands):
        places = range(0 if written_by(node) else len(node.args))
    elif name_of(node) == "batch_norm":
        places = range(6, min(7, len(node.args)))  # The momentum.
    if not (result and result.dtype.is_floating_point):
        return
    if not any(x and x.ndim and x.dtype == result.dtype for x in operands):
        return  # The number would decide the result's dtype.
    dtype = torch.promote_types(result.dtype, torch.float32)
    for place in places:
        number = node.args[place]
        if isinstance(number, fx.Node) and number.meta.get("python"):
            with node.graph.inserting_before(node):
                options = {"dtype": dtype, "device": result.device}
                tensor = node.graph.call_function(torch.full, ((), number), options)
            tensor.meta = {"python": True, "example": Example(dtype, 0, result.device, False)}
            node.update_arg(place, tensor)
