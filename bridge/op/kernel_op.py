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

from .base import Needs, Op

GRAD = "grad_"
_BLOCK = 256
_ARRAY = (POINTER, VIEW)

Values = dict[str, Any]


class KernelOp(Op):
    """The op of two kernels. The roles of their parameters are read from their signatures.

    Attributes:
        schema: Its parameters' types: the forward kernel's const arrays and free numbers.
        outputs: The names of the forward kernel's other arrays.
        saved: The inputs and outputs that the backward kernel reads.
        upstream: The outputs whose gradients it reads.
        differentiated: The inputs whose gradients it writes.
    """

    wants_shapes = True  # The rules may ask for the shape of an input that was not kept.

    def __init__(
        self,
        label: str,
        name: str,
        forward: Kernel,
        backward: Kernel | None,
        shape: Callable[..., Any] | None,
        sizes: Mapping[str, Callable[..., Any]],
        launches: tuple[Callable[..., Any] | None, Callable[..., Any] | None],
        zero_gradients: bool,
    ) -> None:
        self.label = label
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
        arguments = [p for p in parameters if p.name not in (*self.outputs, *derived)]
        self.inputs = [p.name for p in arguments if p.kind in _ARRAY]
        if not self.inputs or not self.outputs:
            raise TypeError(
                f"{forward.signature} needs a const pointer for each input and a non-const "
                "pointer for each output, and at least one of both"
            )
        self.schema = {parameter.name: _schema_type(parameter) for parameter in arguments}
        names = list(self.schema)
        self._numbers = [name for name in names if name not in self.inputs]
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
        self.reads = [place for place, name in enumerate(self.inputs) if name in self.saved]
        self.kept = [place for place, name in enumerate(self.outputs) if name in self.saved]
        super().__init__(
            name,
            formula=None,
            allocate=self._allocate,
            forward=self._run_forward,
            backward=self._run_backward,
            results=len(self.outputs),
            replay=False,  # A rule may read anything.
        )

    def reached(self, needs: Needs, grads: Sequence[Tensor | None]) -> Needs:
        """Raises for a gradient that no kernel gives."""
        for name, need in zip(self.inputs, needs, strict=True):
            if need and name not in self.differentiated:
                raise RuntimeError(
                    f"{self.label} has no gradient for {name}: give bridge.op a backward kernel "
                    f"that writes {GRAD}{name}, or detach {name}"
                )
        for name, grad in zip(self.outputs, grads, strict=True):
            if grad is not None and grad.is_floating_point() and name not in self.upstream:
                raise RuntimeError(
                    f"{self.label} has no gradient through {name}: give bridge.op a backward "
                    f"kernel that reads {GRAD}{name}, or detach {name}"
                )
        return needs

    def _by_name(self, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> Values:
        return dict(zip((*self.inputs, *self._numbers), (*tensors, *numbers), strict=True))

    def _allocate(self, tensors: Sequence[Tensor], numbers: Sequence[Any], _: bool) -> list[Tensor]:
        first, values = tensors[0], self._by_name(tensors, numbers)
        kernel = self._forward.for_values(values)
        dtypes = {parameter.name: parameter.dtype for parameter in kernel.signature.parameters}
        return [
            first.new_empty(shape, dtype=getattr(torch, dtypes[name] or "", first.dtype))
            for name, shape in zip(self.outputs, self._output_shapes(values), strict=True)
        ]

    def _run_forward(
        self, tensors: Sequence[Tensor], numbers: Sequence[Any], outputs: Sequence[Tensor]
    ) -> None:
        values = self._by_name(tensors, numbers) | dict(zip(self.outputs, outputs, strict=True))
        self._launch_kernel(self._forward, self._launches[0], values)

    def _run_backward(
        self,
        tensors: Sequence[Tensor],
        numbers: Sequence[Any],
        kept: Sequence[Tensor],
        grads: Sequence[Tensor],
        needs: Needs,
    ) -> list[Tensor | None]:
        assert self._backward is not None
        values = self._by_name(tensors, numbers)
        values.update(zip([name for name in self.outputs if name in self.saved], kept, strict=True))
        values.update(zip([GRAD + name for name in self.outputs], grads, strict=True))
        for name in self.differentiated:
            values[GRAD + name] = self._new_gradient(values[name], values[name].shape)
        self._launch_kernel(self._backward, self._launches[1] or self._launches[0], values)
        pairs = zip(self.inputs, needs, strict=True)
        return [values[GRAD + name] if need else None for name, need in pairs]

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
                    f"{self.label} has no shape rule, so its inputs need one shape: got {found}"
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
                f"the shape rule of {self.label} must give a shape for each of "
                f"{', '.join(self.outputs)}, but gave {result!r}"
            )
        return list(shapes)

    def _launch_kernel(self, instances: Instances, rule: Rule | None, values: Values) -> None:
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
                    f"{self.label} is not elementwise ({self.inputs[0]} has {count} elements and "
                    f"{name} has {tensor.numel()}), so bridge.op needs {remedy}"
                )
        return count


def _schema_type(parameter: Parameter) -> str:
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
