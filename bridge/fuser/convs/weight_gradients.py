"""The weight gradient of a conv in each variant. Its operands are in channels_last."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from bridge.launch import run, strided
from cupy_kernels.convs import weight_gradient as plans
from cupy_kernels.convs.pose import Merge, Pose
from cupy_kernels.runtime.background import finish_compiling

from ..lower.layout import channels_last
from ..lower.lazy import dtype_name
from .conv import Conv, Geometry, rows_of, weight_gradient
from .posed import Cells, Launching, in_5d, merged
from .rewrite import pose_of
from .variants import Variant, can_merge


def weight_gradient_in(conv: Conv, variant: Variant) -> Callable[..., Tensor] | None:
    """A function of the input and the output's gradient. None if the conv cannot take the variant.

    Only a pose applies to a transposed conv.
    """
    if pose := pose_of(conv, variant):
        return PosedGradient(conv, pose) if plans.has_weight_gradient(pose) else None
    if conv.geometry.transposed:
        return None
    if variant.form == "matmul" and conv.is_pointwise:
        return lambda x, grad: _matmul_gradient(conv, x, grad)
    if variant.merge > 1 and can_merge(conv.problem, variant.merge):
        wider = merged(conv, Merge(conv.problem, variant.merge))
        return lambda x, grad: _merged_gradient(wider, variant.merge, x, grad)
    return None


def _matmul_gradient(conv: Conv, x: Tensor, grad: Tensor) -> Tensor:
    product = torch.mm(rows_of(grad).T, rows_of(x, conv.geometry.stride))
    return product.as_strided(conv.weight_shape, conv.weight_strides)


def _merged_gradient(wider: Conv, count: int, x: Tensor, grad: Tensor) -> Tensor:
    """The blocks on the diagonal. No zero was multiplied for them, so nothing needs mending."""
    whole = weight_gradient(wider.geometry, x, grad, wider.weight_shape).movedim(1, -1)
    blocks = whole.unflatten(0, (wider.geometry.groups, count, -1)).unflatten(-1, (count, -1))
    diagonal = blocks.diagonal(dim1=1, dim2=-2).movedim(-1, 1)
    return diagonal.contiguous().flatten(0, 2).movedim(-1, 1)


def cells_of(conv: Conv, pose: Pose) -> Cells:
    """For an input in the conv's dtype and in channels_last."""
    return Cells(conv, pose, dtype_name(conv.dtype), channels_last(conv.shape))


class PosedGradient(Launching):
    """The weight gradient of a conv, from that of its posed weight."""

    def __init__(self, conv: Conv, pose: Pose) -> None:
        super().__init__(conv)
        self._pose, self._plan = pose, pose.weight_backward_plan()
        self._cells = cells_of(conv, pose)
        stride, padding = map(tuple, self._cells.settings)
        rank = len(stride)
        self._geometry = Geometry(stride, padding, (1,) * rank, False, (0,) * rank, 1)
        self.kernels = [*self._cells.kernels, self._plan.kernel]
        self._gather: Cells | None = None
        if not pose.is_a_view:
            of_output = dataclasses.replace(conv, shape=conv.output_shape)
            self._gather = cells_of(of_output, plans.gathering(pose))
            self.kernels += self._gather.kernels
        self._mending = plans.mend_plan(pose) if plans.needs_mending(pose) else None
        if self._mending:
            self.kernels.append(self._mending[0].kernel)

    def __call__(self, x: Tensor, grad: Tensor, cells: Tensor | None = None) -> Tensor:
        """The caller may have the `cells` of x already."""
        finish_compiling(self.kernels, self._card)
        pose, for_torch = self._pose, self._cells.for_torch
        cells = self._cells(x) if cells is None else cells
        folded = self._gather(grad) if self._gather else grad
        folded = folded.as_strided(*for_torch(pose.result_shape))
        posed = weight_gradient(self._geometry, cells, folded, for_torch(pose.weight_shape)[0])
        gradient = self._empty(self.conv.weight_shape)
        run(self._plan, strided(posed.view(pose.weight_shape)), in_5d(gradient), pose.struct)
        if self._mending:
            plan, pairs = self._mending
            plain = (grad, x) if self.conv.geometry.transposed else (x, grad)
            run(plan, *map(in_5d, (*plain, gradient)), pose.struct, pairs)
        return gradient
