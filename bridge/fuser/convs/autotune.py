"""Time the choices for a region against each other, on random tensors of its shapes."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bridge.autotune import device_microseconds
from cupy_kernels.reductions.ir.nodes import Shape, dense_strides
from cupy_kernels.runtime.background import finish_all

from ..lower.layout import channels_last
from ..steps import Step, compile_ahead, freeing, run_steps
from .choices import FINISHES, Choice, finished
from .region import ConvRegion, chain_of
from .variants import Variant, promising_variants

# A pose must gain the first share of the time. A finish that saves memory may cost the second.
_POSE_MARGIN, _MEMORY_MARGIN = 0.02, 0.01
_SAVES_MEMORY = ("in place", "halves")
# How torch says that cuDNN lacks the memory, or any algorithm, for a conv.
_REFUSALS = ("out of memory", "ALLOC_FAILED", "unable to find an engine", "NOT_SUPPORTED")


class Outcome(NamedTuple):
    """The winner, its time and that of the usual variant, and whether every choice could run."""

    choice: Choice
    microseconds: float
    usual: float
    is_complete: bool


class ConvTuner:
    """Measures on the current device and stream. It touches no tensor of the caller's."""

    def __init__(self, region: ConvRegion) -> None:
        self.region = region
        used = [register for step in region.steps for register in (*step.reads, *step.written)]
        self._registers = itertools.count(min(*used, 0) - 1, -1)
        self._inputs: dict[int, Tensor] = {}
        self._times: dict[Choice, float] = {}
        self._is_complete = True

    def run(self) -> Outcome | None:
        """None if there is not even the memory for the usual variant."""
        try:
            with self._if_it_can():
                self._inputs = _random_inputs(self.region)
            if not self._inputs:
                return None
            return self.decide(self._compiled(map(Choice, promising_variants(self.region))))
        finally:
            self._inputs = {}
            torch.cuda.empty_cache()  # The losers' tensors are of sizes that nothing else needs.

    def decide(self, variants: dict[Choice, list[Step]]) -> Outcome | None:
        """Times the variants, and then the finishes of the fastest."""
        self._time_all(variants)
        if Choice() not in self._times:
            return None
        variant = min(self._times, key=self._score).variant
        self._time_all(self._compiled(Choice(variant, finish) for finish in FINISHES[1:]))
        best = min(self._times, key=self._score)
        return Outcome(best, self._times[best], self._times[Choice()], self._is_complete)

    def _score(self, choice: Choice) -> float:
        margin = _POSE_MARGIN * (choice.variant != Variant())
        margin -= _MEMORY_MARGIN * (choice.finish in _SAVES_MEMORY)
        return self._times[choice] * (1 + margin)

    def _compiled(self, choices: Iterable[Choice]) -> dict[Choice, list[Step]]:
        """The steps of those that apply, whose kernels have compiled side by side."""
        entrants = {}
        for choice in choices:
            if steps := finished(self.region, choice, self._registers):
                entrants[choice] = freeing(steps, lambda register: register not in self._inputs)
                compile_ahead(steps, self._inputs)
        finish_all()
        return entrants

    def _time_all(self, entrants: dict[Choice, list[Step]]) -> None:
        for choice, steps in entrants.items():
            with self._if_it_can():
                self._times[choice] = self._time(steps)

    def _time(self, steps: Sequence[Step]) -> float:
        """Each timed call follows another, so a host that cannot keep up counts too."""

        def call() -> None:
            run_steps(steps, dict(self._inputs))

        call()  # With the untimed one below, this gets the slow first and second calls over with.
        return device_microseconds(call, call, best=min(self._times.values(), default=math.inf))

    @contextlib.contextmanager
    def _if_it_can(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not any(words in str(error) for words in _REFUSALS):
                raise
            self._is_complete &= "NOT_SUPPORTED" in str(error)


def _random_inputs(region: ConvRegion) -> dict[int, Tensor]:
    """A tensor for each register that the region reads from outside."""
    conv = region.conv
    forms: dict[int, tuple[Shape, Shape, torch.dtype]] = {
        region.step.reads[0]: (conv.shape, channels_last(conv.shape), conv.dtype),
        region.step.reads[1]: (conv.weight_shape, conv.weight_strides, conv.weight_dtype),
    }
    for step in filter(None, (region.before, region.after)):
        for read, node, strides in zip(
            step.reads, chain_of(step).inputs, step.layouts, strict=True
        ):
            dtype = getattr(torch, node.dtype)
            forms[read] = node.shape, strides or dense_strides(node.shape), dtype
    generator, inputs = torch.Generator(conv.device), {}
    for register in forms.keys() - {r for step in region.steps for r in step.written}:
        shape, strides, dtype = forms[register]
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        memory = torch.zeros(span, dtype=dtype, device=conv.device)
        if dtype.is_floating_point:  # Zeros can run faster than data does.
            memory.uniform_(-1, 1, generator=generator)
        inputs[register] = memory.as_strided(shape, strides)
    return inputs
