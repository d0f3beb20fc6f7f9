"""Names the tensors and other values inside nested arguments and results."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import fields, is_dataclass
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

_LABELS = (str, bytes, Enum, Set, torch.dtype)


def named_tensors(tree: Any, root: str) -> dict[str, Tensor]:
    """The tensors in nested tuples, lists and dicts, under names like `input[1]['mean']`."""
    if isinstance(tree, Tensor):
        return {root: tree}
    found: dict[str, Tensor] = {}
    if isinstance(tree, dict | tuple | list) and not pytree.tree_is_leaf(tree):
        for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
            found |= named_tensors(branch, f"{root}[{key!r}]")
    return found


def named_results(tree: Any) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Everything in a result: numbers and arrays as tensors, and labels, such as strings.

    Named tuples go by position, so that `(values, indices)` matches torch's return types. Other
    objects go by their public attributes.
    """
    tensors: dict[str, Tensor] = {}
    labels: dict[str, Any] = {}

    def visit(value: Any, name: str, parents: tuple[int, ...]) -> None:
        if isinstance(value, _LABELS):
            labels[name] = value
        elif (tensor := _as_tensor(value)) is not None:
            tensors[name] = tensor
        elif id(value) not in parents:
            for step, branch in _branches(value):
                visit(branch, name + step, (*parents, id(value)))

    visit(tree, "output", ())
    return tensors, labels


def _as_tensor(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, bool | int | float | complex | np.generic | np.ndarray):
        array = np.array(value, order="C")
        return torch.from_numpy(array) if array.dtype.kind in "biufc" else None
    return torch.from_dlpack(value) if hasattr(type(value), "__dlpack__") else None


def _branches(value: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(value, np.ndarray):
        value = value.ravel().tolist()
    if is_dataclass(value) and not isinstance(value, type):
        return [(f".{member.name}", getattr(value, member.name)) for member in fields(value)]
    if isinstance(value, Mapping | Sequence):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return [(f"[{key!r}]", branch) for key, branch in items]
    if callable(value) or isinstance(value, ModuleType):
        return []
    members = getattr(value, "__dict__", {})
    return [(f".{key}", branch) for key, branch in members.items() if not key.startswith("_")]
