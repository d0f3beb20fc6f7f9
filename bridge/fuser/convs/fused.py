"""Runs a conv with its epilogue inside, on a weight that is folded anew in each call."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from bridge import internals, tensors
from bridge.launch import launch, run
from bridge.op.replay import Replays, Results
from cupy_kernels.convs.epilogue import MOST_JOBS, Folding, FoldTable, mend_plan, row_strides
from cupy_kernels.runtime.arguments import Converted, bind
from cupy_kernels.runtime.background import finish_compiling

from ..lower.layout import channels_last
from ..steps import Step
from .conv import Conv, in_channels_last, rows_of
from .posed import Launching, in_5d


class FoldWeights(Launching):
    """Takes each conv's weight and then its vectors, and gives its weight, bias and notes."""

    def __init__(self, conv: Conv, foldings: Sequence[Folding]) -> None:
        super().__init__(conv)
        self.foldings, self.kernels = foldings, [foldings[0].kernel]
        self._is_given = [(True, *(dtype is not None for dtype in f.vectors)) for f in foldings]
        self._weights = list(itertools.accumulate(map(sum, self._is_given[:-1]), initial=0))
        self._tables: dict[Hashable, FoldTable | None] = {}

    def __call__(self, *given: Tensor) -> list[Tensor]:
        finish_compiling(self.kernels, self._card)
        operands = [tensor.resolve_neg() if tensor.is_neg() else tensor for tensor in given]
        if (table := self._table(operands)) is None:
            return self(*[tensor.contiguous() for tensor in operands])
        starts = iter([tensors.describe(tensor)[0] for tensor in operands])
        addresses = [[next(starts) if flag else 0 for flag in row] for row in self._is_given]
        folded = given[0].new_empty(table.size, dtype=self.conv.dtype)
        notes = given[0].new_empty(table.notes, dtype=torch.float32)
        plan, args = table.plan, Converted([table.struct(addresses), len(addresses), folded, notes])
        args.values, args.device, _ = bind(plan.kernel.signature, tuple(args), tensors)
        args.reachable = operands
        launch(plan.kernel, plan.grid, plan.block, args)
        results = []
        for folding, (weight_at, bias_at, notes_at) in zip(
            self.foldings, table.places, strict=True
        ):
            shape = folding.shape
            results.append(folded.as_strided(shape, channels_last(shape), weight_at))
            results.append(folded.as_strided(shape[:1], (1,), bias_at))
            results.append(notes.as_strided((folding.notes,), (1,), notes_at))
        return results

    def _table(self, operands: Sequence[Tensor]) -> FoldTable | None:
        """None if the kernel cannot read them as they lie. A chain may have made some."""
        key = tuple(map(Tensor.stride, operands))
        if key not in self._tables:
            rows = [row_strides(operands[place].shape, key[place]) for place in self._weights]
            strides = list(filter(None, rows))
            vectors = [each for place, each in enumerate(operands) if place not in self._weights]
            fits = len(strides) == len(rows) and all(map(Tensor.is_contiguous, vectors))
            self._tables[key] = FoldTable(self.foldings, strides) if fits else None
        return self._tables[key]


class FusedConv(Launching):
    """A conv, a bias, and perhaps a residual and ReLU, in one call of cuDNN or cuBLAS.

    It takes the input, the given weight, what `FoldWeights` gave, and then perhaps the residual
    and the notes of the `FusedConv` that made that.

    Attributes:
        is_a_residual: another takes its result and its notes in that way.
    """

    def __init__(self, conv: Conv, folding: Folding, relu: bool, as_matmul: bool) -> None:
        super().__init__(conv)
        self._merge, self._relu, self._as_matmul = folding.merge, relu, as_matmul
        self._shape, dims = conv.output_shape, folding.merge.problem.dims[-folding.rank :]
        self._settings = (
            [dim.stride for dim in dims],
            [dim.padding for dim in dims],
            [dim.dilation for dim in dims],
            folding.merge.groups,
        )
        self._plan = mend_plan(folding.merge, folding.weight_dtype, relu, self._card)
        self.kernels, self._after = [self._plan.kernel], Replays()
        self.is_a_residual = False

    def __call__(
        self, x: Tensor, given: Tensor, weight: Tensor, bias: Tensor, notes: Tensor, *added: Tensor
    ) -> Tensor:
        x = x.resolve_neg()
        if added:
            residual = in_channels_last(added[0].resolve_neg())
            added = (residual.clone() if residual.data_ptr() % 16 else residual, *added[1:])
        result = self._convolve(x, weight, bias, added[0] if added else None)
        operands = (x, given.resolve_neg(), bias, notes, result, *added)
        self._after.run(self.is_a_residual, operands, self._mend, *operands)
        return result

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None) -> Tensor:
        """The result, dense in channels_last. It may have zeros for NaNs."""
        if self._as_matmul:
            multiply = internals.addmm_relu if self._relu else torch.addmm
            result = multiply(bias, rows_of(x, self.conv.geometry.stride), weight.flatten(1).T)
        else:
            if x.ndim == 3:
                x, residual = x.unsqueeze(2), None if residual is None else residual.unsqueeze(2)
            result = in_channels_last(conv_relu(x, weight, bias, residual, *self._settings))
        return result.as_strided(self._shape, channels_last(self._shape)).detach()

    def _mend(
        self,
        x: Tensor,
        given: Tensor,
        bias: Tensor,
        notes: Tensor,
        result: Tensor,
        residual: Tensor | None = None,
        residual_notes: Tensor | None = None,
    ) -> Results:
        finish_compiling(self.kernels, self._card)
        flat = None if residual is None else residual.as_strided((residual.numel(),), (1,))
        operands = in_5d(x), in_5d(given), bias, notes, in_5d(result), flat, residual_notes
        run(self._plan, *operands, self._merge.struct, int(self.is_a_residual))
        return (None,)


def conv_relu(
    x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, *settings: Any
) -> Tensor:
    """cuDNN's fused conv. On the CPU, its formula, with a ReLU that drops NaN as cuDNN's may."""
    if x.is_cuda and residual is not None:
        return torch.cudnn_convolution_add_relu(x, weight, residual, 1, bias, *settings)
    if x.is_cuda:
        return torch.cudnn_convolution_relu(x, weight, bias, *settings)
    total = (torch.conv2d if x.ndim == 4 else torch.conv3d)(x, weight, bias, *settings)
    return torch.fmax(total if residual is None else total + residual, total.new_zeros(()))


def with_shared_work(steps: Sequence[Step]) -> list[Step]:
    """The steps, with few launches that fold all weights, and no needless search for NaNs."""
    result: list[Step] = []
    folds: dict[int, list[Step]] = {}  # By the place of the first of them.
    written_at: dict[int, int] = {}
    makers: dict[int, tuple[FusedConv, int]] = {}  # With their notes, by their result.
    for step in steps:
        place = len(result)
        if isinstance(step.function, FoldWeights):
            ready = max(written_at.get(read, -1) for read in step.reads)
            places = [at for at, group in folds.items() if at > ready and _joins(step, group)]
            place = min(places, default=place)
            folds.setdefault(place, []).append(step)
        elif isinstance(step.function, FusedConv):
            _, _, _, _, notes, *added = step.reads
            makers[step.written[0]] = step.function, notes
            if added and added[0] in makers:
                maker, residual_notes = makers[added[0]]
                maker.is_a_residual = True
                step = step._replace(reads=(*step.reads, residual_notes))
        written_at |= dict.fromkeys(step.written, place)
        if place == len(result):
            result.append(step)
    for place, group in folds.items():
        functions: list[Any] = [step.function for step in group]
        result[place] = group[0]._replace(
            function=FoldWeights(functions[0].conv, [each.foldings[0] for each in functions]),
            reads=tuple(read for step in group for read in step.reads),
            writes=tuple(register for step in group for register in step.written),
        )
    return result


def _joins(step: Step, group: Sequence[Step]) -> bool:
    functions: Any = step.function, group[0].function
    kinds = {(f.conv.dtype, f.conv.weight_dtype, f.conv.device) for f in functions}
    return len(kinds) == 1 and len(group) < MOST_JOBS
