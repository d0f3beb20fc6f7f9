"""Times ways of computing one thing against each other, and trusts none that it has not checked."""

import contextlib
import logging
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from bridge.autotune import LAUNCH_SECONDS, device_microseconds

from ..steps import Step, freeing, run_steps
from .conditions import Conditions, now
from .fused import FoldWeights, FusedConv

# How torch says that cuDNN lacks the memory for a conv.
_NO_MEMORY = ("out of memory", "ALLOC_FAILED")
# And that it, or cuBLAS, has no algorithm for it.
_NO_ALGORITHM = ("unable to find an engine", "No execution plans", "CUDNN_STATUS", "CUBLAS_STATUS")
# What the host takes for one step, at most.
_STEP_SECONDS = 150e-6
# Results are compared in a sample of about this many elements.
_SAMPLE = 2**22
# A result may differ by this many times what rounding an operand does to it.
_TOLERANCE = 4
# The relative error of float32 convs with and without TF32. Long sums and FFTs are far above eps.
_TF32_ERROR, _FLOAT32_ERROR = 1e-3, 2e-5

_log = logging.getLogger("cupy_kernels")


class Race:
    """Entrants are steps from `inputs` to the registers `results`. The first is the reference.

    Args:
        operands: the registers of a conv's two operands, or at least of one.

    Attributes:
        times: in microseconds, of those that ran and were right.
        is_complete: false once one had no memory, or no time, to run.
    """

    def __init__(
        self,
        title: str,
        inputs: Mapping[int, Tensor],
        operands: Sequence[int],
        results: Sequence[int],
        dtype: torch.dtype,
        conditions: Conditions,
    ) -> None:
        self.times: dict[Any, float] = {}
        self.is_complete = True
        self._title, self._inputs, self._conditions = title, inputs, conditions
        self._operands, self._results = operands, results
        self._error = torch.finfo(dtype).eps
        if dtype == torch.float32:
            self._error = _TF32_ERROR if conditions.precision == "tf32" else _FLOAT32_ERROR
        self._reference: list[tuple[Tensor, Tensor, float]] = []
        self._result_bytes = 0

    def enter(
        self,
        entrants: Mapping[Hashable, Sequence[Step]],
        checked: bool = True,
        timed: int | None = None,
    ) -> None:
        """Check each, and time its first `timed` steps. If the reference cannot run, none does."""
        for name, steps in entrants.items():
            if self.times and now() > self._conditions.deadline:
                self.is_complete = False
                return
            steps = freeing(steps, lambda r: r not in self._inputs and r not in self._results)
            with self._if_it_can(name):
                if checked and not self._is_right(steps):
                    _log.warning("%s: %s gives other values, and is left out", self._title, name)
                    continue
                self.times[name] = self._time(steps[:timed])
                _log.debug("%s: %s takes %.1f us", self._title, name, self.times[name])
            if not self.times:
                return

    def _is_right(self, steps: Sequence[Step]) -> bool:
        if not self._reference:
            self._reference = self._calibrated(steps)
            return True
        if any(isinstance(step.function, FusedConv) for step in steps):
            # torch has cuDNN add zero times the empty output. That must not be read, so NaNs go
            # into the blocks that the allocator hands out next.
            like = self._inputs[self._operands[0]]
            blocks = [
                like.new_full((self._result_bytes,), 255, dtype=torch.uint8) for _ in range(2)
            ]
            del blocks
        found = self._sampled(steps, self._inputs)
        return all(
            _distance(ours, expected, is_finite) <= allowed
            for ours, (expected, is_finite, allowed) in zip(found, self._reference, strict=True)
        )

    def _calibrated(self, steps: Sequence[Step]) -> list[tuple[Tensor, Tensor, float]]:
        """Each result, where it is finite, and how far another may be: chains amplify errors."""
        register = min(self._operands, key=lambda each: self._inputs[each].numel())
        operand = self._inputs[register]
        generator = torch.Generator(operand.device)
        factors = torch.empty_like(operand).uniform_(-1, 1, generator=generator)
        nudged = {**self._inputs, register: factors.mul_(self._error).mul_(operand).add_(operand)}
        reference = []
        pairs = zip(self._sampled(steps, self._inputs), self._sampled(steps, nudged), strict=True)
        for expected, other in pairs:
            is_finite = expected.isfinite() & other.isfinite()
            floor = self._error * _distance(expected, 0, is_finite)
            allowed = max(_TOLERANCE * _distance(other, expected, is_finite), floor)
            reference.append((expected, is_finite, allowed))
        return reference

    def _sampled(self, steps: Sequence[Step], inputs: Mapping[int, Tensor]) -> list[Tensor]:
        registers = dict(inputs)
        run_steps(steps, registers)
        self._result_bytes = max(registers[result].nbytes for result in self._results)
        return [_sample(registers[result]) for result in self._results]

    def _time(self, steps: Sequence[Step]) -> float:
        """Each timed call follows another. Outside a network, a host that lags counts too."""
        given = dict(self._inputs)
        if self._conditions.in_network:  # There one launch folds the weights of many convs.
            run_steps([step for step in steps if isinstance(step.function, FoldWeights)], given)
            steps = [step for step in steps if not isinstance(step.function, FoldWeights)]

        def call() -> None:
            run_steps(steps, dict(given))

        host = _STEP_SECONDS * len(steps) if self._conditions.in_network else LAUNCH_SECONDS
        call()  # With the untimed one below, this gets the slow first and second calls over with.
        best = min(self.times.values(), default=math.inf)
        return device_microseconds(call, call, best=best, host=host)

    @contextlib.contextmanager
    def _if_it_can(self, name: Hashable) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            lacks_memory = is_out_of_memory(error)
            if not lacks_memory and not any(words in str(error) for words in _NO_ALGORITHM):
                raise
            _log.debug("%s: %s cannot run (%s)", self._title, name, str(error).partition("\n")[0])
            self.is_complete &= not lacks_memory


def is_out_of_memory(error: RuntimeError) -> bool:
    return any(words in str(error) for words in _NO_MEMORY)


def _sample(tensor: Tensor) -> Tensor:
    """A copy of all of it, or of the two ends of its first dims."""
    for dim, size in enumerate(tensor.shape):
        if tensor.numel() > _SAMPLE:
            tensor = tensor[*[slice(None)] * dim, :: max(size - 1, 1)]
    return tensor.to(torch.float32, copy=True)


def _distance(found: Tensor, expected: Tensor | float, counts: Tensor) -> float:
    return float(torch.linalg.vector_norm((found - expected).where(counts, 0)))
