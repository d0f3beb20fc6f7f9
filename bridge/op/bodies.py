"""A `bridge.op` whose forward and backward are Python functions."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bridge.dlpack import to_cupy, to_torch, torch_memory, torch_stream
from bridge.internals import is_traced, needs_formula, outside_tracing, without_autocast
from bridge.modes import emulate_if_cpu, state
from bridge.rules import Rule
from bridge.tensors import span
from cupy_kernels.runtime.kernel import Kernel

from . import custom_op
from .base import Needs, Op

# A call's pattern has one of these for each argument.
_TENSOR, _NUMBER, _NONE = "T", "n", "-"
_NUMBERS = (int, float, bool, torch.SymInt, torch.SymFloat)

_defined: dict[str, Bodies] = {}


class Bodies:
    """Two functions as an op. It has an `Op` for each pattern of tensors, numbers and `None`."""

    def __init__(
        self,
        label: str,
        name: str,
        forward: Callable[..., Any],
        backward: Callable[..., Any] | None,
        shape: Callable[..., Any] | None,
        arrays: str,
    ) -> None:
        if arrays not in ("torch", "cupy"):
            raise ValueError(f"arrays must be 'torch' or 'cupy', not {arrays!r}")
        if backward is not None and (isinstance(backward, Kernel) or not callable(backward)):
            raise TypeError(f"forward is a function, so backward must be one, not {backward!r}")
        self.label, self.name, self.forward, self.backward = label, name, forward, backward
        self.uses_cupy = arrays == "cupy"
        self.names, self.defaults = _parameters(forward)
        self.wanted = _parameters(backward)[0] if backward else []
        others = [name for name in self.wanted if name not in self.names]
        self.upstream = [name for name in others if name.startswith("grad")]
        self.outputs = [name for name in others if name not in self.upstream]
        if backward and not self.upstream:
            raise TypeError(
                f"the backward of {label} must take an output's gradient, in a parameter whose "
                f"name starts with 'grad'. It has {', '.join(self.wanted) or 'none'}"
            )
        self.shape = Rule("shape", shape, self.names) if shape else None
        self._ops: dict[str, BodiesOp] = {}
        _defined[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != len(self.names):
            args = self._completed(args, kwargs)
        pattern = "".join([self._kind(arg) for arg in args])
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        numbers = tuple([arg for arg in args if isinstance(arg, _NUMBERS)])
        if not tensors:
            raise TypeError(f"{self.label} needs a tensor among its arguments")
        if torch.compiler.is_compiling() or is_traced():
            results = custom_op.call(f"bodies:{self.name} {pattern}", tensors, numbers)
        elif needs_formula():
            raise NotImplementedError(
                f"forward-mode AD, torch.func and torch.jit.trace cannot see into {self.label}"
            )
        else:
            results = self.op_for(pattern).directly(tensors, numbers)
        return results[0] if len(results) == 1 else tuple(results)

    def __deepcopy__(self, memo: dict[int, Any]) -> Bodies:
        """Like a function, an op is shared by the copies of a module that holds it."""
        return self

    def op_for(self, pattern: str) -> BodiesOp:
        """Return the op for calls whose arguments have these kinds."""
        if pattern not in self._ops:
            self._ops[pattern] = BodiesOp(self, pattern)
        return self._ops[pattern]

    def _completed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        rest, given = self.names[len(args) :], {**self.defaults, **kwargs}
        fits = all([name in given for name in rest]) and all([name in rest for name in kwargs])
        if len(args) > len(self.names) or not fits:
            raise TypeError(f"{self.label} takes the arguments {', '.join(self.names)}")
        return (*args, *[given[name] for name in rest])

    def _kind(self, arg: Any) -> str:
        if isinstance(arg, Tensor):
            return _TENSOR
        if arg is not None and not isinstance(arg, _NUMBERS):
            raise TypeError(f"{self.label} takes tensors, numbers and None, not {type(arg)}")
        return _NONE if arg is None else _NUMBER


class BodiesOp(Op):
    """The two functions, for calls whose arguments have one pattern."""

    wants_shapes = True  # A gradient is checked against the shape of an input that was not kept.

    def __init__(self, bodies: Bodies, pattern: str) -> None:
        self.bodies, self.pattern = bodies, pattern
        self.inputs = [
            name for name, kind in zip(bodies.names, pattern, strict=True) if kind == _TENSOR
        ]
        self.reads = [place for place, name in enumerate(self.inputs) if name in bodies.wanted]
        self.kept = range(len(bodies.outputs))
        super().__init__(
            f"bodies:{bodies.name} {pattern}",
            formula=None,
            allocate=self._predict,
            backward=self._run_backward,
            results=sys.maxsize,  # As many as it returns.
            replay=False,
        )

    def reached(self, needs: Needs, grads: Sequence[Tensor | None]) -> Needs:
        """Raises for a gradient that the backward function does not take."""
        for place, grad in list(enumerate(grads))[len(self.bodies.upstream) :]:
            if grad is not None and grad.is_floating_point():
                raise RuntimeError(
                    f"{self.bodies.label} has no gradient through its output {place}: give "
                    "bridge.op a backward function that takes it, or detach the output"
                )
        return needs

    def compute(self, tensors: Sequence[Tensor], options: Sequence[Any], save: bool) -> Any:
        bodies, values = self.bodies, self._by_name(tensors, options)
        results = self._run(bodies.forward, values, tensors)
        if not results or not all(isinstance(result, Tensor) for result in results):
            raise TypeError(f"the forward of {bodies.label} must return one array or several")
        if len(results) < max(len(bodies.outputs), len(bodies.upstream)):
            raise TypeError(
                f"the backward of {bodies.label} takes {', '.join(bodies.wanted)}, but its forward "
                f"takes {', '.join(bodies.names)} and has {len(results)} outputs"
            )
        if bodies.shape:
            found = [(tuple(result.shape), result.dtype) for result in results]
            if found != (ruled := [(tuple(s), tensors[0].dtype) for s in self._shapes(values)]):
                raise ValueError(f"{bodies.label} returns {found}, but its shape rule says {ruled}")
            results = [result.contiguous() for result in results]
        return _unshared(results, tensors)

    def _predict(self, tensors: Sequence[Tensor], options: Sequence[Any], _: bool) -> list[Tensor]:
        """Tell a tracer the outputs: by the rule, or else from one real run on zeros."""
        first = tensors[0]
        if self.bodies.shape:
            return [first.new_empty(s) for s in self._shapes(self._by_name(tensors, options))]
        layouts = [
            ([*map(int, t.shape)], [*map(int, t.stride())], t.dtype, t.device) for t in tensors
        ]
        gpus = [first.device] if first.is_cuda else []
        with emulate_if_cpu(first), outside_tracing(), torch.random.fork_rng(gpus):
            zeros = [torch.empty_strided(s, st, dtype=t, device=d) for s, st, t, d in layouts]
            for tensor in zeros:
                tensor.as_strided((span(tensor),), (1,)).zero_()
            results = self.compute(zeros, options, False)
        return [first.new_empty_strided(r.shape, r.stride(), dtype=r.dtype) for r in results]

    def _shapes(self, values: dict[str, Any]) -> list[Any]:
        assert self.bodies.shape
        ruled = self.bodies.shape(values)
        return list(ruled) if ruled and isinstance(ruled[0], tuple | list) else [ruled]

    def _run_backward(
        self,
        tensors: Sequence[Tensor],
        options: Sequence[Any],
        kept: Sequence[Tensor],
        grads: Sequence[Tensor],
        needs: Needs,
    ) -> list[Tensor | None]:
        bodies, values = self.bodies, self._by_name(tensors, options)
        assert bodies.backward
        values.update(zip(bodies.outputs, kept, strict=True))
        # A gradient may have any strides, and a raw pointer takes none.
        values.update(zip(bodies.upstream, map(Tensor.contiguous, grads), strict=False))
        found = self._run(bodies.backward, {name: values[name] for name in bodies.wanted}, grads)
        if len(found) == len(bodies.names):
            found = [
                grad for grad, kind in zip(found, self.pattern, strict=True) if kind == _TENSOR
            ]
        elif len(found) == len(self.pattern.replace(_NUMBER, "")):
            kinds = self.pattern.replace(_NUMBER, "")
            found = [grad for grad, kind in zip(found, kinds, strict=True) if kind == _TENSOR]
        if len(found) != len(tensors):
            raise TypeError(
                f"the backward of {bodies.label} must return a gradient for each of "
                f"{', '.join(self.inputs)}, but returns {len(found)}"
            )
        pairs = zip(self.inputs, tensors, found, needs, strict=True)
        checked = [self._checked(name, x, grad) if need else None for name, x, grad, need in pairs]
        return _unshared(checked, [*tensors, *kept, *grads])

    def _checked(self, name: str, tensor: Tensor, grad: Any) -> Tensor:
        if not isinstance(grad, Tensor) or grad.shape != tensor.shape:
            given = f"shape {list(grad.shape)}" if isinstance(grad, Tensor) else grad
            raise RuntimeError(
                f"the backward of {self.bodies.label} must give {name} a gradient of shape "
                f"{list(tensor.shape)}, but gives {given}"
            )
        return grad.to(tensor.dtype).contiguous()

    def _by_name(self, tensors: Sequence[Tensor], options: Sequence[Any]) -> dict[str, Any]:
        given = {_TENSOR: iter(tensors), _NUMBER: iter(options), _NONE: iter(())}
        pairs = zip(self.bodies.names, self.pattern, strict=True)
        return {name: next(given[kind], None) for name, kind in pairs}

    def _run(
        self, body: Callable[..., Any], values: dict[str, Any], tensors: Sequence[Tensor]
    ) -> list[Any]:
        with torch.no_grad(), without_autocast():
            if not self.bodies.uses_cupy:
                return _listed(body(**values))
            if tensors[0].is_cuda:
                with torch.cuda.device(tensors[0].device), torch_stream(), torch_memory():
                    return _on_arrays(body, values, to_cupy, _from_cupy)
            if not state.emulating:
                raise ValueError(
                    f"{self.bodies.label} works on CuPy arrays, and its tensors are on the CPU. "
                    "Move them to a GPU, or get NumPy arrays inside `with bridge.emulate():`"
                )
            return _on_arrays(body, values, lambda x: x.detach().numpy(), _from_numpy)


def _parameters(function: Callable[..., Any]) -> tuple[list[str], dict[str, Any]]:
    found = inspect.signature(function).parameters
    if any(
        each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) for each in found.values()
    ):
        raise TypeError(f"an op fills parameters by name, so {function!r} cannot have *, ** or /")
    return list(found), {name: p.default for name, p in found.items() if p.default is not p.empty}


def _listed(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [result]


def _on_arrays(
    body: Callable[..., Any],
    values: dict[str, Any],
    there: Callable[[Tensor], Any],
    back: Callable[[Any], Tensor],
) -> list[Any]:
    arrays = {name: there(v) if isinstance(v, Tensor) else v for name, v in values.items()}
    return [None if array is None else back(array) for array in _listed(body(**arrays))]


def _from_cupy(array: Any) -> Tensor:
    return to_torch(array.copy() if min(getattr(array, "strides", ()), default=0) < 0 else array)


def _from_numpy(array: Any) -> Tensor:
    return torch.from_numpy(np.array(array))


def _unshared(results: Sequence[Any], inputs: Sequence[Tensor]) -> list[Any]:
    """Copy a result that lies in an input or an earlier result: autograd takes each as new."""
    spans = [_span(tensor) for tensor in inputs]
    copies = []
    for result in results:
        if result is not None:
            start, end = _span(result)
            if any(start < last and first < end for first, last in spans):
                result = result.clone()
            spans.append(_span(result))
        copies.append(result)
    return copies


def _span(tensor: Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def _named(text: str, _: torch.device) -> Op:
    name, pattern = text.split()
    return _defined[name].op_for(pattern)


custom_op.families["bodies"] = _named
