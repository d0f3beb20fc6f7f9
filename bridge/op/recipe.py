"""How the kernels of a `bridge.op` get their arguments, outputs and launch shapes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from bridge.launch import launch, strided
from bridge.rules import Rule, launch_shape
from bridge.templates import Instances
from cupy_kernels.runtime.dtypes import FLOATS
from cupy_kernels.runtime.kernel import Kernel
from cupy_kernels.runtime.signature import POINTER, SCALAR, VIEW, Parameter

GRAD = "grad_"
_BLOCK = 256
_ARRAY = (POINTER, VIEW)

Values = dict[str, Any]


class Recipe:
    """The roles of two kernels' parameters, read from their signatures.

    Attributes:
        arguments: The op's own parameters: the forward kernel's const arrays and free numbers.
        outputs: The names of the forward kernel's other arrays.
        saved: The inputs and outputs that the backward kernel reads.
        upstream: The outputs whose gradients it reads.
        differentiated: The inputs whose gradients it writes.
    """

    def __init__(
        self,
        name: str,
        forward: Kernel,
        backward: Kernel | None,
        shape: Callable[..., Any] | None,
        sizes: Mapping[str, Callable[..., Any]],
        launches: tuple[Callable[..., Any] | None, Callable[..., Any] | None],
        zero_gradients: bool,
    ) -> None:
        self.name = name
        self._new_gradient = Tensor.new_zeros if zero_gradients else Tensor.new_empty
        parameters = forward.signature.parameters
        self._forward = Instances(forward)
        self._backward = Instances(backward) if backward else None
        both = [*parameters, *(backward.signature.parameters if backward else ())]
        scalars = {parameter.name for parameter in both if parameter.kind == SCALAR}
        if unknown := sizes.keys() - scalars:
            raise ValueError(f"sizes names {sorted(unknown)}, but no kernel has such a number")
        self._counts_elements = "n" in scalars and "n" not in sizes
        derived = [*sizes, *(["n"] if self._counts_elements else [])]

        self.outputs = [p.name for p in parameters if p.kind in _ARRAY and not p.const]
        self.arguments = [p for p in parameters if p.name not in (*self.outputs, *derived)]
        self.inputs = [p.name for p in self.arguments if p.kind in _ARRAY]
        if not self.inputs or not self.outputs:
            raise TypeError(
                f"{forward.signature} needs a const pointer for each input and a non-const "
                "pointer for each output, and at least one of both"
            )
        names = [parameter.name for parameter in self.arguments]
        self._sizes = {key: Rule(f"sizes[{key!r}]", rule, names) for key, rule in sizes.items()}
        self._shape = Rule("shape", shape, names) if shape else None
        self._launches = [
            Rule("launch", rule, [*names, *derived]) if rule else None for rule in launches
        ]
        self.saved: list[str] = []
        self.upstream: list[str] = []
        self.differentiated: list[str] = []
        if backward:
            self._read_backward(backward, [*names, *derived])

    def allocate_outputs(self, values: Values) -> list[Tensor]:
        """Return the empty outputs. This also runs on fake tensors."""
        first = values[self.inputs[0]]
        kernel = self._forward.for_values(values)
        dtypes = {parameter.name: parameter.dtype for parameter in kernel.signature.parameters}
        return [
            first.new_empty(shape, dtype=getattr(torch, dtypes[name] or "", first.dtype))
            for name, shape in zip(self.outputs, self._output_shapes(values), strict=True)
        ]

    def run_forward(self, values: Values) -> list[Tensor]:
        """Launch the forward kernel on the op's arguments, and return the outputs."""
        outputs = self.allocate_outputs(values)
        values = values | dict(zip(self.outputs, outputs, strict=True))
        self._launch(self._forward, self._launches[0], values)
        return outputs

    def allocate_gradients(self, values: Values) -> list[Tensor]:
        """Return a contiguous tensor for each gradient. This also runs on fake tensors."""
        inputs = (values[name] for name in self.differentiated)
        return [self._new_gradient(tensor, tensor.shape) for tensor in inputs]

    def run_backward(self, values: Values) -> list[Tensor]:
        """Launch the backward kernel, and return the gradients of `differentiated`."""
        assert self._backward is not None
        gradients = self.allocate_gradients(values)
        names = [GRAD + name for name in self.differentiated]
        values = values | dict(zip(names, gradients, strict=True))
        self._launch(self._backward, self._launches[1] or self._launches[0], values)
        return gradients

    def _read_backward(self, backward: Kernel, known: Sequence[str]) -> None:
        for parameter in backward.signature.parameters:
            name, stem = parameter.name, parameter.name.removeprefix(GRAD)
            is_array = parameter.kind in _ARRAY
            if not is_array and name in known and name not in self.inputs:
                continue
            if is_array and parameter.const and name in (*self.inputs, *self.outputs):
                self.saved.append(name)
            elif is_array and parameter.const and stem in self.outputs:
                self.upstream.append(stem)
            elif is_array and not parameter.const and stem != name and stem in self.inputs:
                self.differentiated.append(stem)
            else:
                readable = [*known, *self.outputs, *(GRAD + name for name in self.outputs)]
                raise TypeError(
                    f"the op cannot fill `{parameter}` of {backward.signature}. A backward kernel "
                    f"may read (as const) {', '.join(readable)}, and may write "
                    f"{', '.join(GRAD + name for name in self.inputs)}"
                )
        if not self.upstream or not self.differentiated:
            raise TypeError(
                f"{backward.signature} must read an output's gradient, such as "
                f"{GRAD}{self.outputs[0]}, and write an input's, such as {GRAD}{self.inputs[0]}"
            )

    def _output_shapes(self, values: Values) -> list[Any]:
        if self._shape is None:
            shapes = [values[name].shape for name in self.inputs]
            if shapes.count(shapes[0]) < len(shapes):
                found = ", ".join(f"{name} {list(values[name].shape)}" for name in self.inputs)
                raise ValueError(
                    f"{self.name} has no shape rule, so its inputs must have one shape: got {found}"
                )
            return shapes[:1] * len(self.outputs)
        result = self._shape(values)
        shapes = [result] if len(self.outputs) == 1 else result
        sequences = tuple | list
        if not (
            isinstance(shapes, sequences)
            and len(shapes) == len(self.outputs)
            and all(isinstance(shape, sequences) for shape in shapes)
        ):
            raise TypeError(
                f"the shape rule of {self.name} must give a shape for each of "
                f"{', '.join(self.outputs)}, but gave {result!r}"
            )
        return list(shapes)

    def _launch(self, instances: Instances, rule: Rule | None, values: Values) -> None:
        for name, size in self._sizes.items():
            values[name] = size(values)
        if self._counts_elements:
            values["n"] = self._element_count(values, "sizes={'n': ...}")
        if rule is None:
            chosen = (self._element_count(values, "launch=") + _BLOCK - 1) // _BLOCK, _BLOCK
        else:
            chosen = rule(values)
        grid, block, shared = launch_shape(chosen)
        kernel = instances.for_values(values)
        args = [_passed(p, values[p.name]) for p in kernel.signature.parameters]
        launch(kernel, grid, block, args, shared)

    def _element_count(self, values: Values, remedy: str) -> int:
        count: int = values[self.inputs[0]].numel()
        for name in self.outputs:
            tensor = values.get(name, values.get(GRAD + name))
            if tensor is not None and tensor.numel() != count:
                raise ValueError(
                    f"{self.name} is not elementwise ({self.inputs[0]} has {count} elements and "
                    f"{name} has {tensor.numel()}), so bridge.op needs {remedy}"
                )
        return count


def schema_type(parameter: Parameter) -> str:
    """Return the type that a torch schema gives to a kernel's parameter."""
    if parameter.kind in _ARRAY:
        return "Tensor"
    if parameter.kind != SCALAR:
        raise TypeError(f"an op takes tensors and numbers, but {parameter.name} is a struct")
    if parameter.dtype in FLOATS:
        return "float"
    return "bool" if parameter.dtype == "bool" else "SymInt"


def _passed(parameter: Parameter, value: Any) -> Any:
    """Give a raw pointer the contiguous, aligned memory that it assumes; a view takes any."""
    if parameter.kind == VIEW:
        return strided(value)
    if parameter.kind == POINTER and parameter.const:
        value = value.contiguous()
        return value.clone() if value.data_ptr() % 16 else value
    return value
