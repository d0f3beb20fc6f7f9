"""Finds the tensors that eager's backward would not read, and that may change before ours does.

A chain's backward computes again from its inputs, where eager torch often keeps a result instead.
So `h += tanh(h)` is fine in torch. A chain that reads such a tensor keeps a copy of it.
"""

from torch import fx

from ..calls import first_operand, name_of, pure_name, written_by
from ..partition import results_reached
from .aliasing import alias_groups
from .layout import is_contiguous
from .lazy import Lazy, owner_of
from .table import Kind, lowering_of

_SAVE_ALL = frozenset(
    {"gelu", "silu", "mish", "softplus", "leaky_relu", "elu", "selu", "hardswish", "hardsigmoid"}
    | {"hardtanh", "relu6", "clamp", "clamp_min", "clamp_max", "abs", "log", "pow", "square"}
    | {"minimum", "maximum", "amin", "amax", "var", "std", "var_mean", "logsumexp"}
    | {"layer_norm", "rms_norm", "_weight_norm"}
    | {"sin", "cos", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "atan2"}
    | {"log2", "log10", "log1p", "erf", "erfc", "erfinv", "logsigmoid", "celu", "prelu", "glu"}
    | {"hardshrink", "softshrink", "softsign", "prod", "norm", "vector_norm", "linalg_norm"}
    | {"normalize", "mse_loss", "huber_loss", "binary_cross_entropy", "nll_loss"}
    | {"binary_cross_entropy_with_logits"}
)
# How many of their first arguments these save. The bias comes after them.
_SAVE_FIRST = {"batch_norm": 4, "instance_norm": 1, "group_norm": 3}
# These save a copy of an operand that is not contiguous.
_COPY_STRIDED = frozenset({"instance_norm", "group_norm", "linear"})
_MAY_COPY = frozenset({"contiguous", "reshape", "reshape_as", "flatten", "ravel"})


def mark_exposed(graph: fx.Graph) -> None:
    """Set ``meta["exposed"]`` on each such node. The writes must have been resolved.

    A node that is one only if it is not contiguous gets ``meta["exposed_if_strided"]``.
    """
    reach = results_reached(graph)
    for group in {id(group): group for group in alias_groups(graph).values()}.values():
        users = [(node, user) for node in group for user in node.users]
        is_visible = any(node.op in ("placeholder", "get_attr") for node in group) or any(
            user.op == "output" or (written_by(user) is node and not user.meta.get("unobserved"))
            for node, user in users
        )
        if not is_visible:
            continue
        is_written = any(written_by(user) is node or _updates(user, node) for node, user in users)
        # A loss may use any one result, and only the ops that lead to that one read what they keep.
        readers = {user for _, user in users}.difference(group)
        results = {result for user in readers for result in reach[user]}
        savers = [(node, user) for node, user in users if _saves(user, node)]
        kept = {result for _, user in savers for result in reach[user]}
        always = {
            result
            for node, user in savers
            if not (pure_name(user) in _COPY_STRIDED and node is first_operand(user))
            for result in reach[user]
        }
        # What eager keeps of a cast or a reshape may be a copy, where a chain reads the original.
        is_exposed = is_written or not savers or not results <= kept or any(map(_copies, group))
        may_copy = any(pure_name(node) in _MAY_COPY for node in group)
        for node in group:
            node.meta["exposed"] = is_exposed
            node.meta["exposed_if_strided"] = may_copy or not results <= always


def expose(node: fx.Node, value: Lazy) -> None:
    """Pass the node's mark on to its value, and to the memory that this is a view of."""
    if_strided = node.meta.get("exposed_if_strided") and not is_contiguous(value)
    if node.meta.get("exposed") or if_strided:
        value.exposed = owner_of(value).exposed = True


def _updates(user: fx.Node, node: fx.Node) -> bool:
    """Whether `node` is a running statistic of a batch norm that may be training."""
    training = user.args[5] if len(user.args) > 5 else user.kwargs.get("training", False)
    return name_of(user) == "batch_norm" and node in user.args[1:3] and training is not False


def _copies(node: fx.Node) -> bool:
    """Whether a cast, a change of layout or dropout may give a copy even of a contiguous tensor."""
    source, result = first_operand(node), node.meta.get("example")
    if (lowering := lowering_of(node)) is not None and lowering.kind is Kind.DROPOUT:
        return False not in (*node.args[2:3], node.kwargs.get("training"), node.kwargs.get("train"))
    if not (result and isinstance(source, fx.Node) and "example" in source.meta):
        return False
    has_flag = any(arg is True for arg in (*node.args, *node.kwargs.values()))  # Perhaps `copy`.
    is_asked = "memory_format" in node.kwargs or has_flag
    is_view = lowering is not None and lowering.kind is Kind.VIEW
    return is_view and (is_asked or result.dtype != source.meta["example"].dtype)


def _saves(user: fx.Node, node: fx.Node) -> bool:
    """Whether eager torch is sure to keep `node` itself for the backward pass of `user`."""
    name, theirs, ours = pure_name(user), user.meta.get("example"), node.meta.get("example")
    if not (user.meta.get("trained") and theirs and ours):
        return False
    if name.startswith("adaptive_avg_pool"):
        return False  # A global one is a mean.
    if name == "rms_norm" and ours.device.type == "cpu" and ours.dtype.itemsize == 2:
        return False  # There it starts with a cast.
    if name in ("where", "masked_fill", "cross_entropy"):
        return (
            not ours.dtype.is_floating_point and node in user.args[:2]
        )  # The mask, or the classes.
    if name == "linear":
        return _saves_factor(user, node) and theirs.dtype == ours.dtype
    is_product = name_of(user).startswith("conv")
    if is_product or name in _SAVE_ALL or "pool" in name:
        is_cast = theirs.dtype != ours.dtype  # Autocast has made a copy, and that is kept.
        return not is_cast and (not is_product or node in user.args[:2])
    if name in ("mul", "div", "truediv"):
        # A number over a tensor is a reciprocal, which keeps its result.
        is_divisor = name != "mul" and user.args[1:2] == (node,) and _is_tensor(user.args[0])
        return is_divisor or _saves_factor(user, node)
    is_widened = theirs.dtype.itemsize > ours.dtype.itemsize
    return node in user.args[: _SAVE_FIRST.get(name, 0)] and not is_widened


def _is_tensor(argument: object) -> bool:
    meta = argument.meta if isinstance(argument, fx.Node) else {}
    return "example" in meta and not meta.get("python")


def _saves_factor(product: fx.Node, node: fx.Node) -> bool:
    """Each factor is kept for the gradient of the other."""
    factors = product.args[:2]
    return any(
        factor is node and isinstance(other, fx.Node) and other.meta.get("trained")
        for factor, other in zip(factors, factors[::-1], strict=True)
    )
