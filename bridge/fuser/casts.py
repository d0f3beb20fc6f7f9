"""Gathers autocast's conversions of weights, each a launch both ways, into a few."""

import copy
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.internals import is_traced
from bridge.ops.casts import Casts, is_channels_last
from cupy_kernels.reductions.casts import MOST_JOBS
from cupy_kernels.reductions.ir.nodes import Shape, dense_strides

from .convs.conv import Conv, EagerConv, MatmulConv
from .convs.gradients import TrainedConv
from .lower.layout import autocast_dtype, channels_last
from .steps import Step

# A group's weights are converted before its first step, and their gradients after it. With this
# many elements a launch is worth its while, and more would only hold memory.
_GROUP_ELEMENTS = 2**24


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
    strides: Shape


@dataclasses.dataclass
class _Group:
    """The conversions that come before step number `first`."""

    first: int
    results: dict[_Wanted, int] = dataclasses.field(default_factory=dict)
    elements: int = 0


def gather_casts(steps: Sequence[Step], given: Mapping[int, Any]) -> list[Step]:
    """The steps, with the float32 weights among the `given` registers converted ahead."""
    wanted = [_weights_of(step, given) for step in steps]
    devices = {given[each.register].device for found in wanted for each in found.values()}
    if len(devices) != 1 or sum(map(len, wanted)) < 2:
        return list(steps)
    dtype = autocast_dtype(devices.pop())
    assert dtype is not None
    lowest = min(register for step in steps for register in (0, *step.written))
    groups = _groups(wanted, given, itertools.count(lowest - 1, -1))
    registers = {each: new for group in groups for each, new in group.results.items()}
    result = [
        _reading(step, {place: registers[each] for place, each in found.items()})
        for step, found in zip(steps, wanted, strict=True)
    ]
    for group in reversed(groups):
        reads, strides = zip(*group.results, strict=True)
        op = CastCall(Casts([given[read] for read in reads], dtype, strides))
        label = f"{len(reads)} weights to {str(dtype).removeprefix('torch.')}"
        result.insert(group.first, Step(op, reads, tuple(group.results.values()), label))
    return result


def _groups(
    wanted: Sequence[Mapping[int, _Wanted]], given: Mapping[int, Tensor], registers: Iterator[int]
) -> list[_Group]:
    groups: list[_Group] = []
    for index, found in enumerate(wanted):
        for each in found.values():
            if any(each in group.results for group in groups):
                continue
            if not groups or _is_full(groups[-1]):
                groups.append(_Group(index))
            groups[-1].results[each] = next(registers)
            groups[-1].elements += given[each.register].numel()
    return groups


def _is_full(group: _Group) -> bool:
    return len(group.results) == MOST_JOBS or group.elements >= _GROUP_ELEMENTS


def _weights_of(step: Step, given: Mapping[int, Any]) -> dict[int, _Wanted]:
    """What the step would convert by itself, by its place among the reads."""
    function = step.function
    is_known = isinstance(function, (Conv, TrainedConv, EagerConv, MatmulConv))
    return {
        place: _Wanted(read, _strides_for(function, given[read]))
        for place, read in enumerate(step.reads)
        if place and (is_known or function is F.linear) and _is_converted(given.get(read))
    }


def _strides_for(function: Any, weight: Tensor) -> Shape:
    shape = tuple(weight.shape)
    if isinstance(function, Conv) and function.contiguous:
        return dense_strides(shape)
    return channels_last(shape) if isinstance(function, (Conv, TrainedConv)) else weight.stride()


def _is_converted(weight: Any) -> bool:
    return (
        torch.is_tensor(weight)
        and weight.dtype == torch.float32
        and autocast_dtype(weight.device) in (torch.float16, torch.bfloat16)
        and 0 < weight.numel() <= _GROUP_ELEMENTS
        and (weight.is_contiguous() or is_channels_last(weight))
    )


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
