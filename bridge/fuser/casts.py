"""Gathers the changes of weights' dtypes and layouts, each a launch both ways, into a few."""

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.internals import is_traced
from bridge.ops.casts import Casts, is_channels_last
from cupy_kernels.reductions.casts import MOST_JOBS
from cupy_kernels.reductions.ir.nodes import Shape, dense_strides

from .convs.conv import Conv, EagerConv, MatmulConv
from .convs.gradients import TrainedConv
from .lower.layout import autocast_dtype, channels_last, same_layout
from .lower.lazy import dtype_name
from .steps import Step, fresh_registers

# A group's weights are converted before its first step, and their gradients after it. With this
# many elements a launch is worth its while, and more would only hold memory.
_GROUP_ELEMENTS = 2**24
# For fewer, the host takes longer than it does for torch's copies inside the convs.
_FEWEST_RELAID = 6


@dataclasses.dataclass(frozen=True)
class CastCall:
    """A step's function."""

    op: Casts

    def __call__(self, *weights: Tensor) -> Any:
        """A tracer gets the formula, and its compiler does as it likes with that."""
        is_watched = torch.compiler.is_compiling() or is_traced()
        return self.op.in_torch(weights, ()) if is_watched else self.op(weights)


class _Wanted(NamedTuple):
    register: int
    dtype: torch.dtype
    strides: Shape


@dataclasses.dataclass
class _Group:
    """The conversions that come before step number `first`."""

    first: int
    results: dict[_Wanted, int] = dataclasses.field(default_factory=dict)
    elements: int = 0


def gather_casts(steps: Sequence[Step], given: Mapping[int, Any]) -> list[Step]:
    """The steps, with the weights among the `given` registers converted ahead."""
    kinds: dict[tuple[Any, ...], list[tuple[int, int, _Wanted]]] = defaultdict(list)
    for index, step in enumerate(steps):
        for place, each in _weights_of(step, given).items():
            weight = given[each.register]
            kinds[weight.dtype, each.dtype, weight.device].append((index, place, each))

    registers = fresh_registers(steps)
    converted: list[dict[int, int]] = [{} for _ in steps]
    ahead: list[list[Step]] = [[] for _ in steps]
    for (source, target, _), uses in kinds.items():
        if len(uses) < (_FEWEST_RELAID if source == target else 2):
            continue
        groups = _groups(uses, given, registers)
        results = {each: new for group in groups for each, new in group.results.items()}
        for index, place, each in uses:
            converted[index][place] = results[each]
        for group in groups:
            ahead[group.first].append(_step_of(group, given))
    return [
        each
        for casts, step, places in zip(ahead, steps, converted, strict=True)
        for each in (*casts, _reading(step, places))
    ]


def _groups(
    uses: Sequence[tuple[int, int, _Wanted]], given: Mapping[int, Tensor], registers: Iterator[int]
) -> list[_Group]:
    groups: list[_Group] = []
    for index, _, each in uses:
        if any(each in group.results for group in groups):
            continue
        if not groups or _is_full(groups[-1]):
            groups.append(_Group(index))
        groups[-1].results[each] = next(registers)
        groups[-1].elements += given[each.register].numel()
    return groups


def _is_full(group: _Group) -> bool:
    return len(group.results) == MOST_JOBS or group.elements >= _GROUP_ELEMENTS


def _step_of(group: _Group, given: Mapping[int, Tensor]) -> Step:
    reads, (dtype, *_), strides = zip(*group.results, strict=True)
    op = CastCall(Casts([given[read] for read in reads], dtype, strides))
    target = "channels_last" if dtype == given[reads[0]].dtype else dtype_name(dtype)
    return Step(op, reads, tuple(group.results.values()), f"{len(reads)} weights to {target}")


def _weights_of(step: Step, given: Mapping[int, Any]) -> dict[int, _Wanted]:
    """What the step would convert by itself, by its place among the reads."""
    function, found = step.function, {}
    if not (
        isinstance(function, (Conv, TrainedConv, EagerConv, MatmulConv)) or function is F.linear
    ):
        return {}
    for place, read in enumerate(step.reads[1:], 1):
        if not _is_gathered(weight := given.get(read)):
            continue
        dtype, strides = autocast_dtype(weight.device), _strides_for(function, weight)
        if weight.dtype == torch.float32 and dtype in (torch.float16, torch.bfloat16):
            found[place] = _Wanted(read, dtype, strides)
        elif dtype in (None, weight.dtype) and _is_relaid(function, weight, strides):
            found[place] = _Wanted(read, weight.dtype, strides)
    return found


def _strides_for(function: Any, weight: Tensor) -> Shape:
    shape = tuple(weight.shape)
    if isinstance(function, Conv) and function.contiguous:
        return dense_strides(shape)
    return channels_last(shape) if isinstance(function, (Conv, TrainedConv)) else weight.stride()


def _is_gathered(weight: Any) -> TypeGuard[Tensor]:
    return (
        torch.is_tensor(weight)
        and 0 < weight.numel() <= _GROUP_ELEMENTS
        and (weight.is_contiguous() or is_channels_last(weight))
    )


def _is_relaid(function: Any, weight: Tensor, strides: Shape) -> bool:
    """Whether the step copies it to channels_last, and backward would keep no more for our copy."""
    if is_channels_last(weight) or same_layout(tuple(weight.shape), weight.stride(), strides):
        return False
    return not torch.is_grad_enabled() or isinstance(function, TrainedConv) or weight.ndim == 3


def _reading(step: Step, converted: Mapping[int, int]) -> Step:
    """The conversion also gives the gradient its layout, which a conv then need not do."""
    function = step.function
    if converted and isinstance(function, Conv):
        function = dataclasses.replace(function, weight_dtype=function.dtype, plain_gradient=False)
    elif converted and isinstance(function, TrainedConv):
        function = copy.copy(function)
        function.conv = dataclasses.replace(function.conv, plain_gradient=False)
    reads = tuple(converted.get(place, read) for place, read in enumerate(step.reads))
    return step._replace(function=function, reads=reads)
