"""The steps that do a conv and its chains in one variant."""

import dataclasses
from collections.abc import Iterator

from bridge.ops.chain import Executor
from cupy_kernels.convs.epilogue import Folding
from cupy_kernels.convs.flip import Flip
from cupy_kernels.convs.pose import Merge, Pose
from cupy_kernels.reductions.ir.nodes import Chain, Node, Output, Shape, dense_strides

from ..lower.layout import channels_last, same_layout
from ..lower.lazy import dtype_name
from ..steps import Step, executor_of
from .bands import BandedConv, bands_of
from .conv import Conv, EagerConv, MatmulConv
from .epilogue import adds_only_its_bias, epilogue_of
from .flipped import FlippedConv
from .fused import FoldWeights, FusedConv
from .posed import MergedConv, PosedConv
from .region import (
    ConvRegion,
    chain_of,
    is_channels_last,
    only_copies,
    repeats_of,
    substituted,
    with_chain,
)
from .taps import TapsConv, taps_of
from .variants import EAGER, FEW_CHANNELS, FLIPPED, FORMS, UPSAMPLING, Variant, can_fuse, can_merge


def steps_of(region: ConvRegion, variant: Variant, registers: Iterator[int]) -> list[Step]:
    """The region's steps, done in `variant` if that can be, and else as they were."""
    conv = region.conv
    if variant.fused and can_fuse(region, variant):
        return _fused(region, variant, registers)
    if variant == EAGER:
        return _eager(region, registers)
    if variant.form == "contiguous" and region.before:
        return _contiguous(region, registers)
    if variant.form == "matmul" and conv.is_pointwise:
        return with_function(region, MatmulConv(conv), in_words(conv, variant))
    if variant.merge > 1 and can_merge(conv.problem, variant.merge):
        function = MergedConv(conv, Merge(conv.problem, variant.merge))
        return with_function(region, function, in_words(conv, variant))
    if variant == FLIPPED and Flip(conv.problem).fits:
        return with_function(region, FlippedConv(conv), in_words(conv, variant))
    if taps := taps_of(conv, variant.form):
        return with_function(region, TapsConv(conv, taps), in_words(conv, variant))
    if variant.form == "bands" and (bands := bands_of(conv)):
        return with_function(region, BandedConv(conv, bands), in_words(conv, variant))
    if variant == UPSAMPLING and (repeats := repeats_of(region)):
        folded = upsampling_pose(conv, repeats)
        return (
            posed_steps(before_upsampling(region), folded, registers)
            if folded.fits
            else region.steps
        )
    if pose := pose_of(conv, variant):
        return posed_steps(region, pose, registers)
    return region.steps


def pose_of(conv: Conv, variant: Variant) -> Pose | None:
    """The pose that a variant names, if the conv can take it."""
    if variant.form not in FORMS or conv.geometry.groups > 1:
        return None
    flat = variant.flat and len(conv.shape) == 5
    pose = Pose(conv.problem, variant.form, variant.fold, flat, variant.rows)
    return pose if pose.fits else None


def with_function(region: ConvRegion, function: object, how: str) -> list[Step]:
    """The region's steps, with another function that takes and gives what the conv does."""
    assert callable(function)
    new = _described(region.step._replace(function=function), how)
    return [new if step is region.step else step for step in region.steps]


def _fused(region: ConvRegion, variant: Variant, registers: Iterator[int]) -> list[Step]:
    conv, after, epilogue = region.conv, region.after, epilogue_of(region)
    assert after and epilogue
    (_, vectors, eps), residual, relu = epilogue
    register_of = dict(zip(chain_of(after).inputs, after.reads, strict=True))
    folding = Folding(
        Merge(conv.problem, variant.merge),
        max(len(conv.shape) - 2, 2),
        dtype_name(conv.weight_dtype),
        tuple(vector.dtype if vector else None for vector in vectors),
        eps,
    )
    given = (region.step.reads[1], *(register_of[vector] for vector in vectors if vector))
    folded = next(registers), next(registers), next(registers)
    reason = "they are made anew for the convs that follow"
    fold = Step(FoldWeights(conv, [folding]), given, folded, "folded weights", reason)
    step = Step(
        FusedConv(conv, folding, relu, variant.form == "matmul"),
        (*region.step.reads, *folded, *([register_of[residual]] if residual else [])),
        after.written[0],
        region.step.label,
        f"a conv, {in_words(conv, variant)}, which also does {after.label}",
    )
    return [*filter(None, [region.before]), fold, step]


def _eager(region: ConvRegion, registers: Iterator[int]) -> list[Step]:
    conv, after = region.conv, region.after
    head, x = _input_in(region, conv.eager_strides(conv.shape), registers, conv.eager_input)
    step = region.step._replace(function=EagerConv(conv), reads=(x, region.step.reads[1]))
    result = Node("input", (), conv.output_shape, dtype_name(conv.dtype))
    strides = conv.eager_strides(result.shape)
    if not (after and adds_only_its_bias(region)):
        head.append(_described(step, "in eager torch's layout"))
        return followed(region, head, result, strides, result, registers)
    bias = [read for read in after.reads if read != step.written[0]]
    reason = "a conv, as eager torch runs it"
    head.append(step._replace(reads=(*step.reads, *bias), writes=after.written[0], reason=reason))
    wanted = chain_of(after).outputs[0].strides or dense_strides(result.shape)
    return _laid_out(head, result, strides, result, wanted, registers)


def _contiguous(region: ConvRegion, registers: Iterator[int]) -> list[Step]:
    conv = dataclasses.replace(region.conv, contiguous=True)
    head, x = _input_in(region, dense_strides(conv.shape), registers)
    step = region.step._replace(function=conv, reads=(x, region.step.reads[1]))
    head.append(_described(step, "in the contiguous layout"))
    result = Node("input", (), conv.output_shape, dtype_name(conv.dtype))
    return followed(region, head, result, dense_strides(result.shape), result, registers)


def _input_in(
    region: ConvRegion, wanted: Shape, registers: Iterator[int], as_good: Shape = ()
) -> tuple[list[Step], int]:
    """The steps that give the conv's input in other strides, and its register.

    With `as_good`, an input that lies so is taken as it is, even if autocast has yet to narrow it.
    """
    conv, before, x = region.conv, region.before, region.step.reads[0]
    dtype = dtype_name(conv.dtype)
    if before and _is_needless(before, dtype) and (given := before.layouts[0]) is not None:
        fits = same_layout(conv.shape, given, wanted) or given == as_good
        if fits and (as_good or chain_of(before).inputs[0].dtype == dtype):
            return [], before.reads[0]
    if same_layout(conv.shape, channels_last(conv.shape), wanted):
        return [before] if before else [], x
    if before:
        chain = chain_of(before)
        relaid = dataclasses.replace(chain, outputs=(chain.outputs[0]._replace(strides=wanted),))
        return [with_chain(before, relaid)], x
    if as_good and is_channels_last(conv.shape, as_good):
        return [], x
    node = Node("input", (), conv.shape, dtype)
    copy = _copy(node, channels_last(conv.shape), node, wanted, x, next(registers))
    return [copy], copy.written[0]


def _is_needless(before: Step, dtype: str) -> bool:
    """Whether it only copies, and backward could keep the original, or else autocast's copy."""
    assert isinstance(before.function, Executor)
    is_narrowed = chain_of(before).inputs[0].dtype != dtype
    return only_copies(before) and (is_narrowed or not before.function.exposed)


def upsampling_pose(conv: Conv, repeats: Shape) -> Pose:
    """The conv reads the pixels before they are repeated, and each phase has its own weight."""
    dims = zip(conv.problem.dims, (1, 1, *repeats)[-3:], strict=True)
    smaller = tuple(dim._replace(input=dim.input // n, repeat=n) for dim, n in dims)
    return Pose(conv.problem._replace(dims=smaller), "pixels")


def before_upsampling(region: ConvRegion) -> ConvRegion:
    """The region, whose first chain now stops short of its upsampling."""
    assert region.before
    chain, dtype = chain_of(region.before), dtype_name(region.conv.dtype)
    source = chain.outputs[0].node.args[0]
    stored = Output(source, dtype, channels_last(source.shape))
    before = with_chain(region.before, dataclasses.replace(chain, outputs=(stored,)))
    step = _described(region.step, "with the upsampling before it, in channels_last")
    is_ready = _is_needless(before, dtype) and is_channels_last(source.shape, before.layouts[0])
    if is_ready and source.dtype == dtype:
        return region._replace(
            before=None, step=step._replace(reads=(*before.reads, step.reads[1]))
        )
    return region._replace(before=before, step=step)


def posed_steps(region: ConvRegion, pose: Pose, registers: Iterator[int]) -> list[Step]:
    conv, before, reads = region.conv, region.before, region.step.reads
    x_dtype, x_strides = dtype_name(conv.dtype), channels_last(conv.shape)
    if before and only_copies(before) and pose.copies and conv.shape[1] <= FEW_CHANNELS:
        x_dtype, x_strides = chain_of(before).inputs[0].dtype, before.layouts[0] or x_strides
        reads, before = (*before.reads, reads[1]), None
    posed = PosedConv(conv, pose, x_dtype, x_strides)
    step = _described(region.step._replace(function=posed, reads=reads), _pose_in_words(conv, pose))
    head = [before, step] if before else [step]
    result = output = Node("input", (), posed.shape, dtype_name(conv.dtype))
    if posed.phases:
        output = Node("interleave", (result,), conv.output_shape, posed.phases)
    return followed(region, head, result, posed.strides, output, registers)


def followed(
    region: ConvRegion,
    head: list[Step],
    result: Node,
    strides: Shape,
    output: Node,
    registers: Iterator[int],
) -> list[Step]:
    """`head`, and a chain that finds the conv's `output` in the `result` of its last step."""
    if not (after := region.after):
        return _laid_out(head, result, strides, output, channels_last(output.shape), registers)
    chain, place = chain_of(after), region.place
    inputs = [*chain.inputs[:place], result, *chain.inputs[place + 1 :]]
    chain = substituted(chain, inputs, {chain.inputs[place]: output})
    layouts = (*after.layouts[:place], strides, *after.layouts[place + 1 :])
    return [*head, with_chain(after, chain)._replace(layouts=layouts)]


def _laid_out(
    head: list[Step],
    result: Node,
    strides: Shape,
    output: Node,
    wanted: Shape,
    registers: Iterator[int],
) -> list[Step]:
    """`head`, whose last register then holds `output` with the `wanted` strides."""
    if output is result and same_layout(output.shape, strides, wanted):
        return head
    between = next(registers)
    copy = _copy(result, strides, output, wanted, between, head[-1].written[0])
    return [*head[:-1], head[-1]._replace(writes=between), copy]


def _copy(source: Node, strides: Shape, node: Node, wanted: Shape, read: int, write: int) -> Step:
    copy = executor_of(Chain((source,), (Output(node, source.dtype, wanted),)))
    return Step(copy, (read,), (write,), "change of layout", layouts=(strides,))


def _described(step: Step, how: str) -> Step:
    return step._replace(reason=step.reason.replace("in channels_last", how))


def in_words(conv: Conv, variant: Variant) -> str:
    """How a variant in channels_last runs the conv, for `explain`."""
    if pose := pose_of(conv, variant):
        return _pose_in_words(conv, pose)
    if variant == FLIPPED:
        return "as a plain conv with the flipped weight"
    if taps := taps_of(conv, variant.form):
        moved = "as a matmul for each row of taps"
        return moved if taps.by_rows else "with its columns of taps in the output channels"
    if variant.form == "bands":
        return "as banded matrices"
    if variant.merge > 1:
        return f"with every {variant.merge} groups merged"
    return "as a matmul" if variant.form == "matmul" else "in channels_last"


def _pose_in_words(conv: Conv, pose: Pose) -> str:
    rank = 2 if pose.flat else len(conv.shape) - 2
    outputs, inputs, *kernel = pose.weight_shape
    size = "x".join(map(str, kernel[-rank:]))
    return f"posed as a plain {size} conv from {inputs} to {outputs} channels"
