"""The variants in which a conv can run, and those of them that are worth measuring."""

import itertools
import math
from typing import Any, NamedTuple, get_args

from cupy_kernels.convs.dims import Form
from cupy_kernels.convs.flip import Flip
from cupy_kernels.convs.pose import Merge, Pose, Problem
from cupy_kernels.convs.weight_gradient import has_weight_gradient

from .bands import is_worth_banding
from .conv import Conv
from .epilogue import adds_only_its_bias, epilogue_of
from .region import ConvRegion, alone, reads_channels_last, repeats_of
from .taps import TAP_FORMS, promising_tap_forms

SIMPLE_FORMS = (
    *("channels_last", "contiguous", "eager", "matmul", "upsampling", "flipped", "bands"),
    *TAP_FORMS,
)
FORMS = (*get_args(Form), "blocks")
FOLDS = (1, 2, 4, 8)

# Folding fills the tensor cores' tiles, which are between these many output channels wide.
_FEWEST_OUTPUTS, _FULL_OUTPUTS, _MOST_OUTPUTS = 64, 128, 256
# The most channels that a cell may have, and that a pixel may bring to overlapping ones.
_MOST_INPUTS = 512
_MOST_INPUTS_OF_A_WINDOW = 32
# A posed conv may do this many times the arithmetic, and read this many times the elements.
_MOST_WASTE, _MOST_GROWTH = 10, 2
# cuDNN's fastest kernels take no longer stride, and in 3-d no deeper window.
_MOST_STRIDE, _MOST_DEPTH = 8, 3
# Up to these output channels, a copy of the result or of its gradient may pay.
_FEW_OUTPUTS = 32
# Up to these channels, cells are gathered from any layout as fast as from channels_last.
FEW_CHANNELS = 16
# From these many channels on, cuDNN's own kernels fill the tensor cores.
_WIDE_CHANNELS = 64
# With this many times as many inputs as outputs, a weight gradient may exchange its operands.
_LOPSIDED = 4
# Groups are merged to about these many channels, and at most so many into one.
_MERGED_WIDTHS, _MOST_MERGED = (16, 32, 64, 128, 256), 32
# In a narrower group, ReLU would too often leave all channels zero, which looks like a lost NaN.
_NARROWEST_FUSED = 16


class Variant(NamedTuple):
    """A form of `SIMPLE_FORMS`, or else the arguments of a `Pose`.

    Attributes:
        merge: in channels_last, how many groups become one.
        fused: in channels_last or as a matmul, torch does the chain after the conv too.
        exchanged: for a weight gradient, the pose is that of the transposed one of the conv and
            its adjoint, and not of the plain one.
    """

    form: Any = "channels_last"
    fold: int = 1
    flat: bool = False
    merge: int = 1
    fused: bool = False
    rows: int = 1
    exchanged: bool = False

    def __str__(self) -> str:
        extras = {
            f" by {self.fold}": self.fold > 1,
            f" in {self.rows} rows": self.rows > 1,
            " flat": self.flat,
            " exchanged": self.exchanged,
            f" merging {self.merge}": self.merge > 1,
            " with its epilogue": self.fused,
        }
        return str(self.form) + "".join(words for words, holds in extras.items() if holds)


EAGER, UPSAMPLING, FLIPPED = Variant("eager"), Variant("upsampling"), Variant("flipped")


def promising_variants(region: ConvRegion, matmul: bool = True) -> list[Variant]:
    """The variants that are worth measuring: the usual one, then the likeliest winners."""
    conv, variants = region.conv, [Variant()]
    problem = conv.problem
    is_converted = region.before is not None and not reads_channels_last(region.before)
    if adds_only_its_bias(region) and (not conv.eager_last or (conv.has_bias and region.after)):
        variants.append(EAGER)
    if is_converted and (EAGER not in variants or conv.has_bias or conv.eager_last):
        variants.append(Variant("contiguous"))
    others = [Variant("matmul")] * (matmul and conv.is_pointwise)
    merges, is_usual = [Variant(merge=n) for n in _merges(problem)], _is_usual_depthwise(problem)
    fusing = (Variant(), *others, *(merges[:1] if is_usual else merges))
    fused = [variant._replace(fused=True) for variant in fusing]
    others += [] if is_usual else merges
    variants += [UPSAMPLING] * bool(repeats_of(region))
    variants += [variant for variant in fused if can_fuse(region, variant)]
    variants += [FLIPPED] * _is_worth_flipping(problem)
    variants += [Variant("bands")] * is_worth_banding(conv)
    variants += map(Variant, promising_tap_forms(conv, matmul))
    return variants + others + _poses(problem, len(conv.shape) == 5)


def pass_variants(conv: Conv, matmul: bool) -> list[Variant]:
    """The same for a forward pass in training, or for the conv that gives a data gradient."""
    variants = promising_variants(alone(conv, ""), matmul)
    return [variant for variant in variants if _may_win(conv, variant, is_weight=False)]


def weight_variants(plain: Conv, transposed: Problem, matmul: bool) -> list[Variant]:
    """The same for the weight gradient, which a conv and its adjoint have in common."""
    problem, is_3d = plain.problem, len(plain.shape) == 5
    is_strided = any(dim.stride > 1 for dim in problem.dims)
    merges = _merges(problem)
    if _is_usual_depthwise(problem):
        merges = merges[:is_strided]  # Its kernel for this pass does not take every stride.
    variants = [Variant(), *[Variant("matmul")] * (matmul and plain.is_pointwise)]
    variants += [Variant(merge=count) for count in merges]
    # The input is read once for each tap, so it had better be the operand with fewer channels.
    if problem.inputs >= _LOPSIDED * problem.outputs and not (is_strided or plain.is_pointwise):
        variants += [each._replace(exchanged=True) for each in _poses(transposed, is_3d, True)]
    variants += _poses(problem, is_3d, True)
    return [variant for variant in variants if _may_win(plain, variant, is_weight=True)]


def _may_win(conv: Conv, variant: Variant, is_weight: bool) -> bool:
    """False for the poses that have lost every race in training."""
    problem = conv.problem
    if variant.fold > 1 and variant.fold * problem.outputs > _FULL_OUTPUTS and not is_weight:
        return False
    if variant.form not in FORMS or variant.form == "patches" or not _is_tended(problem):
        return True
    channels = min(problem.inputs, problem.outputs)
    if set(conv.weight_shape[2:]) == {1}:
        return is_weight and channels < _WIDE_CHANNELS // 2
    is_flip = problem.transposed and variant == Variant("pixels") and max(conv.geometry.stride) == 1
    return channels < _WIDE_CHANNELS or (is_flip and channels == _WIDE_CHANNELS)


def can_fuse(region: ConvRegion, variant: Variant) -> bool:
    """Whether torch has one call for the conv in this variant and the chain after it."""
    conv, epilogue = region.conv, epilogue_of(region)
    if epilogue is None or not can_merge(conv.problem, variant.merge):
        return False
    if conv.output_shape[1] * variant.merge < _NARROWEST_FUSED * conv.geometry.groups:
        return False
    if variant.form == "matmul":
        return conv.is_pointwise and epilogue.residual is None
    return variant.form == "channels_last" and epilogue.relu


def can_merge(problem: Problem, count: int) -> bool:
    return problem.groups % count == 0 and Merge(problem, count).fits


def _is_worth_flipping(problem: Problem) -> bool:
    """With one group, "pixels" does the same, and spends no arithmetic on a stride's zeros."""
    growth = math.prod(dim.stride for dim in problem.dims)
    return problem.groups > 1 and growth <= _MOST_WASTE and Flip(problem).fits


def _merges(problem: Problem) -> list[int]:
    """For each width, the count that comes nearest. Rows of whole 16 bytes are preferred."""
    inputs, outputs = problem.inputs // problem.groups, problem.outputs // problem.groups
    width, pack = max(inputs, outputs), Merge(problem, 1).pack
    most = min(_MOST_MERGED, 3 * _MERGED_WIDTHS[-1] // 2 // width)
    counts = [count for count in range(2, most + 1) if can_merge(problem, count)]
    counts = [n for n in counts if n * math.gcd(inputs, outputs) % pack == 0] or counts
    targets = _MERGED_WIDTHS if counts else ()
    return sorted({min(counts, key=lambda n: abs(math.log(n * width / t))) for t in targets})


def _is_tended(problem: Problem) -> bool:
    """Whether it is 2-d, in 16 bits and with aligned channels, where cuDNN is at its best."""
    depth, height, _ = problem.dims
    is_aligned = problem.inputs % 8 == problem.outputs % 8 == 0
    return problem.dtype != "float32" and is_aligned and depth.input == 1 < height.input


def _is_usual_depthwise(problem: Problem) -> bool:
    """cuDNN has kernels of their own for these, which only a merge with an epilogue beats."""
    _, height, width = problem.dims
    is_square = height.kernel == width.kernel in (3, 5, 7) and height.stride == width.stride <= 2
    is_depthwise = problem.inputs == problem.outputs == problem.groups
    is_dense = height.dilation == width.dilation == 1
    return is_depthwise and is_square and is_dense and _is_tended(problem)


def _poses(problem: Problem, is_3d: bool, is_weight: bool = False) -> list[Variant]:
    """With `is_weight`, for the weight gradient."""
    if problem.groups > 1:
        return []
    # Folding the rows too reads the input less often, which counts if it outweighs the output.
    is_narrow = problem.outputs <= _FEW_OUTPUTS and (is_weight or problem.outputs < problem.inputs)
    heights = FOLDS[:3] if is_narrow and problem.dims[1].kernel > 1 else FOLDS[:1]
    found: dict[object, tuple[Variant, Pose]] = {}
    for rows, flat, fold, form in itertools.product(heights, sorted({False, is_3d}), FOLDS, FORMS):
        if rows > fold or (rows > 1 and flat):
            continue
        variant, pose = Variant(form, fold, flat, rows=rows), Pose(problem, form, fold, flat, rows)
        shapes = pose.input_shape[1], pose.weight_shape, flat  # A view comes before its copy.
        is_new = shapes not in found and pose.fits and pose.waste <= _MOST_WASTE
        if is_new and _suits(pose, variant, is_weight) and _fills_tiles(pose, variant, is_weight):
            found[shapes] = variant, pose
    if not is_weight:
        return [variant for variant, _ in found.values()]
    # A pose whose result is no view costs a copy of the output's gradient.
    widest = max((p.weight_shape[0] for _, p in found.values() if p.is_a_view), default=0)
    may_copy = problem.outputs <= _FEW_OUTPUTS and widest < _FULL_OUTPUTS
    return [
        variant
        for variant, pose in found.values()
        if pose.is_a_view
        or (may_copy and pose.weight_shape[0] > _FEWEST_OUTPUTS and has_weight_gradient(pose))
    ]


def _suits(pose: Pose, variant: Variant, is_weight: bool) -> bool:
    """Whether the form is one for such an input."""
    problem, inputs, form = pose.problem, pose.weight_shape[1], variant.form
    given = problem.batch * problem.inputs * math.prod(dim.input for dim in problem.dims)
    growth = math.prod(pose.input_shape) / max(given, math.prod(pose.result_shape))
    depth, height, _ = problem.dims
    if form == "patches":  # cuDNN is slow at wide dilations, and at weights of few channels.
        if any(dim.gap > 1 for dim in pose.dims):
            return growth <= _MOST_GROWTH and height.kernel > 1
        return is_weight and variant.fold > 1 and growth <= 1 and depth.input == 1 < height.kernel
    # These two make a deep window shallow, which may be worth a large copy.
    if (
        depth.kernel > _MOST_DEPTH >= pose.dims[0].kernel
        and variant.fold <= 2
        and variant.rows == 1
    ):
        is_plain = form == ("pixels" if variant.fold == 1 else "cells") and variant.flat
        if is_plain or (form == "blocks" and not variant.flat):
            return growth <= depth.kernel and inputs <= 4 * _MOST_INPUTS
    if growth > _MOST_GROWTH or ((form != "pixels" or variant.flat) and inputs > _MOST_INPUTS):
        return False
    if form == "windows":
        return problem.inputs * pose.dims[0].cell <= _MOST_INPUTS_OF_A_WINDOW
    if form == "blocks":
        is_stem = 1 < pose.dims[1].cell <= height.kernel
        return problem.inputs <= FEW_CHANNELS and is_stem
    if form == "pixels" and variant.fold > 1:
        return _may_stride(pose, variant)
    return variant.rows == 1


def _may_stride(pose: Pose, variant: Variant) -> bool:
    """Whether a fold that only strides over the pixels saves the taps or the copy of cells."""
    problem = pose.problem
    if pose.copies or problem.inputs < 4 * pose.pack or pose.dims[2].step > _MOST_STRIDE:
        return False
    cells = Pose(problem, "cells", variant.fold)
    saves = variant.rows > 1 or cells.copies or cells.dims[2].taps > pose.dims[2].taps
    return saves and problem.dims[2].kernel > 1 and pose.weight_shape[0] <= _FULL_OUTPUTS


def _fills_tiles(pose: Pose, variant: Variant, is_weight: bool) -> bool:
    """Whether the pose changes something, and leaves a useful number of output channels."""
    problem, (outputs, inputs) = pose.problem, pose.weight_shape[:2]
    if variant.fold == 1:
        return problem.transposed or variant.flat or inputs != problem.inputs
    if variant.rows > 1:
        most = _MOST_OUTPUTS - 1 if variant.fold == 2 else _FULL_OUTPUTS
        return _FEWEST_OUTPUTS <= outputs <= most
    # No wider fold would divide the output, whose gradient would then need a copy.
    is_last_view = is_weight and pose.is_a_view and pose.dims[2].positions % 2 == 1
    is_wide_enough = outputs >= _FEWEST_OUTPUTS or variant.fold == FOLDS[-1] or is_last_view
    return is_wide_enough and outputs <= _MOST_OUTPUTS
