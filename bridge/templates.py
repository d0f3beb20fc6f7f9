"""Templated kernels, instantiated for a dtype on demand."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any

import torch

from cupy_kernels.runtime.arguments import Strided
from cupy_kernels.runtime.dtypes import C_TYPE
from cupy_kernels.runtime.geometry import Dims
from cupy_kernels.runtime.kernel import Kernel
from cupy_kernels.runtime.signature import POINTER, VIEW
from cupy_kernels.runtime.source import without_comments

from .launch import DTYPE_NAME, TorchKernel, launch

_DTYPE_OF = {c_type: dtype for dtype, c_type in C_TYPE.items()}
_FIRST_ARGUMENT = re.compile(r"([^<]*<)\s*([^,<>]*?)\s*([,>].*)", re.DOTALL)


class Instances:
    """The instances of a kernel such as `scale<float, 4>` for other element types.

    The element type is the first template argument. A kernel without one is its only instance.
    """

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._parts = _FIRST_ARGUMENT.fullmatch(kernel.name)
        self._dtype = _DTYPE_OF.get(self._parts[2]) if self._parts else None
        self._instances = {self._dtype: kernel}

    def for_values(self, values: dict[str, Any]) -> Kernel:
        """Return the instance that suits a launch's arguments, given by name."""
        dtype = self._deduce(values)
        if dtype is None or self._parts is None or self._dtype is None:
            return self._kernel
        if dtype not in self._instances:
            if dtype not in C_TYPE:
                raise TypeError(f"{self._kernel.name} has no instance for {dtype} tensors")
            name = self._parts[1] + C_TYPE[dtype] + self._parts[3]
            self._instances[dtype] = _renamed(self._kernel, name)
        return self._instances[dtype]

    def for_arguments(self, args: Sequence[Any]) -> Kernel:
        """Return the instance that suits a launch's arguments."""
        if not isinstance(args, tuple | list):
            return self._kernel  # Its launch explains what is wrong.
        names = (parameter.name for parameter in self._kernel.signature.parameters)
        return self.for_values(dict(zip(names, args, strict=False)))

    def _deduce(self, values: dict[str, Any]) -> str | None:
        """Return the dtype of the first tensor whose parameter has the element type."""
        for parameter in self._kernel.signature.parameters:
            if parameter.dtype == self._dtype and parameter.kind in (POINTER, VIEW):
                value = values.get(parameter.name)
                tensor = value.array if isinstance(value, Strided) else value
                if isinstance(tensor, torch.Tensor):
                    return DTYPE_NAME[tensor.dtype]
        return None


class Template(TorchKernel):
    """A kernel template of a cell. A call takes the element type from its tensors.

    `template[torch.float16, 4]` is one instance. The arguments may be dtypes, numbers or C++.
    """

    @property
    def has_arguments(self) -> bool:
        """Whether the name is a whole instance, which stands for the template in reports."""
        return "<" in self.name

    @functools.cached_property
    def _instances(self) -> Instances:
        return Instances(self)

    @functools.cached_property
    def _explicit(self) -> dict[str, TorchKernel]:
        return {}

    def __getitem__(self, arguments: Any) -> TorchKernel:
        spelled = map(_spell, arguments if isinstance(arguments, tuple) else (arguments,))
        name = f"{self.name.partition('<')[0]}<{', '.join(spelled)}>"
        if name not in self._explicit:
            instance = _renamed(self, name)
            _ = instance.build
            self._explicit[name] = instance
        return self._explicit[name]

    def __call__(self, grid: Dims, block: Dims, args: Sequence[Any], shared_mem: int = 0) -> None:
        if not self.has_arguments:
            raise TypeError(f"{self.name} needs template arguments: call {self.name}[...](...)")
        launch(self._instances.for_arguments(args), grid, block, args, shared_mem)

    def __repr__(self) -> str:
        if self.has_arguments:
            return super().__repr__()
        parameters = ", ".join(template_parameters(self.source.read(), self.name) or ())
        return f"<kernel template {self.name}<{parameters}>: index it with its arguments>"


def template_parameters(text: str, name: str) -> list[str] | None:
    """Return the template parameters that the kernel `name` declares, or None if it has none."""
    code = without_comments(text)
    for keyword in re.finditer(r"\btemplate\s*<", code):
        parameters, end = _split_angles(code, keyword.end())
        declaration = re.split(r"[;{]", code[end:], maxsplit=1)[0]
        if parameters and re.search(rf"\b__global__\b.*\b{name}\s*\(", declaration, re.DOTALL):
            return parameters
    return None


def default_arguments(parameters: Sequence[str]) -> str | None:
    """Return `float` for each type without a default, or None if a number has no default."""
    arguments: list[str] = []
    for parameter in parameters:
        declared, _, default = parameter.partition("=")
        if default and arguments:
            break
        if not default and not re.match(r"(class|typename)\b", declared):
            return None
        arguments.append(default.strip() or "float")
    return ", ".join(arguments)


def _split_angles(code: str, start: int) -> tuple[list[str], int]:
    """Split the list that starts at `start` at its commas; also return where it ends."""
    pieces, angles, parentheses = [], 0, 0
    for position in range(start, len(code)):
        letter = code[position]
        parentheses += (letter == "(") - (letter == ")")
        if parentheses:
            continue
        if angles == 0 and letter in ",>":
            pieces.append(code[start:position].strip())
            start = position + 1
            if letter == ">":
                break
        angles += (letter == "<") - (letter == ">")
    return [piece for piece in pieces if piece], start


def _spell(argument: Any) -> str:
    if isinstance(argument, torch.dtype):
        if DTYPE_NAME[argument] not in C_TYPE:
            raise TypeError(f"{argument} has no C type")
        return C_TYPE[DTYPE_NAME[argument]]
    if isinstance(argument, bool):
        return str(argument).lower()
    if isinstance(argument, int | str):
        return str(argument)
    raise TypeError(f"a template argument is a torch dtype, an integer or C++, not {argument!r}")


def _renamed(kernel: Kernel, name: str) -> TorchKernel:
    return TorchKernel(kernel.source, name, kernel.defines, kernel.options)
