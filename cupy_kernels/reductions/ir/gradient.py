"""Reverse-mode differentiation of a chain, into another chain that runs on the same skeletons.

Backward reads the forward inputs, and the results of reductions and pools, which are small and
which forward keeps. It recomputes everything else. It uses these ops beside those of ir.py:

| op              | args               | value                                                  |
|-----------------|--------------------|--------------------------------------------------------|
| grad            | g, operands        | g times the derivative of an op by one of its operands |
| slice           | g                  | a piece of the gradient of a cat                       |
| max_pool_winner | x                  | the number of each window's largest tap                |
| unpool          | g, winner if a max | the gradient of a pool                                 |
| copy            | x                  | x, stored in the layout of the pool's input            |
"""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from .builder import Builder, Operand, reduced_count
from .names import name_values
from .nodes import REDUCERS, Chain, Cut, Derivative, Detail, Node, Output, Shape
from .pointwise import TESTS

_KEPT = ("reduce", "max_pool", "max_pool_winner", "avg_pool")
# Positions are counted in floating point, which is exact up to here.
_MOST_POSITIONS = {"float32": 2**24, "float64": 2**53}


class NoGradientKernel(NotImplementedError):
    """The gradient is past a limit of the kernels, and has to come from the torch formula."""


class Gradient(NamedTuple):
    """`chain` takes the forward inputs `reads`, the nodes `kept`, then the outputs' gradients.

    It returns the gradients of the inputs `reached`. All three index the forward chain.
    """

    chain: Chain
    reads: list[int]
    kept: list[Node]
    reached: list[int]


def differentiate(
    forward: Chain,
    wanted: Mapping[int, Shape],
    whole: Gradient | None = None,
    unused: Container[int] = (),
) -> Gradient:
    """The gradients of the inputs whose indices are in `wanted`, with the strides given there.

    Given the `whole` gradient, it takes the same tensors, but leaves out the outputs `unused`.
    """
    tape = _Tape(forward, [forward.inputs[index] for index in wanted])
    for node in whole.kept if whole else ():
        tape.adopt(node)
    upstream = [tape.input(output.node.shape, output.dtype) for output in forward.outputs]
    for index, output in enumerate(forward.outputs):
        if index not in unused:
            tape.give(output.node, upstream[index])
    for node in reversed(forward.nodes):
        if node in tape.gradients and node.args:
            tape.pass_back(node)

    # The largest first: its kernels are the ones that the others join.
    reached = [index for index in wanted if forward.inputs[index] in tape.gradients]
    reached.sort(key=lambda index: -forward.inputs[index].numel)
    outputs = tuple(
        Output(tape.gradients[forward.inputs[i]], forward.inputs[i].dtype, wanted[i])
        for i in reached
    )
    kept = whole.kept if whole else tape.kept_for([output.node for output in outputs])
    # These include the inputs of kept nodes, which only a second derivative reads.
    used = set(Chain((), outputs).nodes)
    reads = whole.reads if whole else [i for i, node in enumerate(forward.inputs) if node in used]
    inputs = (*(forward.inputs[index] for index in reads), *kept, *upstream)
    chain = Chain(inputs, outputs, (), (), forward.compute_dtype, _names(forward, tape, upstream))
    return Gradient(chain, reads, kept, reached)


def _names(forward: Chain, tape: _Tape, upstream: Sequence[Node]) -> dict[Node, str]:
    """Forward's names, and `grad_` before a value's name for its gradient."""
    names = name_values(forward)
    # A sum hands one gradient to both operands. It is named after the first input that gets it.
    for node in (*reversed(forward.nodes), *reversed(forward.inputs)):
        if node in tape.gradients:
            names[tape.gradients[node]] = f"grad_{names[node]}"
    return names | dict.fromkeys(upstream, "grad_y")


def dependents(chain: Chain, inputs: Sequence[Node]) -> set[Node]:
    """The inputs, and the nodes through which a gradient can flow to them."""
    found = set(inputs)
    for node in chain.nodes:
        if found.intersection(node.args) and not _stops_gradients(node):
            found.add(node)
    return found


def _stops_gradients(node: Node) -> bool:
    if node.op == "reduce":
        # A softmax does not depend on its shift, so the shift needs no gradient.
        return node.reduction.result == "peak" or REDUCERS[node.reduction.reducer].gives_position
    return node.op == "detach" or node.applies(*TESTS)


def _is_kept(node: Node) -> bool:
    return node.op in _KEPT or (node.op == "resample" and 4 * node.numel <= node.args[0].numel)


class _Tape(Builder):
    def __init__(self, forward: Chain, wanted: Sequence[Node]) -> None:
        super().__init__()
        self.compute_dtype = forward.compute_dtype
        self.gradients: dict[Node, Node] = {}
        self.active = dependents(forward, wanted)
        self.keepable = {node for node in forward.nodes if _is_kept(node)}
        for node in forward.nodes:
            self.adopt(node)

    def kept_for(self, roots: list[Node]) -> list[Node]:
        seen, stack = dict.fromkeys(roots), list(roots)
        while stack:
            node = stack.pop()
            if node not in self.keepable:
                stack.extend(arg for arg in node.args if arg not in seen)
                seen.update(dict.fromkeys(node.args))
        return [node for node in seen if node in self.keepable]

    def give(self, node: Node, gradient: Node) -> None:
        """Adds to a node's gradient, summed over the dims along which the node was broadcast."""
        if node not in self.active:
            return
        padded = (1,) * (len(gradient.shape) - len(node.shape)) + node.shape
        dims = [dim for dim, size in enumerate(gradient.shape) if size != padded[dim]]
        gradient = self.reshape(self._sum(gradient, dims) if dims else gradient, node.shape)
        earlier = self.gradients.get(node)
        self.gradients[node] = gradient if earlier is None else self.add(earlier, gradient)

    def pass_back(self, node: Node) -> None:
        g, x = self.gradients[node], node.args[0]
        match node.op:
            case "pointwise":
                for index, arg in enumerate(node.args):
                    if arg in self.active:
                        self.give(arg, self._of_pointwise(node, index, g))
            case "reduce":
                self.give(x, self.expand(self._of_reduce(node, g), x.shape))
            case "max_pool" | "avg_pool":
                args = [self.node("copy", [g], g.shape)]
                if node.op == "max_pool":
                    args.append(self._kept("max_pool_winner", node, node.window))
                self.give(x, self.node("unpool", args, x.shape, node.window))
            case "resample":
                self.give(x, self.resample(g, node.resampling._replace(fill=0.0, transposed=True)))
            case "cat":
                dim, start = node.cut
                for piece in node.args:
                    self.give(piece, self._slice(g, piece.shape, Cut(dim, start)))
                    start += piece.shape[dim]
            case "expand":
                self.give(x, g)
            case "reshape":
                self.give(x, self.reshape(g, x.shape))
            case "permute":
                self.give(x, self.permute(g, [node.order.index(d) for d in range(len(x.shape))]))
            case "cast":
                self.give(x, self.cast(g, node.dtype))
            case _:
                raise NoGradientKernel(f"{node} has no rule here")

    def _sum(self, x: Node, dims: Sequence[int]) -> Node:
        """Takes constant factors out of the sum. The four sums of a batch norm then become two."""

        def is_constant(factor: Node) -> bool:
            padded = (1,) * (len(x.shape) - len(factor.shape)) + factor.shape
            return all(padded[dim] == 1 for dim in dims)

        def split(product: Node, depth: int) -> tuple[Node, list[Node]]:
            """The part of a product that varies along dims, and its constant factors."""
            if not product.applies("mul", "neg") or depth > 4:
                return product, []
            factors = [*product.args, *([self.constant(-1)] if product.applies("neg") else [])]
            parts = [split(factor, depth + 1) for factor in factors if not is_constant(factor)]
            constants = [*filter(is_constant, factors), *(c for _, more in parts for c in more)]
            return functools.reduce(self.mul, (varying for varying, _ in parts)), constants

        varying, constants = split(x, 0)
        if varying.shape != x.shape:
            varying, constants = x, []
        return functools.reduce(self.mul, constants, self.reduce("sum", varying, dims))

    def _of_pointwise(self, node: Node, index: int, g: Node) -> Node:
        # Arithmetic is spelled out, so that backward does not keep an operand that it never reads.
        match node.function, index:
            case ("add" | "frac", _) | ("sub", 0):
                return g
            case ("neg", _) | ("sub", 1):
                return self.pointwise("neg", g)
            case "mul", _:
                return self.mul(g, node.args[1 - index])
            case "sign" | "floor" | "ceil" | "round" | "trunc", _:
                return self.pointwise("where", 0, g, 0)
            case "lerp", 0 | 1:
                return self.mul(g, node.args[2] if index else self.sub(1, node.args[2]))
            case "where", _:
                return self.pointwise("where", node.args[0], *((g, 0) if index == 1 else (0, g)))
            case "div", 0:
                return self.pointwise("div", g, node.args[1])
            case "div", 1:
                return self.mul(self.pointwise("neg", g), self.pointwise("div", node, node.args[1]))
        return self.node("grad", [g, *node.args], node.shape, Derivative(node.function, index))

    def _of_reduce(self, node: Node, g: Node) -> Node:
        x, (reducer, dims, result) = node.args[0], node.reduction
        match reducer, result:
            case "sum", _:
                return g
            case "prod", _:
                return self.mul(g, self._product_of_others(x, dims))
            case "amax" | "amin" | "max_all" | "min_all", _:
                ties = self.pointwise("eq", x, node)
                if reducer.endswith("_all"):
                    ties = self._where_same(x, node, self.constant(1), 0)
                return self.mul(self.pointwise("div", g, self.reduce("sum", ties, dims)), ties)
            case "max" | "min", _:
                if reduced_count(node) > _MOST_POSITIONS[self.compute_dtype]:
                    raise NoGradientKernel(f"{reducer} over {reduced_count(node)} elements")
                position = self.position(x.shape, dims)
                first = self.reduce("amin", self._where_same(x, node, position, math.inf), dims)
                return self._where_same(self.expand(position, x.shape), first, g, 0)
            case "moments", "mean":
                return self.mul(g, self.scalar(1 / reduced_count(node)))
            case "moments", "variance":
                centered = self.sub(
                    x, self._kept("reduce", node, node.reduction._replace(result="mean"))
                )
                return self.mul(self.mul(g, self.scalar(2 / reduced_count(node))), centered)
            case "softmax", "total":
                peak = self._kept("reduce", node, node.reduction._replace(result="peak"))
                return self.mul(g, self.pointwise("exp", self.sub(x, peak)))
            case "softmax", "logsumexp":
                return self.mul(g, self.pointwise("exp", self.sub(x, node)))
        raise NoGradientKernel(f"the reducer {reducer} has no rule here")

    def _product_of_others(self, x: Node, dims: Sequence[int]) -> Node:
        """The product over x, divided by each element, with the zeros counted apart."""
        is_zero = self.pointwise("eq", x, 0)
        factors = self.pointwise("where", is_zero, 1, x)
        others = self.pointwise("div", self.reduce("prod", factors, dims), factors)
        meets_zero = self.pointwise("gt", self.reduce("sum", is_zero, dims), is_zero)
        return self.pointwise("where", meets_zero, 0, others)

    def _kept(self, op: str, sibling: Node, detail: Detail) -> Node:
        """Another result of the computation that gives `sibling`, which forward then keeps too."""
        node = self.node(op, sibling.args, sibling.shape, detail)
        self.keepable.add(node)
        return node

    def _slice(self, g: Node, shape: Shape, cut: Cut) -> Node:
        """A slice is read from memory, so that of a sum is taken of its terms."""
        if g.applies("add") and all(term.shape == g.shape for term in g.args):
            return self.add(*(self._slice(term, shape, cut) for term in g.args))
        return self.node("slice", [g], shape, cut)

    def _where_same(self, a: Node, b: Node, then: Node, otherwise: Operand) -> Node:
        other = otherwise if isinstance(otherwise, Node) else self.constant(otherwise)
        return self.node("pointwise", [a, b, then, other], a.shape, "where_same")
