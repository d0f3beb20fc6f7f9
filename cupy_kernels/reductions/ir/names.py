"""Names a chain's values by the part that they play, for the generated source.

The names follow from the graph alone. So a user's own `x - mean` reads as a norm's does, a stored
chain needs to hold none, and equal chains give equal source.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from .maps import MAPS
from .nodes import Chain, Node, ancestors

_VIEWS = ("reshape", "permute", "detach", "copy", "expand", "interleave", "slice", "cast")
_ARITHMETIC = {"add": "sum", "sub": "difference", "mul": "product", "div": "quotient"}
# What a parameter is called by the op that uses it.
_PARAMETERS = {"add": "bias", "sub": "offset", "mul": "weight", "div": "divisor"}
# What an op gives, by the name of one of its operands.
_RESULTS = {
    ("sub", "mean"): "centered",
    ("sub", "peak"): "shifted",
    ("add", "variance"): "variance_eps",
    ("rsqrt", "variance_eps"): "inv_std",
    ("mul", "inv_std"): "normalized",
    ("reciprocal", "total"): "inv_total",
    ("mul", "inv_total"): "softmax",
    ("mul", "weight"): "scaled",
    ("add", "bias"): "biased",
}


def name_values(chain: Chain, kept: Sequence[Node] = ()) -> dict[Node, str]:
    """A name for each input and node, and for what is `kept` too. Names may repeat."""
    names = _name_inputs(chain) | dict(chain.inherited_names)
    for node in (*chain.nodes, *kept):
        if node not in names:
            # The terms of a gradient play none of forward's parts.
            parts = {} if chain.inherited_names else _RESULTS
            names[node] = _name_result(node, [names[arg] for arg in node.args], parts)
    return names


def _name_inputs(chain: Chain) -> dict[Node, str]:
    roles = dict.fromkeys(chain.counters, "counter")
    for target, blend in chain.updates:
        moments = [n for n in ancestors([blend]) if _is_moment(n)]
        roles[target] = f"running_{moments[-1].reduction.result if moments else 'value'}"
    # Last first, so that a norm claims its statistics before the ops within it do.
    for node in reversed(chain.nodes):
        if node.applies("mul") and node.args[0].applies("sub") and node.args[1].applies("rsqrt"):
            roles.setdefault(_beneath_views(node.args[0].args[1]), "mean")
            if (padded := node.args[1].args[0]).applies("add"):
                roles.setdefault(_beneath_views(padded.args[0]), "variance")
        elif node.applies(*_PARAMETERS):
            for arg in node.args:
                if _is_shared_by_the_batch(arg, node):
                    roles.setdefault(_beneath_views(arg), _PARAMETERS[node.function])
    return {node: roles.get(node, "x") for node in chain.inputs if node.op == "input"}


def _name_result(node: Node, operands: list[str], parts: Mapping[tuple[str, str], str]) -> str:
    match node.op:
        case "pointwise":
            if node.function == "mul" and [arg.op for arg in node.args] == ["reduce", "scalar"]:
                return "mean" if operands[0] == "sum" else operands[0]
            known = (parts.get((node.function, name)) for name in reversed(operands))
            return next(filter(None, known), _ARITHMETIC.get(node.function, node.function))
        case "reduce":
            reducer, _, result = node.reduction
            return reducer if result == "value" else result
        case "grad":
            return f"grad_{operands[1 + node.derivative.operand]}"
        case "max_pool_winner":
            return "winner"
        case "resample":
            return MAPS[node.resampling.kind].label
    return operands[0] if node.op in _VIEWS else node.op


def _is_moment(node: Node) -> bool:
    return node.op == "reduce" and node.reduction.reducer == "moments"


def _is_shared_by_the_batch(operand: Node, result: Node) -> bool:
    lacks_dims = len(operand.shape) < len(result.shape)
    return lacks_dims or operand.shape[:1] != result.shape[:1]


def _beneath_views(node: Node) -> Node:
    while node.op in _VIEWS:
        node = node.args[0]
    return node
