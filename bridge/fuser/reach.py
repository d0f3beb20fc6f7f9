"""Find the Python state that a module's ``forward`` can reach."""

import builtins
import dis
import functools
import os
import random
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import pairwise
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from .intercept import GLOBAL_HOOK_TABLES, HOOK_TABLES, has_hooks

_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "bridge", "cupy_kernels", "_pytest"}
_OUR_PACKAGE = __name__.rsplit(".", 2)[0] + "."
_CLOCKS = {"time", "datetime", "secrets", "uuid"}
_ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
_STATEFUL = (Iterator, random.Random, np.random.Generator, np.random.RandomState)
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_IMPLICIT_METHODS = {"forward", "__call__", "__getattr__", "__getitem__", "__iter__", "__len__"}


class _Global(NamedTuple):
    space: dict[str, Any]
    name: str


class _Named(NamedTuple):
    name: str
    value: object


class _CodeFacts(NamedTuple):
    names: frozenset[str]
    globals: frozenset[str]
    tests_identity: bool


@functools.lru_cache(maxsize=4096)
def _read_code(code: CodeType) -> _CodeFacts:
    """What a function, with those nested in it, may look up; and whether it says ``x is y``."""
    steps = list(dis.get_instructions(code))
    inner = [_read_code(const) for const in code.co_consts if isinstance(const, CodeType)]
    names = {*code.co_names, *(const for const in code.co_consts if isinstance(const, str))}
    global_names = {step.argval for step in steps if step.opname.endswith("_GLOBAL")}
    tests_identity = any(
        second.opname == "IS_OP" or ("LOAD_FAST" in first.opname and "_NONE" in second.opname)
        for first, second in pairwise(steps)
    )
    return _CodeFacts(
        frozenset(names.union(*(facts.names for facts in inner))),
        frozenset(global_names.union(*(facts.globals for facts in inner))),
        tests_identity or any(facts.tests_identity for facts in inner),
    )


def is_library(module_name: str | None) -> bool:
    """Whether a Python module's code is taken to read no state that its user changes."""
    name = module_name or ""
    return name.partition(".")[0] in _LIBRARIES or name.startswith(_OUR_PACKAGE)


def _obstacle(value: object) -> str:
    """Why a forward that uses `value` cannot be traced, if that is so."""
    if isinstance(value, ModuleType) and value.__name__ in _CLOCKS:
        return f"it uses the {value.__name__} module"
    is_cache = hasattr(type(value), "cache_info") and not is_library(value.__module__)
    if is_cache or isinstance(value, _STATEFUL):
        return f"it uses a {type(value).__name__}, which keeps state of its own"
    return ""


def cell_value(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


class Reach:
    """Follows only the attributes that some reachable code names, until no name is new.

    Attributes:
        tensors: every tensor that was found, by id.
        tests_identity: the code uses ``is``, which a stand-in for a value cannot answer.
        obstacles: what cannot be watched, as a reason for each name or function that leads to
            it. It matters only if that code runs; under the key None, it always matters.
        views: live collections, whose length and members must stay the same.
        spaces, keys: side by side, the dict entries that must stay the same.
        owners, attributes: the same for the slots of objects.
        cells: the same for the variables of closures.
        probes: functions whose results must stay equal.
        containers, classes: what a trial run may change, and then has to put back.
    """

    def __init__(self, module: nn.Module) -> None:
        self.tensors: dict[int, torch.Tensor] = {}
        self.tests_identity = False
        self.obstacles: dict[str | CodeType | None, str] = {}
        self.containers: list[Any] = []
        self.classes: list[tuple[type, dict[str, Any]]] = []
        self.views: list[Collection[object]] = [table.values() for table in GLOBAL_HOOK_TABLES]
        self.spaces: list[dict[str, Any]] = []
        self.keys: list[str] = []
        self.owners: list[object] = []
        self.attributes: list[str] = []
        self.cells: list[CellType] = []
        self.probes: list[Callable[[], object]] = []
        self._names = set(_IMPLICIT_METHODS)
        self._seen: dict[int, object] = {}
        self._unnamed: dict[str, list[object]] = {}
        self._queue: list[object] = [module]
        while self._queue:
            value = self._queue.pop()
            name, value = value if isinstance(value, _Named) else (None, value)
            if obstacle := _obstacle(value):
                self.obstacles.update(dict.fromkeys([name, "getattr"], obstacle))
            elif not isinstance(value, _ATOMS) and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(value)
        if self._names & {"environ", "getenv"}:
            self.probes.append(os.environ.copy)

    def _visit(self, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors[id(value)] = value
        elif isinstance(value, _Global):
            self.spaces.append(value.space)
            self.keys.append(value.name)
            self._queue.append(_Named(value.name, value.space.get(value.name)))
        elif isinstance(value, nn.Module):
            self._visit_module(value)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, MethodType):
            self._queue += [value.__func__, value.__self__]
        elif isinstance(value, functools.partial):
            self._queue += [value.func, value.args, value.keywords]
        elif isinstance(value, (staticmethod, classmethod, property)):
            self._queue.append(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, (type, ModuleType)):
            self._visit_namespace(value)
        elif isinstance(value, np.ndarray):
            self.containers.append(value)
            self.probes.append(value.tobytes)
        else:
            self._visit_object(value)

    def _visit_module(self, module: nn.Module) -> None:
        space = vars(module)
        self.views += [space[name].values() for name in HOOK_TABLES if name in space]
        if has_hooks(module):
            # It runs in torch, and its hooks may rewrite its tensors on every call.
            for name, value in space.items():
                if isinstance(value, _ATOMS):
                    self.spaces.append(space)
                    self.keys.append(name)
            return
        self._add_container(space)
        own = {name: space[name] for name in space.keys() - _MODULE_INTERNALS}
        if is_library(type(module).__module__):  # Its code is not read, so no name is known.
            self._queue += own.values()
        self._follow(own)
        for name in _MODULE_TABLES:
            if isinstance(table := space.get(name), dict):
                self._add_container(table)
                self._queue += table.values()
        self._queue += type(module).__mro__

    def _visit_function(self, function: FunctionType) -> None:
        self._queue.append(getattr(function, "__wrapped__", None))
        if is_library(function.__globals__.get("__name__")):
            return
        facts = _read_code(function.__code__)
        self.tests_identity |= facts.tests_identity
        if "type" in facts.globals and facts.names & {"Tensor", "tuple", "list", "int"}:
            self.obstacles[function.__code__] = f"{function.__qualname__} branches on type()"
        for name in facts.names - self._names:
            self._queue += self._unnamed.pop(name, ())
        self._names |= facts.names
        if "getattr" in facts.globals:
            self._names.add("*")
            self._queue += self._unnamed.pop("*", ())
        for name in facts.globals:
            if name in function.__globals__ or name not in vars(builtins):
                self._queue.append(_Global(function.__globals__, name))
        self.cells += function.__closure__ or ()
        self._queue += map(cell_value, function.__closure__ or ())
        self._queue += [function.__defaults__, function.__kwdefaults__]

    def _visit_namespace(self, owner: type | ModuleType) -> None:
        home = owner.__module__ if isinstance(owner, type) else owner.__name__
        if not is_library(home):
            if isinstance(owner, type):
                self.classes.append((owner, dict(vars(owner))))
                self.views.append(vars(owner).values())
            for name, value in list(vars(owner).items()):
                is_class = isinstance(owner, type)
                self._when_named(
                    name, _Named(name, value) if is_class else _Global(vars(owner), name)
                )

    def _visit_object(self, value: Any) -> None:
        if isinstance(value, (dict, list, set, deque)):
            self._add_container(value)
            if isinstance(value, dict):
                self.views.append(value.keys())
        if isinstance(value, (dict, list, set, deque, tuple, frozenset)):
            self._queue += value.values() if isinstance(value, dict) else value
        if is_library(type(value).__module__) and "Namespace" not in type(value).__name__:
            return
        self._queue += type(value).__mro__
        if isinstance(space := getattr(value, "__dict__", None), dict):
            self._add_container(space)
            self._follow(space)
        for name in getattr(type(value), "__slots__", ()):
            if hasattr(value, name):
                self.owners.append(value)
                self.attributes.append(name)
                self._queue.append(getattr(value, name))

    def _add_container(self, container: Any) -> None:
        self.containers.append(container)
        self.views.append(container.values() if isinstance(container, dict) else container)

    def _follow(self, space: Mapping[str, object]) -> None:
        """Descend into the attributes that are named, or that ``getattr`` or torch may read."""
        for name, value in space.items():
            if isinstance(value, (torch.Tensor, nn.Module, list)):
                self._queue.append(value)
            else:
                self._when_named(name, _Named(name, value))
                self._when_named("*", _Named(name, value))

    def _when_named(self, name: str, value: object) -> None:
        if name in self._names:
            self._queue.append(value)
        else:
            self._unnamed.setdefault(name, []).append(value)
