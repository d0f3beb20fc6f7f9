"""A conv in training, whose forward pass and two gradients each run in a variant of their own."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from bridge.internals import is_batched, plain_apply, without_autocast
from bridge.modes import emulate_if_cpu
from bridge.ops.chain import Executor
from cupy_kernels.convs.weight_gradient import has_weight_gradient
from cupy_kernels.reductions.ir.nodes import Node, Shape

from ..lower.layout import channels_last
from ..lower.lazy import dtype_name
from ..steps import Step, compile_ahead, executor_of, freeing, run_steps
from .choices import Choice
from .conditions import is_capturing, may_pose
from .conv import Conv, gradients, in_channels_last
from .posed import Launching, PosedConv
from .region import ConvRegion, alone, chain_of, is_channels_last, repeats_of, substituted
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
from .variants import EAGER, UPSAMPLING, Variant, pass_variants, weight_variants
from .weight_gradients import cells_of, weight_gradient_in

# The registers of every pass.
X, WEIGHT, RESULT, GRAD, CELLS = range(5)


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
        self._plain_and_transposed = (conv, self._adjoint)[:: -1 if geometry.transposed else 1]
        self._registers = itertools.count(-1, -1)

    @staticmethod
    def exist_for(conv: Conv) -> bool:
        geometry = conv.numeric_geometry
        if geometry is None:
            return False
        return all(map(int.__lt__, geometry.output_padding, geometry.stride))

    def variants(self, name: str, matmul: bool) -> list[Variant]:
        """Those that are worth measuring for "forward", "data" or "weight", the usual one first."""
        if name == "weight":
            plain, transposed = self._plain_and_transposed
            return weight_variants(plain, transposed.problem, matmul)
        return pass_variants(self.conv if name == "forward" else self._adjoint, matmul)

    def steps(self, name: str, variant: Variant) -> list[Step]:
        """They leave the pass's result in `RESULT`."""
        if name == "forward":
            return steps_of(alone(self.conv, name), variant, self._registers)
        if name == "data" and variant != Variant():
            region = ConvRegion(None, Step(self._adjoint, (GRAD, WEIGHT), RESULT), None, False)
            return steps_of(region, variant, self._registers)
        conv = self._plain_and_transposed[variant.exchanged]
        if name == "weight" and (function := weight_gradient_in(conv, variant)):
            return [Step(function, (X, GRAD) if conv is self.conv else (GRAD, X), RESULT)]
        needs, geometry = (name == "data", name == "weight"), self.conv.geometry

        def usual(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor | None:
            return gradients(geometry, grad, x, weight, needs)[needs[1]]

        return [Step(usual, (GRAD, X, WEIGHT), RESULT)]

    def sharing(self, data: Variant) -> tuple[Variant, Step] | None:
        """The weight gradient's variant that copies `GRAD` as `data` does, and that copy."""
        pose = pose_of(self._adjoint, data)
        if not (pose and pose.copies and has_weight_gradient(pose)):
            return None
        weight = data._replace(exchanged=self._adjoint.geometry.transposed)
        return weight, Step(cells_of(self._adjoint, pose), (GRAD,), CELLS)

    def chosen(self, choice: Choice) -> dict[str, list[Step]]:
        """The steps of all three, and as "shared" those that come before both gradients."""
        variants = {"forward": choice.variant, "data": choice.data, "weight": choice.weight}
        steps = {name: self.steps(name, variant) for name, variant in variants.items()}
        if (sharing := self.sharing(choice.data)) and sharing[0] == choice.weight:
            for each in (steps["data"], steps["weight"]):
                each[0] = each[0]._replace(reads=(*each[0].reads, CELLS))
            steps["shared"] = [sharing[1]]
        return steps

    def with_upsampling(self, upsampled: Upsampled) -> dict[str, list[Step]]:
        """The steps of all three, where `X` has the pixels before they are repeated."""
        pose = upsampling_pose(self.conv, upsampled.repeats)
        return {
            "forward": posed_steps(alone(self.conv, "forward"), pose, self._registers),
            "data": [Step(upsampled, (GRAD, X, WEIGHT), RESULT)],
            "weight": [Step(upsampled.weight_gradient, (X, GRAD), RESULT)],
        }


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


class TrainedConv(Launching):
    """`conv` as one autograd node, which keeps what torch's own does.

    With `repeats`, it takes the input before a nearest upsampling by these factors.

    Attributes:
        posed: if it `may_stay_posed` and does, what gives the result.
        stand_in: if that has phases, the shape of a second result. See `_reading_posed`.
    """

    def __init__(
        self, conv: Conv, choice: Choice, repeats: Shape = (), may_stay_posed: bool = False
    ) -> None:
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
            steps = passes.chosen(choice)
        first = steps["forward"][0]
        self.posed: PosedConv | None = None
        if may_stay_posed and isinstance(first.function, PosedConv):
            self.posed, steps["forward"] = first.function, [first._replace(writes=RESULT)]
        batch, channels, *space = conv.output_shape
        self.stand_in: Shape = (batch, *space, channels) if self.posed and self.posed.phases else ()
        self.passes = {name: freeing(each, lambda r: r < 0) for name, each in steps.items()}
        self._steps = [step for steps in self.passes.values() for step in steps]
        functions: list[Any] = [step.function for step in self._steps]
        self.kernels = [k for f in functions if isinstance(f, Launching) for k in f.kernels]

    def __call__(self, x: Tensor, weight: Tensor) -> Any:
        weight = in_channels_last(self.conv.with_eager_gradient(weight).to(self.conv.dtype))
        return _apply(self, x, weight)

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
    def forward(ctx: Any, conv: TrainedConv, x: Tensor, weight: Tensor) -> Any:
        ctx.conv = conv
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        result = conv.run("forward", {X: x, WEIGHT: weight})
        if not conv.stand_in:
            return result
        ctx.mark_non_differentiable(result)
        return result, result.new_full((), -0.0).expand(conv.stand_in).detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if (grad := grads[-1]) is None:
            return None, None, None
        conv, (x, weight), needs = ctx.conv, ctx.saved_tensors, ctx.needs_input_grad[1:]
        grad = grad.movedim(-1, 1) if conv.stand_in else grad
        is_posed = any(map(bool.__and__, needs, conv.is_posed))
        if not is_posed or torch.is_grad_enabled() or is_batched(grad) or not may_pose():
            return None, *conv.plain_gradients(grad, x, weight, needs)
        # A hook on saved tensors may give them back in another layout.
        tensors = [in_channels_last(tensor.resolve_neg()) for tensor in (x, weight, grad)]
        registers = dict(zip((X, WEIGHT, GRAD), tensors, strict=True))
        with emulate_if_cpu(grad), without_autocast():
            run_steps(conv.passes.get("shared", ()), registers)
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
        function = TrainedConv(conv, choice, repeats, can_read_posed(region))
        steps = with_function(before_upsampling(region), function, "in channels_last")
        return _reading_posed(region, steps, function, registers)
    how = in_words(conv, choice.variant)
    for name, variant in zip(("data", "weight"), variants[1:], strict=True):
        how += f", its {name} gradient as {variant}" * (variant != Variant())
    function = TrainedConv(conv, choice, may_stay_posed=can_read_posed(region))
    return _reading_posed(region, with_function(region, function, how), function, registers)


def can_read_posed(region: ConvRegion) -> bool:
    """Whether a chain follows that works in channels_last, in backward too.

    It works in the layout of most of its bytes, and would otherwise read a posed result scattered.
    """
    if not (after := region.after):
        return False
    chain = chain_of(after)
    tensors = [
        *zip(chain.inputs, after.layouts, strict=True),
        *((n, s) for n, _, s in chain.outputs),
    ]
    size = chain.inputs[region.place].numel
    others = [
        n.numel for n, s in tensors if 8 * n.numel > size and not is_channels_last(n.shape, s)
    ]
    return sum(others) <= size


def _reading_posed(
    region: ConvRegion, steps: list[Step], conv: TrainedConv, registers: Iterator[int]
) -> list[Step]:
    """The region's steps, whose last chain now reads the result where the pose leaves it.

    A result with phases is not in the shape that its gradient needs. So the chain adds a stand-in
    to it, which is -0.0 everywhere and takes no memory, and gives the gradient to that. With its
    channels as the last dim, that gradient comes out in channels_last.
    """
    if not (posed := conv.posed):
        return steps
    *head, step, after = steps
    place, layouts = region.place, list(after.layouts)
    layouts[place] = posed.strides
    if not posed.phases:
        return [*head, step, after._replace(layouts=tuple(layouts))]

    chain, dtype, rank = chain_of(after), dtype_name(posed.conv.dtype), len(posed.shape)
    output, inputs = chain.inputs[place], list(chain.inputs)
    inputs[place] = Node("input", (), posed.shape, dtype)
    stand_in = Node("input", (), conv.stand_in, dtype)
    interleaved = Node("interleave", (inputs[place],), output.shape, posed.phases)
    terms = (
        Node("detach", (interleaved,), output.shape),
        Node("permute", (stand_in,), output.shape, (0, rank - 1, *range(1, rank - 1))),
    )
    total = Node("pointwise", terms, output.shape, "add")
    assert isinstance(after.function, Executor)
    chain = substituted(chain, [*inputs, stand_in], {output: total})
    register = next(registers)
    after = after._replace(
        function=executor_of(chain, exposed=after.function.exposed),
        reads=(*after.reads, register),
        layouts=(*layouts, (0,) * rank),
    )
    return [*head, step._replace(writes=(*step.written, register)), after]
