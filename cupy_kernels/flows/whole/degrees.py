"""Finds from a layer's masks in which order its targets can be solved for, and its units finished.

Inverting an autoregressive layer takes one step for each degree. A step finishes the units that
need only the targets of earlier steps, and then solves for the targets that need only those units.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .description import ZERO, Conditioned, Indices, Input, Linear, Value, operands

# For each unit and each target, whether the unit depends on it.
Dependence = NDArray[np.bool_]


class Degrees(NamedTuple):
    """The step of each target, and of each unit of each value.

    Values that meet element by element have the same steps, so that they sort alike. Of those, the
    `early` ones depend on no target, and can be finished whole in the first step.
    """

    targets: Indices
    units: dict[Value, Indices]
    early: frozenset[Value]

    @property
    def steps(self) -> int:
        return int(self.targets.max(initial=0)) + 1


def degrees_of(layer: Conditioned) -> Degrees:
    """The steps of a layer in its direction. Raises ValueError if its masks allow no order."""
    return _solving(layer) if layer.inverse and layer.is_autoregressive else _at_once(layer)


def sorting_of(layer: Conditioned) -> Degrees:
    """The degrees by which to sort the units in either direction, so that masks become stairs."""
    with suppress(ValueError):
        if layer.is_autoregressive:
            return _solving(layer)
    return _at_once(layer)


def _at_once(layer: Conditioned) -> Degrees:
    units = {value: np.zeros(value.width, np.int64) for value in layer.values}
    return Degrees(np.zeros(len(layer.targets), np.int64), units, frozenset(units))


def _solving(layer: Conditioned) -> Degrees:
    depends = _dependence(layer)
    results = [
        _through(part, depends)
        if isinstance(part, Linear)
        else np.zeros((part.width, len(layer.targets)), bool)
        for part in layer.head
    ]
    none = np.zeros((1, len(layer.targets)), bool)  # The row that ZERO picks.
    targets = _levels(np.asarray(np.concatenate([*results, none])[layer.units].any(1)))
    units = {value: np.where(on, targets + 1, 0).max(1) for value, on in depends.items()}
    early: set[Value] = set()
    for value in layer.values:
        reads = isinstance(value, Input) and depends[value].any()
        if not reads and early.issuperset(operands(value)):
            early.add(value)
    return Degrees(targets, units, frozenset(early))


def _dependence(layer: Conditioned) -> dict[Value, Dependence]:
    targets = np.array(layer.targets)
    depends = {value: np.zeros((value.width, len(targets)), bool) for value in layer.values}
    count = -1
    # A sum passes its dependence back to both terms, so one sweep may not be enough.
    while count != (count := sum(int(on.sum()) for on in depends.values())):
        for value, on in depends.items():
            if isinstance(value, Input):
                on[: len(value.features)] = np.array(value.features)[:, None] == targets
            elif isinstance(value, Linear):
                on |= _through(value, depends)
            else:
                for operand in operands(value):
                    on |= depends[operand]
                for operand in operands(value):
                    depends[operand] |= on
    return depends


def _through(linear: Linear, depends: dict[Value, Dependence]) -> Dependence:
    connected = (linear.weight.index != ZERO).astype(np.float32)
    return connected @ depends[linear.input].astype(np.float32) > 0


def _levels(needs: Dependence) -> Indices:
    """For each target, the length of the longest chain of targets that it waits for."""
    levels, waiting, level = np.full(len(needs), -1), needs.sum(1), 0
    while (levels < 0).any():
        ready = (levels < 0) & (waiting == 0)
        if not ready.any():
            raise ValueError("its masks let a feature depend on itself")
        levels[ready], level = level, level + 1
        waiting = waiting - needs[:, ready].sum(1)
    return levels
