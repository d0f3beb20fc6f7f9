"""A conv in training, whose forward pass and two gradients each run in a variant of their own."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from bridge.internals import is_batched, plain_apply, without_autocast
from bridge.launch import run, strided
from bridge.modes import emulate_if_cpu
from cupy_kernels.convs.pose import Merge, Pose
from cupy_kernels.reductions.ir.nodes import Shape
from cupy_kernels.runtime.background import finish_compiling

from ..lower.layout import channels_last
from ..lower.lazy import dtype_name
from ..steps import Step, compile_ahead, freeing, run_steps
from .choices import Choice
from .conditions import is_capturing, may_pose
from .conv import Conv, Geometry, gradients, in_channels_last, rows_of, weight_gradient
from .posed import Cells, Launching, in_5d, merged
from .region import ConvRegion, alone, repeats_of
from .rewrite import (
    before_upsampling,
    in_words,
    pose_of,
    posed_steps,
    steps_of,
    upsampling_pose,
    with_function,
)
from .upsampled import Upsampled
from .variants import EAGER, UPSAMPLING, Variant, can_merge, promising_variants

# The registers of every pass.
X, WEIGHT, RESULT, GRAD = range(4)


class Passes:
    """The steps of each pass of `conv`. All tensors are in its dtype, and in channels_last.

    The data gradient is a conv too, transposed if this one is not, and so has all its variants.
    """

    def __init__(self, conv: Conv) -> None:
        geometry = conv.numeric_geometry
        assert geometry is not None
        self.conv = conv = dataclasses.replace(
            conv,
            geometry=geometry,
            weight_strides=channels_last(conv.weight_shape),
            weight_dtype=conv.dtype,
            plain_gradient=False,
            eager_last=True,
        )
        self._adjoint = _adjoint(conv)
        # A transposed conv has the weight gradient of its adjoint, with the operands exchanged.
        self._plain = self._adjoint if geometry.transposed else conv
        self._registers = itertools.count(-1, -1)

    @staticmethod
    def exist_for(conv: Conv) -> bool:
        geometry = conv.numeric_geometry
        if geometry is None:
            return False
        return all(map(int.__lt__, geometry.output_padding, geometry.stride))

    def variants(self, name: str, matmul: bool) -> list[Variant]:
        """Those that are worth measuring for "forward", "data" or "weight", the usual one first."""
        conv = {"forward": self.conv, "data": self._adjoint, "weight": self._plain}[name]
        found = promising_variants(alone(conv, name), matmul)
        if name == "weight":
            return [found[0], *(each for each in found[1:] if self._weight_gradient(each))]
        return found

    def steps(self, name: str, variant: Variant) -> list[Step]:
        """They leave the pass's result in `RESULT`."""
        if name == "forward":
            return steps_of(alone(self.conv, name), variant, self._registers)
        if name == "data" and variant != Variant():
            region = ConvRegion(None, Step(self._adjoint, (GRAD, WEIGHT), RESULT), None, False)
            return steps_of(region, variant, self._registers)
        if name == "weight" and (function := self._weight_gradient(variant)):
            reads = (GRAD, X) if self.conv.geometry.transposed else (X, GRAD)
            return [Step(function, reads, RESULT)]
        needs, geometry = (name == "data", name == "weight"), self.conv.geometry

        def usual(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor | None:
            return gradients(geometry, grad, x, weight, needs)[needs[1]]

        return [Step(usual, (GRAD, X, WEIGHT), RESULT)]

    def with_upsampling(self, upsampled: Upsampled) -> dict[str, list[Step]]:
        """The steps of all three, where `X` has the pixels before they are repeated."""
        pose = upsampling_pose(self.conv, upsampled.repeats)
        return {
            "forward": posed_steps(alone(self.conv, "forward"), pose, self._registers),
            "data": [Step(upsampled, (GRAD, X, WEIGHT), RESULT)],
            "weight": [Step(upsampled.weight_gradient, (X, GRAD), RESULT)],
        }

    def _weight_gradient(self, variant: Variant) -> Callable[[Tensor, Tensor], Tensor] | None:
        conv = self._plain
        if variant.form == "matmul" and conv.is_pointwise:
            return lambda x, grad: _matmul_gradient(conv, x, grad)
        if variant.merge > 1 and can_merge(conv.problem, variant.merge):
            wider = merged(conv, Merge(conv.problem, variant.merge))
            return lambda x, grad: _merged_gradient(wider, variant.merge, x, grad)
        pose = pose_of(conv, variant)
        return PosedGradient(conv, pose) if pose and pose.is_a_view else None


def _adjoint(conv: Conv) -> Conv:
    """The conv that takes the output's gradient to the input's, with the same weight."""
    none = (0,) * (len(conv.shape) - 2)
    geometry = conv.geometry._replace(transposed=not conv.geometry.transposed, output_padding=none)
    if geometry.transposed:
        dims = conv.problem.dims[-len(none) :]
        spans = [d.input + 2 * d.padding - d.dilation * (d.kernel - 1) - 1 for d in dims]
        skipped = tuple(span % d.stride for span, d in zip(spans, dims, strict=True))
        geometry = geometry._replace(output_padding=skipped)
    return dataclasses.replace(conv, geometry=geometry, shape=conv.output_shape)


def _matmul_gradient(conv: Conv, x: Tensor, grad: Tensor) -> Tensor:
    product = torch.mm(rows_of(grad).T, rows_of(x, conv.geometry.stride))
    return product.as_strided(conv.weight_shape, conv.weight_strides)


def _merged_gradient(wider: Conv, count: int, x: Tensor, grad: Tensor) -> Tensor:
    """The blocks on the diagonal. No zero was multiplied for them, so nothing needs mending."""
    whole = weight_gradient(wider.geometry, x, grad, wider.weight_shape).movedim(1, -1)
    blocks = whole.unflatten(0, (wider.geometry.groups, count, -1)).unflatten(-1, (count, -1))
    diagonal = blocks.diagonal(dim1=1, dim2=-2).movedim(-1, 1)
    return diagonal.contiguous().flatten(0, 2).movedim(-1, 1)


class PosedGradient(Launching):
    """The weight gradient of a conv that is not transposed, from that of its posed weight."""

    def __init__(self, conv: Conv, pose: Pose) -> None:
        super().__init__(conv)
        self._pose, self._plan = pose, pose.weight_backward_plan()
        self._cells = Cells(conv, pose, dtype_name(conv.dtype), channels_last(conv.shape))
        stride, padding = map(tuple, self._cells.settings)
        rank = len(stride)
        self._geometry = Geometry(stride, padding, (1,) * rank, False, (0,) * rank, 1)
        self.kernels = [*self._cells.kernels, self._plan.kernel]

    def __call__(self, x: Tensor, grad: Tensor) -> Tensor:
        finish_compiling(self.kernels, self._card)
        pose, cells = self._pose, self._cells
        folded = grad.as_strided(*cells.for_torch(pose.result_shape))
        shape, _ = cells.for_torch(pose.weight_shape)
        posed = weight_gradient(self._geometry, cells(x), folded, shape)
        gradient = self._empty(self.conv.weight_shape)
        run(self._plan, strided(posed.view(pose.weight_shape)), in_5d(gradient), pose.struct)
        return gradient


class TrainedConv(Launching):
    """`conv` as one autograd node, which keeps what torch's own does.

    With `repeats`, it takes the input before a nearest upsampling by these factors.
    """

    def __init__(self, conv: Conv, choice: Choice, repeats: Shape = ()) -> None:
        super().__init__(conv)
        passes = Passes(conv)
        self.plain_gradients: Callable[..., list[Tensor | None]]
        if repeats:
            upsampled = Upsampled(passes.conv, repeats)
            self.plain_gradients, self.is_posed = upsampled.plain_gradients, (True, True)
            steps = passes.with_upsampling(upsampled)
        else:
            self.plain_gradients = functools.partial(gradients, passes.conv.geometry)
            self.is_posed = choice.data != Variant(), choice.weight != Variant()
            variants = {"forward": choice.variant, "data": choice.data, "weight": choice.weight}
            steps = {name: passes.steps(name, variant) for name, variant in variants.items()}
        self.passes = {name: freeing(each, lambda r: r < 0) for name, each in steps.items()}
        self._steps = [step for steps in self.passes.values() for step in steps]
        functions: list[Any] = [step.function for step in self._steps]
        self.kernels = [k for f in functions if isinstance(f, Launching) for k in f.kernels]

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        weight = in_channels_last(self.conv.with_eager_gradient(weight).to(self.conv.dtype))
        result: Tensor = _apply(self, x, weight)
        return result

    def prepare(self) -> None:
        compile_ahead(self._steps, {X: torch.empty(0, device=self.conv.device)})
        if self.conv.is_pointwise and self.conv.device.type == "cuda" and not is_capturing():
            # A capture runs backward in this thread, where it could not make cuBLAS a handle.
            torch.cuda.current_blas_handle()

    def run(self, name: str, registers: dict[int, Tensor]) -> Tensor:
        run_steps(self.passes[name], registers)
        return registers.pop(RESULT).detach()  # Autograd forbids writes to a view that a node gave.


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, conv: TrainedConv, x: Tensor, weight: Tensor) -> Tensor:
        ctx.conv = conv
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        return conv.run("forward", {X: x, WEIGHT: weight})

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None
        conv, (x, weight), needs = ctx.conv, ctx.saved_tensors, ctx.needs_input_grad[1:]
        is_posed = any(map(bool.__and__, needs, conv.is_posed))
        if not is_posed or torch.is_grad_enabled() or is_batched(grad) or not may_pose():
            return None, *conv.plain_gradients(grad, x, weight, needs)
        # A hook on saved tensors may give them back in another layout.
        tensors = [in_channels_last(tensor.resolve_neg()) for tensor in (x, weight, grad)]
        registers = dict(zip((X, WEIGHT, GRAD), tensors, strict=True))
        with emulate_if_cpu(grad), without_autocast():
            return None, *[
                conv.run(name, registers) if need else None
                for name, need in zip(("data", "weight"), needs, strict=True)
            ]


_apply = plain_apply(_Convolution)


def trained_repeats(region: ConvRegion) -> Shape:
    """The factors of an upsampling that can fold into the conv in training; empty if none can."""
    repeats = repeats_of(region) if Upsampled.exists_for(region.conv) else ()
    return repeats if repeats and upsampling_pose(region.conv, repeats).fits else ()


def trained_steps(region: ConvRegion, choice: Choice, registers: Iterator[int]) -> list[Step]:
    """The region's steps for a plan with gradients."""
    conv, variants = region.conv, (choice.variant, choice.data, choice.weight)
    if choice.variant in (EAGER, Variant("contiguous")):
        return steps_of(region, choice.variant, registers)
    if set(variants) == {Variant()} or not Passes.exist_for(conv):
        return region.steps
    if choice.variant == UPSAMPLING and (repeats := trained_repeats(region)):
        function = TrainedConv(conv, choice, repeats)
        return with_function(before_upsampling(region), function, "in channels_last")
    how = in_words(conv, choice.variant)
    for name, variant in zip(("data", "weight"), variants[1:], strict=True):
        how += f", its {name} gradient as {variant}" * (variant != Variant())
    return with_function(region, TrainedConv(conv, choice), how)
