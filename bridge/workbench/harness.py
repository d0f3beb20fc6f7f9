"""Checks and times the candidates of a search, on copies of the buffers that they write."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from bridge.autotune import device_microseconds
from bridge.rules import Rule
from bridge.tensors import addresses
from bridge.workbench.checking import Expectation
from bridge.workbench.copies import Copies
from bridge.workbench.tuned import Candidate, by_name
from cupy_kernels.runtime.arguments import Strided
from cupy_kernels.runtime.kernel import Kernel


class Harness:
    """One launch's arguments, and what the reference says that the launch must write."""

    def __init__(
        self, kernel: Kernel, args: Sequence[Any], launch: Rule, reference: Callable[..., Any]
    ) -> None:
        self._kernel, self._args, self._launch = kernel, tuple(args), launch
        values = by_name(kernel, args)
        self._written = [
            parameter.name
            for parameter in kernel.signature.parameters
            if isinstance(values[parameter.name], Tensor) and not parameter.const
        ]
        if not self._written:
            raise TypeError(f"{kernel.signature} writes no tensor, so it cannot be checked")
        self._reference = Rule("reference", reference, list(values))
        self._compared: list[str] = []
        self._expectation = Expectation(self._expected, self._args, grad=False)
        # The other written buffers carry something in: a value to update, or scratch state.
        read = [values[name] for name in self._reference.names if isinstance(values[name], Tensor)]
        self._pure_outputs = [
            name for name in self._compared if not any(_meet(values[name], other) for other in read)
        ]

    def problem(self, candidate: Candidate, repeatable: bool) -> str | None:
        """Return why the candidate fails the check, or None if it passes."""
        strays: dict[str, str] = {}

        def results(*args: Any) -> dict[str, Tensor]:
            own, copies = self._with_own_buffers(args)
            values = by_name(self._kernel, own)
            for name in self._pure_outputs:
                values[name].copy_(torch.empty_like(values[name]))  # Poison, inside a check.
            candidate.launch(self._launch, own)
            strays.update(copies.strays())
            return {name: values[name] for name in self._compared}

        problems = self._expectation.judge(results, repeatable).problems
        problems += [f"{name}: {fault}" for name, fault in strays.items()]
        return problems[0] if problems else None

    def microseconds(self, candidate: Candidate, cold: bool) -> float:
        """Return the candidate's time on the GPU. Every launch starts from the same contents."""
        own, _ = self._with_own_buffers(self._args)
        original, values = by_name(self._kernel, self._args), by_name(self._kernel, own)
        updated = [name for name in self._written if name not in self._pure_outputs]

        def restore() -> None:
            for name in updated:
                values[name].copy_(original[name].detach())

        return device_microseconds(
            lambda: candidate.launch(self._launch, own), restore if updated else None, cold
        )

    def _expected(self, *args: Any) -> dict[str, Tensor]:
        values = by_name(self._kernel, self._with_own_buffers(args)[0])
        result = self._reference(values)
        if not isinstance(result, Mapping):
            tensors = result if isinstance(result, tuple | list) else (result,)
            if len(tensors) != len(self._written):
                raise TypeError(
                    f"the kernel writes {', '.join(self._written)}, but the reference returned "
                    f"{len(tensors)} values. Return one for each, or a dict of those to compare"
                )
            result = dict(zip(self._written, tensors, strict=True))
        for name, tensor in result.items():
            if name not in self._written or not isinstance(tensor, Tensor):
                raise TypeError(
                    f"the reference must return tensors for {', '.join(self._written)}, "
                    f"but returned a {type(tensor).__name__} for {name}"
                )
        self._compared = list(result)
        return dict(result)

    def _with_own_buffers(self, args: Sequence[Any]) -> tuple[list[Any], Copies]:
        """Swap each written tensor for a copy, and with it any that shares its storage."""
        values = by_name(self._kernel, args)
        storages = {values[name].untyped_storage().data_ptr() for name in self._written}
        tensors = {
            name: value
            for name, value in values.items()
            if isinstance(value, Tensor) and value.untyped_storage().data_ptr() in storages
        }
        copies = Copies(tensors)
        own = [copies.of(value) if name in tensors else value for name, value in values.items()]
        pairs = zip(own, args, strict=True)
        return [Strided(new) if isinstance(old, Strided) else new for new, old in pairs], copies


def _meet(first: Tensor, second: Tensor) -> bool:
    one, other = addresses(first), addresses(second)
    return max(one.start, other.start) < min(one.stop, other.stop)
