"""`fuse_flow`: finds the libraries' flows in a module, and sets fused methods on them."""

from collections.abc import Iterator
from typing import Any, Protocol, TypeVar

from torch import nn

from bridge.ops.flow_guard import Guard
from bridge.ops.flow_stage import InputKind
from bridge.ops.flow_steps import FlowRunner, FlowStep, Steps

from . import nflows, normflows, zuko
from .known import is_patch, patch

Module = TypeVar("Module", bound=nn.Module)


class Adapter(Protocol):
    """What the file of each library has."""

    def patches(self, module: nn.Module, /) -> dict[str, Any]:
        """The methods to set on ``module``; none unless it is the library's."""

    def is_root(self, module: nn.Module, /) -> bool:
        """Whether ``module`` holds a flow's layers, so that `read` and `sizes` take it."""

    def read(self, root: Any, guard: Guard, /) -> list[FlowStep]:
        """Its steps, in order."""

    def sizes(self, root: nn.Module, /) -> tuple[int, int | None]:
        """Its features, and the width of its context."""


_ADAPTERS: tuple[Adapter, ...] = (zuko, nflows, normflows)


def fuse_flow(flow: Module) -> Module:
    """Make the flows of zuko, nflows, glasflow and normflows in ``flow`` run in our kernels.

    ``flow`` is such a flow, or any module that holds one, as sbi's estimators do. It is changed in
    place and returned, with the same classes and ``state_dict``. Neighbouring layers run as one
    kernel, conditioners and all; an unknown layer runs as it is. `explain` says which is which.
    If no layer can be fused, this raises and changes nothing.
    """
    if not isinstance(flow, nn.Module):
        raise TypeError(f"fuse_flow takes a torch.nn.Module, not a {type(flow).__name__}")
    found = list(_visit("", flow, set()))
    roots = [_reading(module, adapter) for _, module, adapter in found if adapter.is_root(module)]
    if not any(steps.runs_any(kind) for steps, kind in roots):
        name, libraries = type(flow).__name__, "zuko, nflows, glasflow or normflows"
        if not roots:
            raise ValueError(f"{name} holds no flow of {libraries} with a layer that can be fused")
        raise ValueError(f"no layer of {name} can be fused:\n{explain_flows(flow)}")
    for _, module, adapter in found:
        own = {"_replicate_for_data_parallel": patch(replicate, module, FlowRunner())}
        for name, method in (adapter.patches(module) | own).items():
            vars(module).setdefault(name, method)
    return flow


def is_fused_flow(module: Any) -> bool:
    """Whether `fuse_flow` has set methods on this one module."""
    return isinstance(module, nn.Module) and any(map(is_patch, vars(module).values()))


def unfuse_flow(module: nn.Module) -> None:
    """Undo what `fuse_flow` did to this one module, if anything."""
    for name, value in list(vars(module).items()):
        if is_patch(value):
            del vars(module)[name]


def replicate(module: nn.Module, runner: FlowRunner) -> nn.Module:
    """``DataParallel``'s replicas last for one call, and so run as the library does."""
    replica = type(module)._replicate_for_data_parallel(module)
    unfuse_flow(replica)
    return replica


def explain_flows(module: nn.Module) -> str:
    """Which layers of the libraries' flows in ``module`` run where, once fused; empty if none."""
    lines = []
    for name, each, adapter in _visit("", module, set()):
        if adapter.is_root(each):
            steps, kind = _reading(each, adapter)
            lines += steps.report(f"{name} {type(each).__name__}".strip(), kind)
    return "\n".join(lines)


def _visit(
    name: str, module: nn.Module, seen: set[int]
) -> Iterator[tuple[str, nn.Module, Adapter]]:
    """The modules to patch. Within a flow, only unknown layers are searched for more."""
    if id(module) in seen:
        return
    seen.add(id(module))
    adapter = next((adapter for adapter in _ADAPTERS if adapter.patches(module)), None)
    if adapter:
        yield name, module, adapter
    inside = list(module.named_children())
    if adapter and adapter.is_root(module):
        names = {id(each): path for path, each in module.named_modules()}
        steps = adapter.read(module, Guard())
        unknown = [step.module for step in steps if isinstance(step.describe, str)]
        inside = [
            (f"{names[id(layer)]}.{path}".lstrip("."), child)
            for layer in unknown
            for path, child in layer.named_children()
        ]
    for path, child in inside:
        yield from _visit(f"{name}.{path}".lstrip("."), child, seen)


def _reading(module: nn.Module, adapter: Adapter) -> tuple[Steps, InputKind]:
    guard = Guard()
    return Steps(adapter.read(module, guard), guard), InputKind.of(module, *adapter.sizes(module))
