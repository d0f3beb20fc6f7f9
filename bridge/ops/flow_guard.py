"""Notes what the description of a flow rests on, and tells cheaply whether that has changed."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from bridge import internals

Table = dict[Any, Any]
_version, _is_trained = operator.attrgetter("_version"), operator.attrgetter("requires_grad")


class UnfitError(ValueError):
    """Something has no description. The message says why, as `explain` shows it."""


def source(module: nn.Module, name: str) -> Callable[[], Tensor]:
    """Fetches a parameter or a buffer, faster than ``getattr`` does."""
    return functools.partial(_table_of(module, name).__getitem__, name)


def _table_of(module: nn.Module, name: str) -> Table:
    for table in (module._parameters, module._buffers):
        if table.get(name) is not None:
            return table
    raise UnfitError(f"the {name} of a {type(module).__name__} is no parameter or buffer")


class Guard:
    """Holds while the watched modules keep their classes, attributes, hooks and constants.

    Weights may change, and be replaced by others of their kind. Checking never waits for the GPU,
    unless a constant has been written to: it is then read again, and may prove to be the same.
    """

    def __init__(self) -> None:
        self._modules: dict[int, nn.Module] = {}
        self._classes: list[type] = []
        self._tables: list[Table] = []
        self._contents: list[Callable[[], bool]] = []
        self._versions: list[int] = []
        self._empty: dict[int, Table] = {}
        self._hooked: dict[int, Table] = {}
        self._attributes: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._constants: list[Callable[[], Tensor]] = []
        self._values: dict[tuple[int, str], NDArray[Any]] = {}
        self._tensors: list[Tensor] = []
        self._stamps: list[tuple[int, int]] = []
        self._weight: Callable[[], Tensor | None] | None = None
        self._place: tuple[Any, ...] = ()

    @property
    def dtype(self) -> torch.dtype | None:
        """That of the first parameter in the watched modules."""
        return self._place[0] if self._place else None

    def watch(self, module: nn.Module) -> None:
        """Note the class of ``module``, its attributes, and which children and tensors it has."""
        if id(module) in self._modules:
            return
        self._modules[id(module)] = module
        self._classes.append(type(module))
        for table in (vars(module), module._modules):
            self._note(table, functools.partial(_is_same, table, dict(table)))
        for table in (module._parameters, module._buffers):
            self._note(table, functools.partial(_is_like, table, _kinds(table)))
        if self._weight is None:  # `to` changes a parameter, and not its table.
            tables = (each._parameters for each in module.modules())
            slots = ((t, name) for t in tables for name in t if t[name] is not None)
            if slot := next(slots, None):
                self._weight = functools.partial(slot[0].get, slot[1])
                self._place = _place_of(self._weight())

    def attribute(self, owner: Any, name: str) -> Any:
        """One attribute, or None, of something whose others may change in every call."""
        value = getattr(owner, name, None)
        self._attributes.setdefault((id(owner), name), (owner, name, value))
        return value

    def has_hooks(self, module: nn.Module) -> bool:
        """Whether a call of ``module`` runs hooks. The answer is watched."""
        tables = internals.hook_tables(module)
        hooked = [table for table in tables if table]
        self._hooked.update((id(table), table) for table in hooked[:1])
        if not hooked:
            self._empty.update(zip(map(id, tables), tables, strict=True))
        return bool(hooked)

    def constant(self, module: nn.Module, name: str) -> NDArray[Any]:
        """The values of a buffer, such as a mask or a permutation. They are watched."""
        if (key := (id(module), name)) not in self._values:
            self.watch(module)
            fetch = source(module, name)
            if (tensor := fetch()).requires_grad:
                raise UnfitError(f"the {name} of a {type(module).__name__} is trained")
            self._values[key] = _values_of(tensor)
            self._constants.append(fetch)
            self._tensors.append(tensor)
            self._stamps += _stamps([tensor])
        return self._values[key]

    def holds(self) -> bool:
        """Whether a description that was made under this guard is still right."""
        if any(self._empty.values()) or not all(self._hooked.values()):
            return False
        if list(map(type, self._modules.values())) != self._classes:
            return False
        for owner, name, value in self._attributes.values():
            if getattr(owner, name, None) is not value:
                return False
        versions = list(map(internals.dict_version, self._tables))
        if versions != self._versions:
            if not all(map(operator.call, self._contents)):
                return False
            self._versions = versions
        if self._weight and _place_of(self._weight()) != self._place:
            return False
        return self._constants_hold()

    def _note(self, table: Table, is_unchanged: Callable[[], bool]) -> None:
        if not table:
            self._empty[id(table)] = table
            return
        self._tables.append(table)
        self._contents.append(is_unchanged)
        self._versions.append(internals.dict_version(table))

    def _constants_hold(self) -> bool:
        tensors = list(map(operator.call, self._constants))
        stamps = _stamps(tensors)
        is_same = all(map(operator.is_, tensors, self._tensors)) and not any(
            map(_is_trained, tensors)
        )
        if is_same and len(stamps) == len(tensors) and stamps == self._stamps:
            return True
        for tensor, values in zip(tensors, self._values.values(), strict=True):
            if tensor.requires_grad or not np.array_equal(_values_of(tensor), values):
                return False
        self._tensors, self._stamps = tensors, stamps
        return True


def _place_of(tensor: Tensor | None) -> tuple[Any, ...]:
    return () if tensor is None else (tensor.dtype, tensor.device)


def _stamps(tensors: list[Tensor]) -> list[tuple[int, int]]:
    """What a write to a tensor changes. Empty if one is an inference tensor, which shows none."""
    try:
        return list(zip(map(_version, tensors), map(Tensor.data_ptr, tensors), strict=True))
    except RuntimeError:
        return []


def _values_of(tensor: Tensor) -> NDArray[Any]:
    dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
    return tensor.to("cpu", dtype, copy=True).numpy()


def _is_same(table: Table, before: Table) -> bool:
    return list(table) == list(before) and all(map(operator.is_, table.values(), before.values()))


def _is_like(table: Table, kinds: list[Any]) -> bool:
    return _kinds(table) == kinds


def _kinds(table: Table) -> list[Any]:
    return [
        (name, type(t))
        if t is None or nn.parameter.is_lazy(t)
        else (name, t.shape, t.dtype, t.device)
        for name, t in table.items()
    ]
