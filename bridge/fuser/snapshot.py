"""Tells in a few passes of C loops that nothing in a module tree has changed."""

import itertools
import operator
import re
import weakref
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from bridge import internals
from bridge.tensors import PLAIN

# A tree that changes in every call is not walked in every call.
_CALLS_BETWEEN_WALKS = 16
# More than half of a module's dicts, which hardly any forward reads.
LEFT_OUT = frozenset(n for n in vars(nn.Module()) if re.search("state_dict|_hooks_", n))


class Snapshot:
    """The modules, dicts and tensors that can be reached from a module through dicts alone.

    It notes each module's class, each dict's version and each tensor's metadata.
    """

    def __init__(self, root: nn.Module) -> None:
        modules, self._dicts, self._empty = [], list[Any](), list[Any]()
        self._holders, self._keys = list[Any](), list[Any]()
        pending: list[Any] = [root]
        seen = set()
        while pending:
            if id(table := pending.pop()) in seen:
                continue
            seen.add(id(table))
            if isinstance(table, nn.Module):
                modules.append(table)
                table = vars(table)
            else:
                (self._dicts if table else self._empty).append(table)
            for key, value in table.items():
                if type(value) is OrderedDict and key in LEFT_OUT:
                    continue
                if isinstance(value, nn.Module) or type(value) in (dict, OrderedDict):
                    pending.append(value)
                elif type(value) in PLAIN and value.layout is torch.strided and not value.is_nested:
                    self._holders.append(table)
                    self._keys.append(key)
        tensors = self._tensors()
        self.tensor_ids = frozenset(map(id, tensors))
        self._modules, self._classes = list(map(weakref.ref, modules)), list(map(type, modules))
        self._versions, self._fits = self._versions_of(modules), internals.tensor_guard(tensors)

    def holds(self, root: nn.Module) -> bool:
        modules: list[Any] = list(map(operator.call, self._modules))
        return (
            modules[0] is root
            and list(map(type, modules)) == self._classes
            and self._versions_of(modules) == self._versions
            and not any(self._empty)
            and self._fits(*self._tensors())
        )

    def _tensors(self) -> list[Tensor]:
        return list(map(operator.getitem, self._holders, self._keys))

    def _versions_of(self, modules: list[nn.Module]) -> list[int]:
        return list(map(internals.dict_version, itertools.chain(map(vars, modules), self._dicts)))


class Watch:
    """Keeps a snapshot of one module while it holds."""

    def __init__(self) -> None:
        self._snapshot: Snapshot | None = None
        self._calls = 0

    def current(self, root: nn.Module) -> Snapshot | None:
        """The same object as before if nothing has changed; or a new one, or none."""
        if self._snapshot and not self._snapshot.holds(root):
            self._snapshot = None
        if self._snapshot is None:
            self._calls += 1
            if self._calls % _CALLS_BETWEEN_WALKS == 2:
                self._snapshot = Snapshot(root)
        return self._snapshot
