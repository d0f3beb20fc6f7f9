"""Finds the values that passes would compute so often that storing them costs less."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from ..ir.nodes import Node
from .axes import flattened, typical_volume
from .trace import POOLS, Trace, Value

# A broadcast value is stored if it has this many elements, is repeated this often, and takes a
# reduction or this many ops. Fewer elements are a statistic, which a thread works out just once.
_MANY_ELEMENTS, _MANY_REPEATS, _MANY_OPS = 2**20, 8, 8
# A resize's operand is stored if it would take this many ops for each output.
_MANY_TAP_OPS = 16


def better_stored(passes: Sequence[Trace]) -> set[Node]:
    """Pools that several passes would repeat, and costly values that one broadcasts or enlarges."""
    uses = Counter(
        value.node
        for trace in passes
        for value in trace.values
        if value.kind == "result" and _shrinks(value.node)
    )
    repeated = {node for node, count in uses.items() if count > 1}
    return repeated.union(*map(_costly_broadcasts, passes), *map(_costly_taps, passes))


def _shrinks(node: Node) -> bool:
    if node.op == "resample":
        return 2 * node.numel <= node.args[0].numel
    return node.op in POOLS and node.op != "unpool"


def _costly_broadcasts(trace: Trace) -> Iterator[Node]:
    for user in trace.values:
        for value in user.args if user.kind == "compute" else ():
            size = typical_volume(value.axes)
            if _MANY_ELEMENTS <= size <= typical_volume(user.axes) // _MANY_REPEATS:
                work = _work_for(value)
                is_small = all(each.axes <= value.axes for each in work)
                ops = sum(bool(each.args) for each in work)
                if is_small and (ops >= _MANY_OPS or any(v.kind == "reduce" for v in work)):
                    yield value.node


def _costly_taps(trace: Trace) -> Iterator[Node]:
    for pool in trace.values:
        node = pool.node
        if pool.kind == "pool" and node.op == "resample" and node.numel >= 2 * node.args[0].numel:
            (source,), inside = pool.args, set(pool.pool.inside)
            work = [v for v in _work_for(source) if inside.intersection(flattened(v.placement))]
            taps = node.resampling.fixed_taps ** len(node.resampling.maps)
            if taps > 1 and taps * sum(each.kind == "compute" for each in work) >= _MANY_TAP_OPS:
                yield source.node


def _work_for(value: Value) -> set[Value]:
    """The value, and all that it is computed from."""
    found, pending = set(), [value]
    while pending:
        if (each := pending.pop()) not in found:
            found.add(each)
            pending += each.args
    return found
