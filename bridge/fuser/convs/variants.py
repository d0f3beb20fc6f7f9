"""The variants in which a conv can run, and those of them that are worth measuring."""

import itertools
import math
from typing import Any, NamedTuple, get_args

from cupy_kernels.convs.dims import Form
from cupy_kernels.convs.flip import Flip
from cupy_kernels.convs.pose import Merge, Pose, Problem

from .epilogue import adds_only_its_bias, epilogue_of
from .region import ConvRegion, reads_channels_last, repeats_of

SIMPLE_FORMS = ("channels_last", "contiguous", "eager", "matmul", "upsampling", "flipped")
FORMS = (*get_args(Form), "blocks")
FOLDS = (1, 2, 4, 8)

# Folding fills the tensor cores' tiles, which are between these many output channels wide.
_FEWEST_OUTPUTS, _MOST_OUTPUTS = 64, 256
# The most channels that a cell may have, and that a pixel may bring to overlapping ones.
_MOST_INPUTS = 512
_MOST_INPUTS_OF_A_WINDOW = 32
# A posed conv may do this many times the arithmetic, and read this many times the elements.
_MOST_WASTE, _MOST_GROWTH = 10, 2
# Up to these channels, cells are gathered from any layout as fast as from channels_last.
FEW_CHANNELS = 16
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
    others += [Variant(merge=count) for count in _merges(problem)]
    fused = [variant._replace(fused=True) for variant in (Variant(), *others)]
    variants += [UPSAMPLING] * bool(repeats_of(region))
    variants += [variant for variant in fused if can_fuse(region, variant)]
    variants += [FLIPPED] * _is_worth_flipping(problem)
    return (
        variants + others + (_poses(problem, len(conv.shape) == 5) if problem.groups == 1 else [])
    )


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


def _poses(problem: Problem, is_3d: bool) -> list[Variant]:
    variants, seen = [], set()
    for flat, fold, form in itertools.product(sorted({False, is_3d}), FOLDS, FORMS):
        pose = Pose(problem, form, fold, flat)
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
    is_stem = problem.inputs <= FEW_CHANNELS and 1 < pose.dims[1].cell <= problem.dims[1].kernel
    if variant.form == "blocks" and not is_stem:
        return False
    if variant.fold == 1:
        return problem.transposed or variant.flat or inputs != problem.inputs
    is_wide_enough = outputs >= _FEWEST_OUTPUTS or variant.fold == FOLDS[-1]
    return variant.form != "pixels" and is_wide_enough and outputs <= _MOST_OUTPUTS
