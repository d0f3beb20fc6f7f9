"""What a node of a torch.fx graph calls: its name, whether it only asks, whether it writes."""

import inspect
import operator
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from bridge.internals import nn_functions, set_grad_enabled

# The answers to these depend on no element of the tensor.
QUERIES = frozenset(
    {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "dtype", "device"}
    | {"is_cuda", "is_cpu", "is_meta", "layout", "is_floating_point", "is_complex", "is_nested"}
    | {"is_sparse", "is_contiguous", "stride", "requires_grad", "element_size", "get_device"}
)
IN_PLACE_OPERATORS = frozenset(
    {"iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor"}
    | {"ilshift", "irshift", "imatmul"}
)
MODE_CHANGES = SET_GRAD_MODE, ENTER_AUTOCAST, EXIT_AUTOCAST = (
    "set_grad_mode",
    "enter_autocast",
    "exit_autocast",
)
_NAMESPACES = (operator, torch, torch.special, torch.linalg, nn_functions, F)


def cumulative_momentum(batches: torch.Tensor) -> torch.Tensor:
    """Count one more batch, and give the momentum that makes a plain average, 1 / batches."""
    return batches.add_(1).double().reciprocal()


def joined_cumsum(x: torch.Tensor, mask: Any, dim: int, reverse: bool) -> torch.Tensor:
    """A cumsum with the work around it that its kernel can do."""
    x = x if mask is None else x * mask
    return x.flip(dim).cumsum(dim).flip(dim) if reverse else x.cumsum(dim)


@cache
def _names() -> dict[int, str]:
    """torch's functions by identity, so that a user's own `relu` is never taken for torch's."""
    names = {id(ours): ours.__name__ for ours in (cumulative_momentum, joined_cumsum)}
    for namespace in _NAMESPACES:
        for name, value in vars(namespace).items():
            if callable(value) and not name.startswith("__"):
                names[id(value)] = name
    names[id(torch.ops.cupy_kernels.elementwise.default)] = "elementwise"
    names[id(set_grad_enabled)] = SET_GRAD_MODE
    names[id(torch.amp.autocast_mode._enter_autocast)] = ENTER_AUTOCAST
    names[id(torch.amp.autocast_mode._exit_autocast)] = EXIT_AUTOCAST
    # These take other arguments, or give other results, than their namesakes in
    # torch.nn.functional.
    for name in ("batch_norm", "instance_norm", "adaptive_max_pool1d"):
        names[id(getattr(torch, name))] = f"aten_{name}"
    for name, function in vars(F).items():
        if name.endswith(("_loss", "kl_div")) or "cross_entropy" in name:
            for twin in (getattr(namespace, name, function) for namespace in (torch, nn_functions)):
                names[id(twin)] = name if twin is function else f"aten_{name}"
    names[id(torch.linalg.norm)] = "linalg_norm"
    for name in ("adaptive_max_pool2d", "adaptive_max_pool3d"):
        names[id(getattr(nn_functions, name))] = f"aten_{name}"
    return names


def name_of(node: fx.Node) -> str:
    """One name for ``F.relu``, ``torch.relu`` and ``x.relu``; empty if it is not torch's."""
    if node.op == "call_method":
        return str(node.target)
    if node.op != "call_function":
        return ""
    return str(node.args[1]) if node.target is getattr else _names().get(id(node.target), "")


def pure_name(node: fx.Node) -> str:
    """`name_of`, with ``relu_`` as ``relu`` and ``+=`` as ``add``."""
    name = name_of(node)
    if name in IN_PLACE_OPERATORS:
        return name[1:]
    if name.startswith("__"):
        name = name.strip("_")
        return name[1:] if name in IN_PLACE_OPERATORS else name
    return name if name in ("and_", "or_", "not_", "is_") else name.removesuffix("_")


def is_static(node: fx.Node) -> bool:
    """Whether the node's value follows from shapes, dtypes and devices alone."""
    name = name_of(node)
    if name in QUERIES:
        return True
    if getattr(node.target, "__name__", "") == "_log_api_usage_once":
        return True  # torchvision's ops call it, and the trace has done so.
    if name == "type":
        return len(node.args) == 1 and not node.kwargs
    is_python = getattr(node.target, "__module__", "") == "_operator"
    return is_python and all(operand.meta.get("static") for operand in node.all_input_nodes)


def is_number(node: fx.Node) -> bool:
    """Whether the node is a number that the graph is given. A float comes as a CPU tensor."""
    is_read = all(name_of(user) == "item" for user in node.users)
    example = node.meta.get("example")
    return node.op == "placeholder" and (not example or (is_read and example.device.type == "cpu"))


def first_operand(node: fx.Node) -> Any:
    """The argument that a method would call ``self``."""
    return node.args[0] if node.args else node.kwargs.get("input", node.kwargs.get("tensor"))


def written_by(node: fx.Node) -> Any:
    """The argument that the node overwrites, or None."""
    if node.meta.get("static") or node.op in ("placeholder", "get_attr", "output"):
        return None
    if node.kwargs.get("out") is not None:
        return node.kwargs["out"]
    name = name_of(node)
    writes = name.strip("_") in (*IN_PLACE_OPERATORS, "setitem") or _asks_in_place(node)
    writes |= not name.startswith("__") and name == f"{pure_name(node)}_"
    return first_operand(node) if writes else None


def _asks_in_place(node: fx.Node) -> bool:
    if "inplace" in node.kwargs or len(node.args) < 2 or not isinstance(node.target, FunctionType):
        return bool(node.kwargs.get("inplace"))
    given = dict(zip(inspect.signature(node.target).parameters, node.args, strict=False))
    return bool(given.get("inplace"))


def function_of(node: fx.Node) -> Callable[..., Any]:
    """What to call, with the node's arguments, to run it in torch."""
    if "value" in node.meta:
        return node.meta["value"] if node.op == "call_module" else lambda: node.meta["value"]
    target = node.target
    if isinstance(target, str):
        return lambda self, *args, **kwargs: getattr(self, target)(*args, **kwargs)
    return target


def label_of(node: fx.Node) -> str:
    """The node as a user would name it: ``cumsum in layer1.0``."""
    name = name_of(node) or getattr(node.target, "__name__", str(node.target))
    return f"{name} in {node.meta['scope']}" if node.meta.get("scope") else name
