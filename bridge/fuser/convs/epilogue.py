"""Finds the chains that torch can do inside a conv: bias, batch norm, a residual and ReLU."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cupy_kernels.convs.epilogue import VECTOR_DTYPES
from cupy_kernels.convs.pose import MOST_ELEMENTS
from cupy_kernels.reductions.ir.nodes import Chain, Node, Output, ancestors

from ..lower.layout import channels_last
from ..lower.lazy import dtype_name
from ..steps import Step, executor_of
from .region import ConvRegion, chain_of, is_channels_last, only_copies, regions_of, substituted


class Affine(NamedTuple):
    """(source + bias - mean) / sqrt(variance + eps) * gamma + beta, along the channels.

    `vectors` has these five inputs of the chain, in that order, and None where there is none.
    """

    source: Node
    vectors: tuple[Node | None, ...]
    eps: float


class Epilogue(NamedTuple):
    """The whole of a chain after a conv. It adds a `residual` only before a ReLU."""

    affine: Affine
    residual: Node | None
    relu: bool


def epilogue_of(region: ConvRegion) -> Epilogue | None:
    """What the chain after the conv does, if torch could do it all."""
    conv, after, pack = region.conv, region.after, 16 // region.conv.dtype.itemsize
    if not after or conv.geometry.transposed or conv.numeric_geometry is None:
        return None
    shape, dtype = conv.output_shape, dtype_name(conv.dtype)
    node = _only_result(after)
    if node is None or node.shape != shape or chain_of(after).outputs[0].dtype != dtype:
        return None
    is_large = max(math.prod(conv.shape), math.prod(shape)) >= MOST_ELEMENTS
    if is_large or shape[1] % pack:
        return None
    relu = node.applies("relu")
    node, output = node.args[0] if relu else node, chain_of(after).inputs[region.place]
    if (affine := affine_of(node)).source is output:
        return Epilogue(affine, None, relu)
    for main, other in _terms(node) if relu else ():
        is_residual = other.op == "input" and (other.shape, other.dtype) == (shape, dtype)
        is_added = (affine := affine_of(main)).source is output and other is not output
        if is_residual and is_added and is_channels_last(shape, _layout(after, other)):
            return Epilogue(affine, other, relu)
    return None


def adds_only_its_bias(region: ConvRegion) -> bool:
    """Whether the chain after the conv, if there is one, does no more than eager's conv does."""
    after = region.after
    if not after:
        return True
    chain = chain_of(after)
    if len(chain.outputs) != 1 or chain.outputs[0].dtype != dtype_name(region.conv.dtype):
        return False
    node = chain.outputs[0].node
    is_sum = node.applies("add") and node.args[0] is chain.inputs[region.place]
    is_bias = region.conv.has_bias and is_sum and len(chain.inputs) == 2
    return only_copies(after) or (is_bias and _vector(node, node.args[1]) is not None)


def affine_of(node: Node) -> Affine:
    """As much of what leads to `node` as is affine in each channel. That may be nothing."""
    node, beta = _peeled(node, "add")
    node, gamma = _peeled(node, "mul")
    mean = variance = None
    eps = 0.0
    if node.applies("mul") and node.args[1].applies("rsqrt"):
        (centred, centre), total = _peeled(node.args[0], "sub"), node.args[1].args[0]
        is_padded = total.applies("add") and total.args[1].op in ("constant", "scalar")
        if centre and is_padded and (variance := _vector(node, total.args[0])):
            node, mean, eps = centred, centre, total.args[1].number
    node, bias = _peeled(node, "add")
    return Affine(node, (bias, mean, variance, gamma, beta), eps)


def _peeled(node: Node, function: str) -> tuple[Node, Node | None]:
    """The two operands, if `node` is this function of a tensor and a vector."""
    vector = _vector(node, node.args[1]) if node.applies(function) else None
    return (node.args[0], vector) if vector else (node, None)


def _vector(whole: Node, node: Node) -> Node | None:
    """The input behind `node`, if that is one number for each channel of `whole`."""
    along = (*whole.shape[1:2], *[1] * (len(whole.shape) - 2))
    source = node.args[0] if node.op == "reshape" else node
    if node.shape not in (along, (1, *along)) or source.op != "input":
        return None
    return source if source.dtype in VECTOR_DTYPES else None


def _layout(step: Step, node: Node) -> tuple[int, ...] | None:
    return step.layouts[chain_of(step).inputs.index(node)]


def _only_result(step: Step) -> Node | None:
    """A chain's result, if it is in channels_last and the chain has no other effect."""
    chain = chain_of(step)
    if len(chain.outputs) != 1 or chain.updates or chain.counters:
        return None
    node, _, strides = chain.outputs[0]
    return node if is_channels_last(node.shape, strides) else None


def _terms(node: Node) -> Sequence[tuple[Node, ...]]:
    """The terms of a sum, in both orders."""
    return [node.args, node.args[::-1]] if node.applies("add") else []


class Split(NamedTuple):
    """A chain that adds two convs, and the same in two `parts`, one for each of the `convs`."""

    whole: Step
    parts: list[Step]
    convs: tuple[Step, Step]


def splits_of(steps: Sequence[Step], registers: Iterator[int]) -> list[Split]:
    """Where a block's shortcut has a conv too, a pointwise one can finish the residual."""
    regions, splits = regions_of(steps), {}
    for region in sorted(regions, key=lambda each: max(each.conv.geometry.stride), reverse=True):
        others = [each for each in regions if each.after is region.after and each is not region]
        node = _only_result(region.after) if region.after and len(others) == 1 else None
        if not (region.after and node and node.applies("relu") and region.conv.is_pointwise):
            continue
        output = chain_of(region.after).inputs[region.place]
        for term, _ in _terms(node.args[0]):
            if term is not output and affine_of(term).source is output:
                parts = _cut(region.after, term, output.dtype, next(registers))
                splits[id(region.after)] = Split(region.after, parts, (region.step, others[0].step))
    return list(splits.values())


def with_splits(steps: Sequence[Step], splits: Sequence[Split]) -> list[Step]:
    parts = {id(split.whole): split.parts for split in splits}
    return [each for step in steps for each in parts.get(id(step), [step])]


def _cut(step: Step, node: Node, dtype: str, register: int) -> list[Step]:
    """A chain that stores `node`, and one that does the rest."""
    chain, strides = chain_of(step), channels_last(node.shape)
    stored = Node("input", (), node.shape, dtype)
    given = dict(zip(chain.inputs, zip(step.reads, step.layouts, strict=True), strict=True))
    given[stored] = register, strides

    def step_of(outputs: tuple[Output, ...], writes: tuple[int, ...], label: str) -> Step:
        used = set(ancestors([outputs[0].node]))
        inputs = tuple(each for each in given if each in used)
        reads, layouts = zip(*map(given.__getitem__, inputs), strict=True)
        return Step(executor_of(Chain(inputs, outputs)), reads, writes, label, layouts=layouts)

    rest = substituted(chain, chain.inputs, {node: stored}).outputs
    first = step_of((Output(node, dtype, strides),), (register,), "its own bias and norm")
    return [first, step_of(rest, step.written, step.label)]
