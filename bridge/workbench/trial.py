"""One isolated run of a function or module, which leaves the caller's objects as they were."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from bridge.workbench.accuracy import differs
from bridge.workbench.copies import Copies, promoted
from bridge.workbench.leaves import named_results, named_tensors


@dataclass
class Trial:
    """Everything that one run produced, each tensor under the name that a report gives it."""

    outputs: dict[str, Tensor] = field(default_factory=dict)
    labels: dict[str, Any] = field(default_factory=dict)
    input_gradients: dict[str, Tensor] = field(default_factory=dict)
    parameter_gradients: dict[str, Tensor] = field(default_factory=dict)
    buffers: dict[str, Tensor] = field(default_factory=dict)
    updated_buffers: list[str] = field(default_factory=list)
    # Inputs and parameters that the run changed, as (before, after).
    modified: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    # The outputs themselves, where `outputs` holds copies, and their addresses at the time.
    returned: dict[str, tuple[Tensor, int]] = field(default_factory=dict)
    differentiable: set[str] = field(default_factory=set)
    # Writes beside an input's elements, by the input's name.
    strays: dict[str, str] = field(default_factory=dict)
    drew_numbers: bool = False
    # The run has parameters of its own, which cannot be matched with the reference's by name.
    has_unnamed_parameters: bool = False

    @property
    def results(self) -> dict[str, Tensor]:
        """Outputs, gradients and buffers together."""
        return self.outputs | self.input_gradients | self.parameter_gradients | self.buffers


def run_trial(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    *,
    upstream: dict[str, Tensor] | None = None,
    promote: bool = False,
    reference: nn.Module | None = None,
) -> Trial:
    """Call `function` on copies of `inputs`, in float64 if `promote`.

    Gradients are taken when `upstream` is given. It maps output names to their gradients, and
    missing ones are drawn at random and added, so that later trials get the same. A plain function
    is differentiated by the parameters of `reference`, which it may have closed over.
    """
    trial = Trial()
    grad = upstream is not None
    originals = named_tensors(tuple(inputs), "input")
    copies = Copies(originals, promote)
    leaves = {name: copies.of(tensor) for name, tensor in originals.items()}
    for leaf in leaves.values():
        leaf.requires_grad_(grad and (leaf.is_floating_point() or leaf.is_complex()))
    arguments = pytree.tree_map_only(Tensor, copies.of, tuple(inputs))
    module = module_of(function)
    devices = cuda_devices([*originals.values(), *module.parameters()])

    with _borrowed(module, promote), torch.random.fork_rng(devices), torch.set_grad_enabled(grad):
        parameters, buffers = _state(module)
        before = {name: value.detach().clone() for name, value in (parameters | buffers).items()}
        before |= {name: value.detach() for name, value in originals.items()}
        generators = _generator_states(devices)
        outputs, trial.labels = named_results(function(*arguments))
        trial.drew_numbers = not all(map(torch.equal, generators, _generator_states(devices)))
        trial.outputs = {name: value.detach().clone() for name, value in outputs.items()}
        trial.returned = {name: (out.detach(), out.data_ptr()) for name, out in outputs.items()}
        if upstream is not None:
            trained = parameters
            if not is_module(function) and reference is not None and (own := _state(reference)[0]):
                reached = _leaves_behind(outputs) - set(map(id, leaves.values()))
                trial.has_unnamed_parameters = bool(reached - set(map(id, own.values())))
                trained = {} if trial.has_unnamed_parameters else own
            _differentiate(trial, outputs, upstream, leaves, trained)
        for name, buffer in _state(module)[1].items():
            trial.buffers[name] = buffer.detach().clone()
            if name in before and _changed(before[name], buffer):
                trial.updated_buffers.append(name)
        for name, now in (leaves | parameters).items():
            if _changed(before[name], now):
                trial.modified[name] = (before[name], now.detach().clone())
        trial.strays = copies.strays()
    return trial


def is_module(function: Callable[..., Any]) -> bool:
    """Tell whether `function` is a module or a module's method."""
    return isinstance(getattr(function, "__self__", function), nn.Module)


def module_of(function: Callable[..., Any]) -> nn.Module:
    """The module that `function` is, or is a method of; an empty one for a plain function."""
    owner: Any = getattr(function, "__self__", function)
    return owner if is_module(function) else nn.Module()


def cuda_devices(tensors: Sequence[Tensor]) -> list[int]:
    """The indices of the GPUs that hold any of the tensors."""
    return sorted({tensor.get_device() for tensor in tensors if tensor.is_cuda})


def _state(module: nn.Module) -> tuple[dict[str, nn.Parameter], dict[str, Tensor]]:
    parameters = {_plain(name): value for name, value in module.named_parameters()}
    return parameters, {f"buffer {_plain(name)}": value for name, value in module.named_buffers()}


def _changed(old: Tensor, now: Tensor) -> bool:
    return old.shape != now.shape or bool(differs(old, now.detach()).any())


def _generator_states(devices: Sequence[int]) -> list[Tensor]:
    return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, devices)]


def _leaves_behind(outputs: dict[str, Tensor]) -> set[int]:
    """The ids of the tensors that a backward pass from `outputs` would give a gradient."""
    pending = [output.grad_fn for output in outputs.values()]
    seen: set[Any] = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


def _differentiate(
    trial: Trial,
    outputs: dict[str, Tensor],
    upstream: dict[str, Tensor],
    inputs: dict[str, Tensor],
    parameters: dict[str, nn.Parameter],
) -> None:
    roots, seeds = [], []
    for position, (name, output) in enumerate(outputs.items()):
        if not output.requires_grad:
            continue
        trial.differentiable.add(name)
        if name not in upstream:
            generator = torch.Generator(output.device).manual_seed(0x5EED + position)
            upstream[name] = torch.empty_like(output).normal_(generator=generator)
        if upstream[name].shape == output.shape:  # A wrong shape is reported with the values.
            roots.append(output)
            seeds.append(upstream[name].to(output, copy=True))

    leaves = {name: leaf for name, leaf in (inputs | parameters).items() if leaf.requires_grad}
    gradients: Sequence[Tensor | None] = [None] * len(leaves)
    if roots and leaves:
        gradients = torch.autograd.grad(roots, list(leaves.values()), seeds, allow_unused=True)
    for (name, leaf), gradient in zip(leaves.items(), gradients, strict=True):
        group = trial.input_gradients if name in inputs else trial.parameter_gradients
        group[f"grad of {name}"] = torch.zeros_like(leaf) if gradient is None else gradient.clone()


@contextmanager
def _borrowed(module: nn.Module, promote: bool) -> Iterator[None]:
    """Lend out a module, with float64 state if `promote`, and put its state back afterwards.

    A deep copy would be simpler, but it would check a copy without the original's caches,
    compiled code and captured graphs, and not every module can be copied.
    """
    slots: list[tuple[dict[str, Any], str, Tensor]] = [
        (table, name, tensor)
        for owner in module.modules()
        for table in (owner._parameters, owner._buffers)
        for name, tensor in table.items()
        if tensor is not None
    ]
    copies = {
        id(held): held.detach().to(promoted(held.dtype) if promote else held.dtype, copy=True)
        for _, _, held in slots
    }
    if promote:
        for _, _, tensor in slots:
            if isinstance(tensor, nn.Parameter):
                copies[id(tensor)] = nn.Parameter(copies[id(tensor)], tensor.requires_grad)
        for table, name, tensor in slots:
            table[name] = copies[id(tensor)]
    try:
        yield
    finally:
        for table, name, tensor in slots:
            table[name] = tensor
            if not promote and differs(tensor.detach(), copies[id(tensor)]).any():
                tensor.data.copy_(copies[id(tensor)])


def _plain(name: str) -> str:
    """A parameter's name without the level that torch.compile's wrapper adds."""
    return name.replace("_orig_mod.", "")
