"""A chain as text, by which a compiled graph or a pickle refers to it."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from .maps import IndexMap, Resampling
from .nodes import Chain, Cut, Detail, Node, Output, Phases, Reduction, Update, Window

_VERSION = 1
_DETAILS: dict[str, Callable[..., Detail]] = {
    "reduce": Reduction,
    "max_pool": Window,
    "avg_pool": Window,
    "interleave": Phases,
    "cat": Cut,
    "resample": lambda kind, maps, *rest: Resampling(
        kind, tuple(IndexMap(*m) for m in maps), *rest
    ),
}


def dumps(chain: Chain) -> str:
    number = {node: i for i, node in enumerate(dict.fromkeys([*chain.inputs, *chain.nodes]))}
    record = {
        "version": _VERSION,
        "nodes": [[n.op, [number[arg] for arg in n.args], n.shape, n.detail] for n in number],
        "inputs": len(chain.inputs),
        "outputs": [[number[node], dtype, strides] for node, dtype, strides in chain.outputs],
        "updates": [[number[target], number[node]] for target, node in chain.updates],
        "counters": [number[node] for node in chain.counters],
    }
    return json.dumps(record, separators=(",", ":"), default=int)


def loads(text: str) -> Chain:
    record = json.loads(text)
    if record["version"] != _VERSION:
        raise ValueError(f"this chain has format {record['version']}, but {_VERSION} is supported")
    nodes: list[Node] = []
    for op, args, shape, detail in _tuples(record["nodes"]):
        detail = _DETAILS[op](*detail) if op in _DETAILS else detail
        nodes.append(Node(op, tuple(nodes[arg] for arg in args), shape, detail))
    return Chain(
        tuple(nodes[: record["inputs"]]),
        tuple(Output(nodes[node], *rest) for node, *rest in _tuples(record["outputs"])),
        tuple(Update(nodes[target], nodes[node]) for target, node in record["updates"]),
        tuple(nodes[node] for node in record["counters"]),
    )


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
