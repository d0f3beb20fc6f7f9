"""Finds the tensors that eager's backward would not read, and that may change before ours does.

A chain's backward computes again from its inputs, where eager torch often keeps a result instead.
So `h += tanh(h)` is fine in torch. A chain that reads such a tensor keeps a copy of it.
"""

from torch import fx

from ..calls import name_of, pure_name, written_by
from .aliasing import alias_groups

_SAVE_ALL = frozenset(
    {"gelu", "silu", "mish", "softplus", "leaky_relu", "elu", "selu", "hardswish", "hardsigmoid"}
    | {"hardtanh", "relu6", "clamp", "clamp_min", "clamp_max", "abs", "log", "pow", "square"}
    | {"minimum", "maximum", "amin", "amax", "var", "std", "var_mean", "logsumexp"}
    | {"layer_norm", "rms_norm", "_weight_norm"}
)
# How many of their first arguments these save. The bias comes after them.
_SAVE_FIRST = {"batch_norm": 4, "instance_norm": 1, "group_norm": 3}


def mark_exposed(graph: fx.Graph) -> None:
    """Set ``meta["exposed"]`` on each such node. The writes must have been resolved."""
    for group in {id(group): group for group in alias_groups(graph).values()}.values():
        users = [(node, user) for node in group for user in node.users]
        is_visible = any(node.op in ("placeholder", "get_attr") for node in group) or any(
            user.op == "output" or (written_by(user) is node and not user.meta.get("unobserved"))
            for node, user in users
        )
        is_written = any(written_by(user) is node for node, user in users)
        if is_visible and (is_written or not any(_saves(user, node) for node, user in users)):
            for node in group:
                node.meta["exposed"] = True


def _saves(user: fx.Node, node: fx.Node) -> bool:
    """Whether eager torch is sure to keep `node` itself for the backward pass of `user`."""
    name, theirs, ours = pure_name(user), user.meta.get("example"), node.meta.get("example")
    if not (user.meta.get("trained") and theirs and ours):
        return False
    is_product = name == "linear" or name_of(user).startswith("conv")
    if is_product or name in _SAVE_ALL or "pool" in name:
        is_cast = theirs.dtype != ours.dtype  # Autocast has made a copy, and that is kept.
        return not is_cast and (not is_product or node in user.args[:2])
    if name in ("mul", "div", "truediv"):
        is_divisor = name != "mul" and user.args[1:2] == (node,)
        others = [arg for arg in user.args if isinstance(arg, fx.Node) and arg is not node]
        is_square = user.args[:2] == (node, node)
        return is_divisor or is_square or any(other.meta.get("trained") for other in others)
    return node in user.args[: _SAVE_FIRST.get(name, 0)]
