"""A fused module inside torch.compile: its plan becomes convs and custom ops in the graph.

Importing this loads torch's compiler, so it happens only while that is tracing.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._guards import Guard
from torch.fx.experimental.symbolic_shapes import guard_scalar

from .program import Program
from .runner import Runner
from .signature import is_constant
from .watch import Watch

_UNFUSED = -1
_keys = itertools.count()
_calls: "weakref.WeakValueDictionary[int, _Call]" = weakref.WeakValueDictionary()


class _Call:
    """A program, and where each of its attributes is among the module's tensors."""

    def __init__(self, program: Program, inputs: int, places: list[int], result: Any) -> None:
        self.program, self.inputs, self.places, self.result = program, inputs, places, result


def call_compiled(runner: Runner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Traced by torch.compile. What fuse cannot trace whole is left to the compiler."""
    original = runner.module
    values = [*args, *kwargs.values()]
    if not all(isinstance(value, Tensor) or is_constant(value) for value in values):
        return original(*args, **kwargs)
    tensors = [value for value in values if isinstance(value, Tensor)]
    for tensor in tensors:
        torch._dynamo.mark_static(tensor)
    described = tuple(_describe(value) for value in values)
    key = _prepare(runner.id, described, tuple(kwargs))
    if key == _UNFUSED:
        return original(*args, **kwargs)
    return _fill(_result_of(key), _run(key, *tensors, *_owned(original)))


def _owned(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _describe(value: Any) -> tuple[Any, ...]:
    if not isinstance(value, Tensor):
        return (guard_scalar(value) if isinstance(value, (int, float)) else value,)
    shape, strides = (tuple(map(guard_scalar, sizes)) for sizes in (value.shape, value.stride()))
    return shape, strides, value.dtype, value.device, value.requires_grad


def _example(described: tuple[Any, ...]) -> Any:
    if len(described) == 1:
        return described[0]
    shape, strides, dtype, device, grad = described
    return torch.empty_strided(shape, strides, dtype=dtype, device=device, requires_grad=grad)


def _fill(template: Any, results: Sequence[Tensor]) -> Any:
    if isinstance(template, int):
        return results[template]
    kind, names, branches = template
    filled = [_fill(branch, results) for branch in branches]
    if kind == "dict":
        return dict(zip(names, filled, strict=True))
    return tuple(filled) if kind == "tuple" else filled


def _template(nested: Any) -> Any:
    """Nested result indices as tuples, which the compiler takes as constants; or None."""
    if type(nested) not in (tuple, list, dict):
        return nested if isinstance(nested, int) else None
    names = tuple(nested) if isinstance(nested, dict) else ()
    branches = tuple(map(_template, nested.values() if names else nested))
    return None if None in branches else (type(nested).__name__, names, branches)


@torch.compiler.assume_constant_result
def _prepare(identity: str, described: tuple[Any, ...], keywords: tuple[str, ...]) -> int:
    runner = Runner.by_id[identity]
    values = [_example(value) for value in described]
    split = len(values) - len(keywords)
    kwargs = dict(zip(keywords, values[split:], strict=True))
    trace, tensors = runner.find(tuple(values[:split]), kwargs)
    program = trace.program
    if program is None:
        runner.report(trace.reason)
        return _UNFUSED
    leaves: Any = program.nodes[-1].args[0]
    result = _template(trace.result.unflatten(range(len(leaves)))) if trace.result else 0
    places = {id(tensor): place for place, tensor in enumerate(_owned(runner.module))}
    if (
        program.calls_modules
        or not all(id(tensor) in places for tensor in program.attributes)
        or not all(isinstance(leaf, fx.Node) and not leaf.meta.get("static") for leaf in leaves)
        or result is None
    ):
        runner.report("under torch.compile it has hooks, loose tensors or an unusual result")
        return _UNFUSED
    assert trace.watch is not None
    _guard(trace.watch)
    call = _Call(program, len(tensors), [places[id(t)] for t in program.attributes], result)
    runner.compiled.append(call)
    _calls[key := next(_keys)] = call
    return key


def _guard(watch: Watch) -> None:
    """The compiler has not seen the forward, so it must ask us whether that has changed."""

    def create(builder: Any, guard: Guard) -> None:
        code = ["unchanged()"]
        builder.add_python_lambda_leaf_guard_to_root(code, code, {"unchanged": watch.unchanged})

    install_guard(Guard(GlobalStateSource(), create))


@torch.compiler.assume_constant_result
def _result_of(key: int) -> Any:
    return _calls[key].result


@torch.compiler.allow_in_graph
def _run(key: int, *tensors: Tensor) -> tuple[Tensor, ...]:
    call = _calls[key]
    inputs, owned = tensors[: call.inputs], tensors[call.inputs :]
    return tuple(call.program.run([*inputs, *(owned[place] for place in call.places)]))
