"""The weight gradient of a posed conv: its operands, and the plan of ``weight_gradient.cu``."""

from pathlib import Path

from ..runtime.kernel import Plan
from .dims import Dim
from .pose import BLOCK, Pose, Posing, kernel_of

SOURCE = Path(__file__).with_suffix(".cu")

# ``mend_weight_gradient`` spreads the pairs of channels over about this many blocks.
_MENDING_BLOCKS = 1024


def gathering(pose: Pose) -> Pose:
    """The pose whose cells hold the output's gradient as the result of `pose` holds the output."""
    problem = pose.problem
    dims = tuple(
        Dim(given.output, posed.positions, posed.period, posed.period, posed.shift)
        for given, posed in zip(problem.dims, pose.dims, strict=True)
    )
    return Pose(problem._replace(inputs=problem.outputs, dims=dims, transposed=False), "blocks")


def has_weight_gradient(pose: Pose) -> bool:
    """Whether the output's gradient can be had in the shape of the result."""
    if pose.is_a_view:
        return True
    gathered = gathering(pose)
    return gathered.fits and gathered.input_shape == pose.result_shape


def needs_mending(pose: Pose) -> bool:
    """Whether it multiplies other zeros than torch does, which pads only a plain conv's input."""
    return pose.problem.transposed or not pose.is_whole


def mend_plan(pose: Posing) -> tuple[Plan, int]:
    """Plan ``mend_weight_gradient``, and count the pairs of channels in each of its blocks."""
    pairs = pose.problem.outputs * pose.problem.inputs
    per_block = min(-(-pairs // _MENDING_BLOCKS), BLOCK)
    kernel = kernel_of(SOURCE, "mend_weight_gradient", pose.problem.dtype)
    return Plan(kernel, -(-pairs // per_block), BLOCK), per_block
