"""Notice when the Python state that a traced ``forward`` may have read changes.

A trace bakes in every number, flag and branch. So everything that the forward can reach is
recorded: attributes, hooks, containers, class attributes, globals and closures. The check before
each call compares identities in C loops, which costs about a microsecond per module.
"""

import operator
from collections.abc import Iterator
from itertools import chain

import numpy as np
from torch import nn

from .reach import Reach, cell_value


class Watch:
    """A record of everything that ``module.forward`` can reach.

    `tensors`, `tests_identity` and `obstacles` are those of its `Reach`.
    """

    def __init__(self, module: nn.Module) -> None:
        reach = Reach(module)  # Not kept: it holds every object that it has seen.
        self.tensors, self.obstacles = reach.tensors, reach.obstacles
        self.tests_identity = reach.tests_identity
        self._containers, self._classes = reach.containers, reach.classes
        self._views, self._cells, self._probes = reach.views, reach.cells, reach.probes
        self._spaces, self._keys = reach.spaces, reach.keys
        self._owners, self._attributes = reach.owners, reach.attributes
        self._copies = [container.copy() for container in self._containers]
        self._lengths = list(map(len, self._views))
        self._objects = list(self._current())
        self._readings = [probe() for probe in self._probes]

    def unchanged(self) -> bool:
        """Whether everything is as it was."""
        return (
            list(map(len, self._views)) == self._lengths
            and all(map(operator.is_, self._current(), self._objects))
            and (not self._probes or [probe() for probe in self._probes] == self._readings)
        )

    def restore(self) -> None:
        """Undo the assignments of a trial run of the forward."""
        for container, copy in zip(self._containers, self._copies, strict=True):
            if isinstance(container, np.ndarray):
                if container.tobytes() != copy.tobytes():
                    container[...] = copy
            elif isinstance(container, dict):
                for key in container.keys() - copy.keys():
                    del container[key]
                container.update(copy)
            else:
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(copy)
        for cls, members in self._classes:
            for name, member in members.items():
                if vars(cls).get(name) is not member:
                    setattr(cls, name, member)
        olds = iter(self._objects[sum(self._lengths) :])
        for space, key, old in zip(self._spaces, self._keys, olds, strict=False):
            if space.get(key) is not old:
                space[key] = old
        for owner, name, old in zip(self._owners, self._attributes, olds, strict=False):
            if getattr(owner, name) is not old:
                setattr(owner, name, old)
        for cell, old in zip(self._cells, olds, strict=True):
            if cell_value(cell) is not old:
                cell.cell_contents = old

    def _current(self) -> Iterator[object]:
        return chain(
            chain.from_iterable(self._views),
            map(dict.get, self._spaces, self._keys),
            map(getattr, self._owners, self._attributes),
            map(cell_value, self._cells),
        )
