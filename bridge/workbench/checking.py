"""`bridge.check`: is this kernel, function or module right?"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bridge.workbench.accuracy import RESIDUE, compare, describe_elements, differs, floor_of
from bridge.workbench.copies import promoted
from bridge.workbench.draws import SameDraws
from bridge.workbench.leaves import named_results
from bridge.workbench.medians import median_comparison
from bridge.workbench.poison import PoisonedAllocations, poison_value
from bridge.workbench.report import Comparison, Report
from bridge.workbench.trial import Trial, is_module, module_of, run_trial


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
    max(2e-6, epsilon). Unwritten outputs fail too, as do writes that the reference does not make,
    missing ones that it does, and a reference so noisy that zeros would pass.

    Args:
        candidate: A function, a module or a module's method. It may return nested tensors.
        reference: The same in plain torch. A module's parameters are promoted with the inputs,
            and its buffers, such as running statistics, are compared after the call.
        inputs: Tensors are copied for each run, with their strides, overlaps and misalignment.
            Other values pass unchanged. Neither inputs nor modules are changed by a check.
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
    seeded. Gross errors, and faults other than rounding, fail on any seed.
    """
    __tracebackhide__ = True
    if seeds < 1:
        raise ValueError(f"seeds must be at least 1, not {seeds}")
    samples: dict[str, dict[int, Comparison]] = {}
    for seed in range(seeds):
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            torch.manual_seed(seed)
            candidate, reference, *inputs = make_case(seed)
            report = Expectation(reference, inputs, grad).judge(candidate, repeatable and seed == 0)
        for comparison in report.comparisons:
            samples.setdefault(comparison.name, {})[seed] = comparison
    medians = [median_comparison(group, name.startswith("grad")) for name, group in samples.items()]
    return Report(tuple(medians)).require()


def check_tensors(actual: Any, exact: Any, eager: Any = None) -> Report:
    """Apply the rule of `check` to results that are already computed, nested or not.

    `exact` is the float64 result and `eager` torch's in the working dtype. Without `eager`, only
    the floor of max(2e-6, epsilon) is allowed.
    """
    __tracebackhide__ = True
    (ours, our_labels), (exacts, labels) = named_results(actual), named_results(exact)
    eagers, labels = ({}, labels) if eager is None else named_results(eager)
    if not exacts:
        raise ValueError("the exact result holds no tensors, so there is nothing to compare")
    return Report(
        (*_compare_groups(ours, exacts, eagers), *_compare_labels(our_labels, labels))
    ).require()


class Expectation:
    """A reference's results on some inputs, against which any number of candidates are judged."""

    def __init__(self, reference: Callable[..., Any], inputs: Sequence[Any], grad: bool) -> None:
        self._reference, self._inputs = reference, inputs
        self._upstream: dict[str, Tensor] | None = {} if grad else None
        self._eager = run_trial(reference, inputs, upstream=self._upstream)
        if not self._eager.outputs and not self._eager.modified:
            raise ValueError("the reference returned no tensors, so there is nothing to compare")
        if grad and not self._eager.differentiable:
            raise ValueError("grad=True, but no output of the reference has a gradient")
        self._exact = self._run_exactly()
        self._eager.returned.clear()
        self._exact.returned.clear()
        self._is_steady = False

    def judge(self, candidate: Callable[..., Any], repeatable: bool = True) -> Report:
        """Run the candidate and report on it, without raising."""
        trial = self._run(candidate)
        faults = self._repeat(candidate, trial) if repeatable else {}
        for name in self._eager.differentiable - trial.differentiable:
            faults.setdefault(name, "has no gradient: it is not connected to autograd")
        comparisons = [
            Comparison(item.name, fault=faults[item.name]) if item.name in faults else item
            for item in self._compare(trial, is_module(candidate))
        ]
        if not self._is_steady:
            self._refuse_an_unsteady_reference(comparisons)
        return Report(tuple(comparisons))

    def _run_exactly(self) -> Trial:
        """Run the reference in float64, with the random numbers of its other run."""
        run = partial(run_trial, self._reference, self._inputs, upstream=self._upstream)
        draws: AbstractContextManager[Any] = nullcontext()
        if self._eager.drew_numbers:
            with SameDraws() as recorded:
                run()
            draws = recorded.rewind()
        try:
            with draws:
                return run(promote=True)
        except RuntimeError as error:
            error.add_note(
                "This was the reference's float64 run. Only inputs and a module's own parameters "
                "and buffers are promoted: pass the tensors that it closes over as inputs."
            )
            raise

    def _refuse_an_unsteady_reference(self, comparisons: Sequence[Comparison]) -> None:
        """Where a limit is wider than rounding usually makes it, see that rounding is the cause."""
        outputs = self._eager.outputs
        wide = [
            item
            for item in comparisons
            if item.name in outputs
            and item.norm
            and item.l2_limit > 10 * floor_of(outputs[item.name].dtype)
        ]
        if not wide:
            return
        again = self._run_exactly().outputs
        for item in wide:
            first, second = self._exact.outputs[item.name], again.get(item.name)
            if first.dtype != promoted(first.dtype) or second is None:
                continue
            # In float64, the order of atomic additions changes next to nothing.
            if compare(item.name, second, first).l2 > max(item.l2_limit / 100, RESIDUE / item.norm):
                raise ValueError(
                    f"the reference's {item.name} differs from call to call, so it cannot be "
                    "judged by: draw from torch's default generator, or pass the noise as an input"
                )
        self._is_steady = True

    def _run(self, candidate: Callable[..., Any], second: bool = False) -> Trial:
        reference = module_of(self._reference)
        with PoisonedAllocations(second):
            return run_trial(candidate, self._inputs, upstream=self._upstream, reference=reference)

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

    def _compare(self, trial: Trial, has_state: bool) -> Iterator[Comparison]:
        exact, eager = self._exact, self._eager
        yield from _compare_groups(trial.outputs, exact.outputs, eager.outputs)
        yield from _compare_labels(trial.labels, eager.labels)
        yield from self._compare_gradients(trial)
        yield from self._compare_writes(trial, has_state)

    def _compare_gradients(self, trial: Trial) -> list[Comparison]:
        exact, eager = self._exact, self._eager
        found = list(
            _compare_groups(trial.input_gradients, exact.input_gradients, eager.input_gradients)
        )
        if exact.parameter_gradients and not trial.has_unnamed_parameters:
            found += _compare_groups(
                trial.parameter_gradients, exact.parameter_gradients, eager.parameter_gradients
            )
        # A gradient that nearly cancels is noise beside itself, but not beside the others.
        largest = max((item.norm for item in found if item.l2_limit < 1), default=0.0)
        return [
            replace(item, noisy=item.noisy and item.l2_limit * item.norm > largest)
            for item in found
        ]

    def _compare_writes(self, trial: Trial, has_state: bool) -> Iterator[Comparison]:
        exact, eager = self._exact, self._eager
        # Either side may keep private buffers, such as index tables.
        for name in trial.buffers:
            if name in exact.buffers:
                yield compare(name, trial.buffers[name], exact.buffers[name], eager.buffers[name])
        if has_state and not trial.updated_buffers:
            for name in eager.updated_buffers:
                if name not in trial.buffers:
                    yield Comparison(name, fault="is missing, but the reference updates it")
        for name, (before, after) in trial.modified.items():
            if name in exact.modified:  # Eager's update may be too small to change its dtype.
                rounded = eager.modified[name][1] if name in eager.modified else before
                yield compare(name, after, exact.modified[name][1], rounded)
            elif before.shape != after.shape:
                yield Comparison(name, fault="was reshaped in place")
            else:
                fault = describe_elements(differs(before, after), "were modified", after, before)
                yield Comparison(name, fault=fault)
        for name in eager.modified:
            # What a plain function does to the parameters that it closes over cannot be seen.
            seen = has_state or name.startswith("input[") or not exact.outputs
            if seen and name in exact.modified and name not in trial.modified:
                yield Comparison(name, fault="was not written, but the reference writes it")
        for name, fault in trial.strays.items():
            if name not in eager.strays:
                yield Comparison(f"memory of {name}", fault=fault)


def _compare_labels(actual: dict[str, Any], expected: dict[str, Any]) -> Iterator[Comparison]:
    for name in expected | actual:
        if (found := actual.get(name)) != (wanted := expected.get(name)):
            yield Comparison(name, fault=f"is {found!r}, expected {wanted!r}")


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
