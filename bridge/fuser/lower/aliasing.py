"""Decide which in-place operations may be computed out of place, and so be fused.

An in-place operation returns the tensor that it wrote, so later uses of that tensor can use the
result instead. Then the write itself matters only if something else can still see the memory: a
view that is used later, a parameter, a hook or the caller.
"""

from functools import cache

from torch import fx

from bridge.internals import promises_new_tensor

from ..calls import SET_GRAD_MODE, first_operand, name_of, pure_name, written_by
from .table import Kind, lowering_of


def resolve_writes(graph: fx.Graph, protect_inputs: bool) -> None:
    """Set ``meta["unobserved"]`` on each in-place node whose write nothing can observe.

    With `protect_inputs`, an input that might be written is cloned first. The clone fuses into
    the chain that reads it, so it is usually free.
    """
    if not any(written_by(node) is not None for node in graph.nodes):
        return
    if protect_inputs:
        _clone_written_inputs(graph)
    groups = _alias_groups(graph)
    position = {node: index for index, node in enumerate(graph.nodes)}
    mode_changed = -1
    for node in graph.nodes:
        if name_of(node) == SET_GRAD_MODE:
            mode_changed = position[node]
        target = written_by(node)
        if not isinstance(target, fx.Node) or lowering_of(node) is None or "out" in node.kwargs:
            continue
        if any(member.op in ("placeholder", "get_attr", "call_module") for member in groups[node]):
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


def _clone_written_inputs(graph: fx.Graph) -> None:
    groups = _alias_groups(graph)
    written: set[fx.Node] = set()
    for node in graph.nodes:
        fx.node.map_arg(written_by(node), lambda target: written.update(groups[target]))
    inputs = [node for node in graph.nodes if node.op == "placeholder"]
    for node in inputs:
        if node in written:
            with graph.inserting_after(inputs[-1]):
                clone = graph.call_method("clone", (node,))
            for user in [user for user in node.users if user is not clone]:
                user.replace_input_with(node, clone)


def _alias_groups(graph: fx.Graph) -> dict[fx.Node, list[fx.Node]]:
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
    if node.op == "output" or node.meta.get("static"):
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
