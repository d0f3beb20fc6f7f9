"""Cuts a graph into parts, so that its results depend on each other as they do in eager torch.

A chain or a CUDA graph is one autograd node, whose outputs stand side by side. So all nodes of a
part lead to the same results: then a returned feature lies on the way to what is computed from it,
a result that the loss ignores adds nothing, and independent results have their own backward.
"""

import operator
from typing import NamedTuple

from torch import fx

from .calls import first_operand, is_number, name_of, written_by
from .lower.aliasing import alias_groups

_AS_ANOTHER = frozenset({"to", "type_as", "view_as", "reshape_as", "expand_as"})


class Part(NamedTuple):
    """A graph of its own, and the nodes of the whole that it takes and gives."""

    graph: fx.Graph
    inputs: list[fx.Node]
    outputs: list[fx.Node]


def partition(graph: fx.Graph) -> list[Part]:
    """The parts in order. The first may hold just the work on numbers that the call was given."""
    work = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    numbers = _work_on_numbers(work)
    work, reach = [node for node in work if node not in numbers], results_reached(graph)
    # A value that leads to no result goes along with its neighbours, unless a later part reads it:
    # as an output of theirs, it would have them keep tensors for a gradient that never comes.
    place = {node: index for index, group in enumerate(_grouped(work, reach)) for node in group}
    for node in reversed(work):
        readers = [user for user in node.users if user in place]
        leaves = any(place[user] != place[node] or reach[user] == {user} for user in readers)
        if leaves and node.meta.get("trained") and not reach[node]:
            reach[node] = frozenset({node})
    return [_extract(group) for group in (list(numbers), *_grouped(work, reach)) if group]


def _grouped(work: list[fx.Node], reach: dict[fx.Node, frozenset[fx.Node]]) -> list[list[fx.Node]]:
    groups: list[list[fx.Node]] = [[]]
    last = None
    for node in work:
        if reach[node]:
            # A result ends its part even if what follows may write to it, and so has its reach.
            if last and (reach[node] != reach[last] or last in reach[last]) and not _is_item(node):
                groups.append([])
            last = node
        groups[-1].append(node)
    return groups


def is_weight(node: fx.Node) -> bool:
    """Whether a result is a weight that the graph computes and uses, as under `weight_norm`.

    It needs no part of its own: its first user is a conv or a matmul, and so stores it anyway.
    """
    users = [user for user in node.users if user.op != "output"]
    is_used = bool(users) and all(name_of(user).startswith(("conv", "linear")) for user in users)
    return is_used and bool(node.meta.get("owned"))


def _is_item(node: fx.Node) -> bool:
    """Whether it picks one of an op's results, which stand side by side in eager torch too."""
    source = node.args[0] if node.target is operator.getitem else None
    return isinstance(source, fx.Node) and "example" not in source.meta


def _work_on_numbers(work: list[fx.Node]) -> dict[fx.Node, None]:
    found: dict[fx.Node, None] = {}
    for node in work:
        if node.meta.get("python") and all(
            source in found or is_number(source) for source in node.all_input_nodes
        ):
            found[node] = None
    return found


def results_reached(graph: fx.Graph) -> dict[fx.Node, frozenset[fx.Node]]:
    """For each node, the results that its gradient comes from."""
    reach: dict[fx.Node, frozenset[fx.Node]] = {}
    aliases = alias_groups(graph)
    for node in reversed(graph.nodes):
        found = frozenset[fx.Node]()
        if node.meta.get("trained"):
            found = found.union(*(reach[user] for user in node.users if _reads_values(user, node)))
            if any(user.op == "output" for user in node.users) and not is_weight(node):
                found |= {node}
        is_trained = any(source.meta.get("trained") for source in node.all_input_nodes)
        if is_trained and written_by(node) is not None and not node.meta.get("unobserved"):
            # What is written is seen through every view of the memory, and by the caller.
            for alias in filter(lambda alias: alias.meta.get("trained"), aliases[node]):
                found = found.union(*(reach.get(user, ()) for user in alias.users))
                if alias.op == "placeholder" or any(user.op == "output" for user in alias.users):
                    found |= {alias}
        reach[node] = found
    return reach


def _reads_values(user: fx.Node, node: fx.Node) -> bool:
    """False if `user` takes only its shape or its dtype, and so passes it no gradient."""
    name = name_of(user)
    if name.endswith("_like") or name.startswith("new_"):
        return node is not first_operand(user)
    return name not in _AS_ANOTHER or node is first_operand(user)


def _extract(nodes: list[fx.Node]) -> Part:
    graph, inside = fx.Graph(), set(nodes)
    inputs = list(
        dict.fromkeys(s for node in nodes for s in node.all_input_nodes if s not in inside)
    )
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    copies = {}
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = node.meta | {"owned": node.op == "placeholder" and node.meta["owned"]}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    return Part(graph, inputs, outputs)
