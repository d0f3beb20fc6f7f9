"""What a node of a torch.fx graph calls: its name, whether it only asks, whether it writes."""

import inspect
import operator
from collections.abc import Callable, Sized
from functools import cache
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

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
SET_GRAD_MODE = "_set_grad_enabled"
_NAMESPACES = (operator, torch, torch.special, torch.linalg, torch._C._nn, F)


def expect_length(values: Sized, length: int) -> None:
    """The check that Python makes in ``a, b = values``."""
    if len(values) != length:
        raise ValueError(f"expected {length} values to unpack, but got {len(values)}")


def check_input(check: Callable[[Any], None], x: Any) -> None:
    """Run a torch layer's own check of its input's shape."""
    check(x)


def cumulative_momentum(batches: torch.Tensor) -> torch.Tensor:
    """Count one more batch, and give the momentum that makes a plain average, 1 / batches."""
    return batches.add_(1).double().reciprocal()


@cache
def _names() -> dict[int, str]:
    """torch's functions by identity, so that a user's own `relu` is never taken for torch's."""
    names = {id(own): own.__name__ for own in (expect_length, check_input, cumulative_momentum)}
    for namespace in _NAMESPACES:
        for name, value in vars(namespace).items():
            if callable(value) and not name.startswith("__"):
                names[id(value)] = name
    names[id(torch._C._set_grad_enabled)] = SET_GRAD_MODE
    # These take other arguments than their namesakes in torch.nn.functional.
    for name in ("batch_norm", "instance_norm"):
        names[id(getattr(torch, name))] = f"aten_{name}"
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
    if name in (*QUERIES, "check_input", "expect_length"):
        return True
    if name == "type":
        return len(node.args) == 1 and not node.kwargs
    is_python = getattr(node.target, "__module__", "") == "_operator" or name == "_assert"
    return is_python and all(operand.meta.get("static") for operand in node.all_input_nodes)


def first_operand(node: fx.Node) -> Any:
    """The argument that a method would call ``self``."""
    return node.args[0] if node.args else node.kwargs.get("input", node.kwargs.get("tensor"))


def written_by(node: fx.Node) -> Any:
    """The argument that the node overwrites, or None."""
    if node.meta.get("static") or node.op in ("placeholder", "get_attr", "output"):
        return None
    if node.op == "call_module":
        return first_operand(node) if getattr(node.meta["module"], "inplace", False) else None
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
    if node.op == "call_module":
        return node.meta["module"]
    target = node.target
    if isinstance(target, str):
        return lambda self, *args, **kwargs: getattr(self, target)(*args, **kwargs)
    return target


def label_of(node: fx.Node) -> str:
    """The node as a user would name it: ``cumsum in layer1.0``."""
    if node.op == "call_module":
        return f"{node.target} ({type(node.meta['module']).__name__})"
    name = name_of(node) or getattr(node.target, "__name__", str(node.target))
    return f"{name} in {node.meta['scope']}" if node.meta.get("scope") else name
