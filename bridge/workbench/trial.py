"""One isolated run of a function or module, which leaves the caller's objects as they were."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from bridge.tensors import span
from bridge.workbench.accuracy import differs

# A copy keeps its address modulo this many bytes, so a misaligned view stays misaligned.
_ALIGNMENT = 64


@dataclass
class Trial:
    """Everything that one run produced, each tensor under the name that a report gives it."""

    outputs: dict[str, Tensor] = field(default_factory=dict)
    input_gradients: dict[str, Tensor] = field(default_factory=dict)
    parameter_gradients: dict[str, Tensor] = field(default_factory=dict)
    buffers: dict[str, Tensor] = field(default_factory=dict)
    # Inputs and parameters that the run changed, as (before, after).
    modified: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    # The outputs themselves, where `outputs` holds copies, and their addresses at the time.
    returned: dict[str, tuple[Tensor, int]] = field(default_factory=dict)
    differentiable: set[str] = field(default_factory=set)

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
) -> Trial:
    """Call `function` on copies of `inputs`, in float64 if `promote`.

    Gradients are taken when `upstream` is given. It maps output names to their gradients, and
    missing ones are drawn at random and added, so that later trials get the same.
    """
    trial = Trial()
    grad = upstream is not None
    originals = named_tensors(tuple(inputs), "input")
    copies = {id(tensor): copy_with_layout(tensor, promote) for tensor in originals.values()}
    for copy in copies.values():
        copy.requires_grad_(grad and (copy.is_floating_point() or copy.is_complex()))
    arguments = pytree.tree_map_only(Tensor, lambda tensor: copies[id(tensor)], tuple(inputs))
    module = module_of(function)
    devices = cuda_devices([*originals.values(), *module.parameters()])

    with _borrowed(module, promote), torch.random.fork_rng(devices), torch.set_grad_enabled(grad):
        parameters = {_plain(name): value for name, value in module.named_parameters()}
        before = {name: value.detach().clone() for name, value in parameters.items()}
        outputs = named_tensors(function(*arguments), "output", results=True)
        trial.outputs = {name: value.detach().clone() for name, value in outputs.items()}
        trial.returned = {name: (out.detach(), out.data_ptr()) for name, out in outputs.items()}
        leaves = {name: copies[id(tensor)] for name, tensor in originals.items()}
        if upstream is not None:
            _differentiate(trial, outputs, upstream, leaves, parameters)
        for name, buffer in module.named_buffers():
            trial.buffers[f"buffer {_plain(name)}"] = buffer.detach().clone()
        for name, now in (leaves | parameters).items():
            old = (originals[name] if name in originals else before[name]).detach()
            if old.shape != now.shape or differs(old, now.detach()).any():
                trial.modified[name] = (old, now.detach().clone())
    return trial


def named_tensors(tree: Any, root: str, results: bool = False) -> dict[str, Tensor]:
    """The tensors in nested tuples, lists and dicts, under names like `output[1]['mean']`.

    Named tuples go by position, so that `(values, indices)` matches torch's return types. For
    `results`, numbers count as tensors, and containers that could not be rebuilt are opened too.
    """
    if isinstance(tree, Tensor):
        return {root: tree}
    if results and isinstance(tree, bool | int | float):
        return {root: torch.tensor(tree, dtype=torch.float64 if type(tree) is float else None)}
    found: dict[str, Tensor] = {}
    if results and is_dataclass(tree):
        for member in fields(tree):
            found |= named_tensors(getattr(tree, member.name), f"{root}.{member.name}", results)
    elif isinstance(tree, dict | tuple | list) and (results or not pytree.tree_is_leaf(tree)):
        for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
            found |= named_tensors(branch, f"{root}[{key!r}]", results)
    return found


def copy_with_layout(tensor: Tensor, promote: bool = False) -> Tensor:
    """A detached copy with the same strides, gaps, overlaps and misalignment."""
    tensor = tensor.detach()
    dtype = _promoted(tensor.dtype) if promote else tensor.dtype
    if tensor.numel() == 0:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=tensor.device)
    offset = int(tensor.storage_offset())
    lead = offset % (_ALIGNMENT // tensor.element_size())
    memory = tensor.as_strided((lead + span(tensor),), (1,), offset - lead).to(dtype, copy=True)
    return memory.as_strided(tensor.shape, tensor.stride(), lead).detach()


def module_of(function: Callable[..., Any]) -> nn.Module:
    """The module that `function` is, or is a method of; an empty one for a plain function."""
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, nn.Module) else nn.Module()


def cuda_devices(tensors: Sequence[Tensor]) -> list[int]:
    """The indices of the GPUs that hold any of the tensors."""
    return sorted({tensor.get_device() for tensor in tensors if tensor.is_cuda})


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
    copies = {id(tensor): copy_with_layout(tensor, promote) for _, _, tensor in slots}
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


def _promoted(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


def _plain(name: str) -> str:
    """A parameter's name without the level that torch.compile's wrapper adds."""
    return name.replace("_orig_mod.", "")
