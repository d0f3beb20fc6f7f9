"""`bridge.check`: is this kernel, function or module right?"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from bridge.workbench.accuracy import (
    Comparison,
    Report,
    compare,
    describe_elements,
    differs,
    median_comparison,
)
from bridge.workbench.poison import PoisonedAllocations, poison_value
from bridge.workbench.trial import Trial, module_of, named_tensors, run_trial


def check(
    candidate: Callable[..., Any],
    reference: Callable[..., Any],
    *inputs: Any,
    grad: bool = False,
    repeatable: bool = True,
) -> Report:
    """Check `candidate(*inputs)` against `reference(*inputs)`; raise AssertionError if wrong.

    The reference runs in float64 and in the inputs' dtype. The candidate's L2 error may be three
    times that of the second run and its worst element's ten times, with a floor of
    max(2e-6, epsilon). Unwritten outputs and modified inputs fail too.

    Args:
        candidate: A function, a module or a module's method. It may return nested tensors.
        reference: The same in plain torch. A module's parameters are promoted with the inputs,
            and its buffers, such as running statistics, are compared after the call.
        inputs: Tensors are copied for each run, with their strides and misalignment. Other
            values pass unchanged. Neither inputs nor modules are changed by a check.
        grad: Also compare the gradients of floating-point inputs and trainable parameters,
            for random upstream gradients.
        repeatable: Run the candidate twice and demand identical results. Turn it off for code
            that adds floats with atomics.
    """
    __tracebackhide__ = True
    return Expectation(reference, inputs, grad).judge(candidate, repeatable).require()


def check_median(
    make_case: Callable[[int], Sequence[Any]],
    *,
    seeds: int = 16,
    grad: bool = False,
    repeatable: bool = True,
) -> Report:
    """Like `check`, on the median errors over several seeds, for ill-conditioned functions.

    `make_case(seed)` returns `(candidate, reference, *inputs)`, and runs with torch's generators
    seeded. Faults other than rounding fail on any seed.
    """
    __tracebackhide__ = True
    if seeds < 1:
        raise ValueError(f"seeds must be at least 1, not {seeds}")
    samples: dict[str, list[Comparison]] = {}
    for seed in range(seeds):
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            torch.manual_seed(seed)
            candidate, reference, *inputs = make_case(seed)
            report = Expectation(reference, inputs, grad).judge(candidate, repeatable and seed == 0)
        for comparison in report.comparisons:
            samples.setdefault(comparison.name, []).append(comparison)
    return Report(tuple(median_comparison(group) for group in samples.values())).require()


def check_tensors(actual: Any, exact: Any, eager: Any = None) -> Report:
    """Apply the rule of `check` to results that are already computed, nested or not.

    `exact` is the float64 result and `eager` torch's in the working dtype. Without `eager`, only
    the floor of max(2e-6, epsilon) is allowed.
    """
    __tracebackhide__ = True
    ours, exacts, eagers = (
        named_tensors(tree, "output", results=True) for tree in (actual, exact, eager)
    )
    if not exacts:
        raise ValueError("the exact result holds no tensors, so there is nothing to compare")
    return Report(tuple(_compare_groups(ours, exacts, eagers))).require()


class Expectation:
    """A reference's results on some inputs, against which any number of candidates are judged."""

    def __init__(self, reference: Callable[..., Any], inputs: Sequence[Any], grad: bool) -> None:
        self._inputs = inputs
        self._upstream: dict[str, Tensor] | None = {} if grad else None
        self._eager = run_trial(reference, inputs, upstream=self._upstream)
        if not self._eager.outputs and not self._eager.modified:
            raise ValueError("the reference returned no tensors, so there is nothing to compare")
        if grad and not self._eager.differentiable:
            raise ValueError("grad=True, but no output of the reference has a gradient")
        try:
            self._exact = run_trial(reference, inputs, upstream=self._upstream, promote=True)
        except RuntimeError as error:
            error.add_note(
                "This was the reference's float64 run. Only inputs and a module's own parameters "
                "and buffers are promoted: pass the tensors that it closes over as inputs."
            )
            raise
        self._eager.returned.clear()
        self._exact.returned.clear()

    def judge(self, candidate: Callable[..., Any], repeatable: bool = True) -> Report:
        """Run the candidate and report on it, without raising."""
        trial = self._run(candidate)
        faults = self._repeat(candidate, trial) if repeatable else {}
        for name in self._eager.differentiable - trial.differentiable:
            faults.setdefault(name, "has no gradient: it is not connected to autograd")
        comparisons = [
            Comparison(item.name, fault=faults[item.name]) if item.name in faults else item
            for item in self._compare(trial)
        ]
        return Report(tuple(comparisons))

    def _run(self, candidate: Callable[..., Any], second: bool = False) -> Trial:
        with PoisonedAllocations(second):
            return run_trial(candidate, self._inputs, upstream=self._upstream)

    def _repeat(self, candidate: Callable[..., Any], first: Trial) -> dict[str, str]:
        """Run again with another poison, and describe each tensor that came out differently."""
        second = self._run(candidate, second=True)
        faults = {}
        for name, later in second.results.items():
            earlier = first.results.get(name)
            if earlier is None or earlier.shape != later.shape:
                faults[name] = "changes shape between runs"
            elif (changed := differs(earlier, later)).any():
                unwritten = changed & (later == poison_value(later.dtype, second=True))
                fault = describe_elements(unwritten, "were never written") or describe_elements(
                    changed, "vary between runs (a race, atomics or a read of unwritten memory)"
                )
                faults[name] = str(fault)
        return faults or self._find_stale(candidate, first, second)

    def _find_stale(
        self, candidate: Callable[..., Any], first: Trial, second: Trial
    ) -> dict[str, str]:
        """Poison outputs that outlive the call, where an old right answer may be lying."""
        module = module_of(candidate)
        state = {t.untyped_storage().data_ptr() for t in (*module.parameters(), *module.buffers())}
        reused = {
            name: tensor
            for name, (tensor, address) in second.returned.items()
            if address
            and address == first.returned[name][1]
            and tensor.untyped_storage().data_ptr() not in state
            and 0 not in tensor.stride()
        }
        if not reused:
            return {}
        for tensor in reused.values():
            tensor.data.fill_(poison_value(tensor.dtype))
        third = self._run(candidate)
        faults = {}
        for name, tensor in reused.items():
            stale = differs(third.outputs[name], second.outputs[name])
            if fault := describe_elements(stale, "were never written, and held an old answer"):
                faults[name] = fault
                tensor.data.copy_(second.outputs[name])
        return faults

    def _compare(self, trial: Trial) -> Iterator[Comparison]:
        exact, eager = self._exact, self._eager
        yield from _compare_groups(trial.outputs, exact.outputs, eager.outputs)
        yield from _compare_groups(
            trial.input_gradients, exact.input_gradients, eager.input_gradients
        )
        if trial.parameter_gradients and exact.parameter_gradients:
            yield from _compare_groups(
                trial.parameter_gradients, exact.parameter_gradients, eager.parameter_gradients
            )
        # Either side may keep private buffers, such as index tables.
        for name in trial.buffers:
            if name in exact.buffers:
                yield compare(name, trial.buffers[name], exact.buffers[name], eager.buffers[name])
        for name, (before, after) in trial.modified.items():
            if name in exact.modified and name in eager.modified:
                yield compare(name, after, exact.modified[name][1], eager.modified[name][1])
            elif before.shape != after.shape:
                yield Comparison(name, fault="was reshaped in place")
            else:
                fault = describe_elements(differs(before, after), "were modified", after, before)
                yield Comparison(name, fault=fault)
        if not exact.outputs:  # The reference works in place, so the candidate must too.
            for name in exact.modified.keys() - trial.modified.keys():
                yield Comparison(name, fault="was not written, but the reference writes it")


def _compare_groups(
    actual: dict[str, Tensor], exact: dict[str, Tensor], eager: dict[str, Tensor]
) -> Iterator[Comparison]:
    for name, expected in exact.items():
        if name in actual:
            yield compare(name, actual[name], expected, eager.get(name))
        else:
            found = ", ".join(actual) or "no tensors"
            yield Comparison(name, fault=f"is missing: the candidate gave {found}")
    for name in actual:
        if name not in exact:
            yield Comparison(name, fault="has no counterpart in the reference")
