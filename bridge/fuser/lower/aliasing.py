"""Decide which in-place operations may be computed out of place, and so be fused.

An in-place operation returns the tensor that it wrote, so later uses of that tensor can use the
result instead. Then the write itself matters only if something else can still see the memory: a
view that is used later, a parameter or the caller.
"""

from functools import cache

from torch import fx

from bridge.internals import promises_new_tensor

from ..calls import SET_GRAD_MODE, first_operand, name_of, pure_name, written_by
from .table import Kind, lowering_of


def resolve_writes(graph: fx.Graph) -> None:
    """Set ``meta["unobserved"]`` on each in-place node whose write nothing can observe.

    One that may write to an argument of the call gets ``meta["writes_argument"]``.
    """
    if not any(written_by(node) is not None for node in graph.nodes):
        return
    groups = alias_groups(graph)
    position = {node: index for index, node in enumerate(graph.nodes)}
    mode_changed = -1
    for node in graph.nodes:
        if name_of(node) == SET_GRAD_MODE:
            mode_changed = position[node]
        target = written_by(node)
        if not isinstance(target, fx.Node) or lowering_of(node) is None or "out" in node.kwargs:
            continue
        if given := [member for member in groups[node] if member.op in ("placeholder", "get_attr")]:
            node.meta["writes_argument"] = not any(member.meta.get("owned") for member in given)
            continue
        # Under no_grad, a write keeps the history that the tensor got outside the block.
        if min(map(position.__getitem__, groups[node])) < mode_changed:
            continue
        here = position[node]
        for user in list(target.users):
            if position[user] > here:
                user.replace_input_with(target, node)
        node.meta["unobserved"] = not any(
            position[user] > here and not user.meta.get("static")
            for member in groups[node]
            if position[member] < here
            for user in member.users
        )


def alias_groups(graph: fx.Graph) -> dict[fx.Node, list[fx.Node]]:
    """For each node, all nodes that might share memory with it."""
    groups = {node: [node] for node in graph.nodes}
    for node in graph.nodes:
        for source in _may_alias(node):
            ours, theirs = groups[node], groups[source]
            if ours is not theirs and not source.meta.get("static"):
                theirs += ours
                groups.update(dict.fromkeys(ours, theirs))
    return groups


def _may_alias(node: fx.Node) -> list[fx.Node]:
    """The operands whose memory the node's result might share."""
    if node.op == "output" or node.meta.get("static") or node.meta.get("python"):
        return []
    lowering, first = lowering_of(node), first_operand(node)
    if lowering is None or "out" in node.kwargs:
        is_new = written_by(node) is None and _always_allocates(name_of(node) and pure_name(node))
        return [] if is_new else node.all_input_nodes
    may_return_operand = lowering.kind in (Kind.VIEW, Kind.DROPOUT) or written_by(node) is not None
    return [first] if may_return_operand and isinstance(first, fx.Node) else []


@cache
def _always_allocates(name: str) -> bool:
    """Whether the op is sure to give a new tensor."""
    if name in ("matmul", "scaled_dot_product_attention", "prelu"):
        return True
    return bool(name) and promises_new_tensor(name)
