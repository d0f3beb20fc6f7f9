"""The variants of a conv and the chain after it, each as steps."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, get_args

from cupy_kernels.convs.dims import Form
from cupy_kernels.convs.pose import Pose
from cupy_kernels.reductions.ir.nodes import Chain, Node, Output, dense_strides

from ..lower.layout import channels_last, same_layout
from ..lower.lazy import dtype_name
from ..steps import Step, executor_of
from .conv import Conv
from .posed import PosedConv
from .region import ConvRegion, chain_of, substituted

LAYOUTS = ("channels_last", "contiguous")
FORMS = get_args(Form)
FOLDS = (1, 2, 4, 8)

# Folding fills the tensor cores' tiles, which are between these many output channels wide.
_FEWEST_OUTPUTS, _MOST_OUTPUTS = 64, 256
# The most channels that a cell may have, and that a pixel may bring to overlapping ones.
_MOST_INPUTS = 512
_MOST_INPUTS_OF_A_WINDOW = 32
# A posed conv may do this many times the arithmetic, and read this many times the elements.
_MOST_WASTE, _MOST_GROWTH = 10, 2
# Up to these channels, cells are gathered from any layout as fast as from channels_last.
_FEW_CHANNELS = 16


class Variant(NamedTuple):
    """The conv as given, in one of `LAYOUTS`, or else the arguments of a `Pose`."""

    form: Any = "channels_last"
    fold: int = 1
    flat: bool = False


def promising_variants(region: ConvRegion) -> list[Variant]:
    """The variants that are worth measuring, the usual one first."""
    conv, variants = region.conv, [Variant()]
    if region.before and not _reads_channels_last(region.before):
        variants.append(Variant("contiguous"))
    if conv.geometry.groups > 1:
        return variants
    seen = set()
    for flat, fold, form in itertools.product({False, len(conv.shape) == 5}, FOLDS, FORMS):
        pose = Pose(conv.problem, form, fold, flat)
        shapes = pose.input_shape[1], pose.weight_shape, flat  # A view comes before its copy.
        if shapes not in seen and _is_promising(pose, Variant(form, fold, flat)):
            seen.add(shapes)
            variants.append(Variant(form, fold, flat))
    return variants


def _is_promising(pose: Pose, variant: Variant) -> bool:
    problem, (outputs, inputs) = pose.problem, pose.weight_shape[:2]
    given = problem.batch * problem.inputs * math.prod(dim.input for dim in problem.dims)
    largest = max(given, math.prod(pose.result_shape))
    if not pose.fits or pose.waste > _MOST_WASTE:
        return False
    if math.prod(pose.input_shape) > _MOST_GROWTH * largest:
        return False
    if (variant.form != "pixels" or variant.flat) and inputs > _MOST_INPUTS:
        return False
    if variant.form == "windows" and problem.inputs * pose.dims[0].cell > _MOST_INPUTS_OF_A_WINDOW:
        return False
    if variant.fold == 1:
        return problem.transposed or variant.flat or inputs != problem.inputs
    is_wide_enough = outputs >= _FEWEST_OUTPUTS or variant.fold == FOLDS[-1]
    return variant.form != "pixels" and is_wide_enough and outputs <= _MOST_OUTPUTS


def steps_of(region: ConvRegion, variant: Variant, registers: Iterator[int]) -> list[Step]:
    """The region's steps, done in `variant` if that can be, and else as they were."""
    conv = region.conv
    if variant.form == "contiguous" and region.before:
        return _contiguous(region, region.before, registers)
    if variant.form in FORMS and conv.geometry.groups == 1:
        pose = Pose(conv.problem, variant.form, variant.fold, variant.flat and len(conv.shape) == 5)
        if pose.fits:
            return _posed(region, pose, registers)
    return region.steps


def _contiguous(region: ConvRegion, before: Step, registers: Iterator[int]) -> list[Step]:
    chain, conv = chain_of(before), dataclasses.replace(region.conv, contiguous=True)
    step = _described(region.step._replace(function=conv), "in the contiguous layout")
    (node, dtype, _), wanted = chain.outputs[0], dense_strides(conv.shape)
    given = before.layouts[0]
    if _only_copies(before) and node.dtype == dtype and given == wanted:
        head = [step._replace(reads=(*before.reads, step.reads[1]))]
    else:
        relaid = dataclasses.replace(chain, outputs=(Output(node, dtype, wanted),))
        head = [before._replace(function=executor_of(relaid)), step]
    result = Node("input", (), conv.output_shape, dtype_name(conv.dtype))
    return _followed(region, head, result, dense_strides(result.shape), result, registers)


def _posed(region: ConvRegion, pose: Pose, registers: Iterator[int]) -> list[Step]:
    conv, before, reads = region.conv, region.before, region.step.reads
    x_dtype, x_strides = dtype_name(conv.dtype), channels_last(conv.shape)
    if before and _only_copies(before) and pose.copies and conv.shape[1] <= _FEW_CHANNELS:
        x_dtype, x_strides = chain_of(before).inputs[0].dtype, before.layouts[0] or x_strides
        reads, before = (*before.reads, reads[1]), None
    posed = PosedConv(conv, pose, x_dtype, x_strides)
    step = _described(region.step._replace(function=posed, reads=reads), _in_words(conv, pose))
    head = [before, step] if before else [step]
    result = output = Node("input", (), posed.shape, dtype_name(conv.dtype))
    if posed.phases:
        output = Node("interleave", (result,), conv.output_shape, posed.phases)
    return _followed(region, head, result, posed.strides, output, registers)


def _followed(
    region: ConvRegion,
    head: list[Step],
    result: Node,
    strides: tuple[int, ...],
    output: Node,
    registers: Iterator[int],
) -> list[Step]:
    """`head`, and a chain that finds the conv's `output` in the `result` of its last step."""
    if after := region.after:
        chain, place = chain_of(after), region.place
        inputs = [*chain.inputs[:place], result, *chain.inputs[place + 1 :]]
        chain = substituted(chain, inputs, {chain.inputs[place]: output})
        layouts = (*after.layouts[:place], strides, *after.layouts[place + 1 :])
        return [*head, after._replace(function=executor_of(chain), layouts=layouts)]
    expected = channels_last(output.shape)
    if output is result and same_layout(output.shape, strides, expected):
        return head
    copy = executor_of(Chain((result,), (Output(output, result.dtype, expected),)))
    between = next(registers)
    last = Step(copy, (between,), region.step.written, "change of layout", layouts=(strides,))
    return [*head[:-1], head[-1]._replace(writes=between), last]


def _only_copies(step: Step) -> bool:
    """Whether a chain gives its one input again, in another layout or a narrower dtype."""
    chain = chain_of(step)
    return chain.inputs == (chain.outputs[0].node,) and chain.compute_dtype == "float32"


def _reads_channels_last(step: Step) -> bool:
    pairs = zip(chain_of(step).inputs, step.layouts, strict=True)
    node, strides = max(pairs, key=lambda pair: pair[0].numel)
    if strides is None or len(node.shape) < 3:
        return False
    return same_layout(node.shape, strides, channels_last(node.shape))


def _described(step: Step, how: str) -> Step:
    return step._replace(reason=step.reason.replace("in channels_last", how))


def _in_words(conv: Conv, pose: Pose) -> str:
    rank = 2 if pose.flat else len(conv.shape) - 2
    outputs, inputs, *kernel = pose.weight_shape
    size = "x".join(map(str, kernel[-rank:]))
    return f"posed as a plain {size} conv from {inputs} to {outputs} channels"
