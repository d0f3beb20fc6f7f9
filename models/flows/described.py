"""Describes our own layers, so that neighbours run as one kernel, conditioners and all."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from bridge.modes import runs_kernels
from bridge.ops import flow_description as description
from bridge.ops.coupling import AFFINE
from bridge.ops.flow_guard import Guard, UnfitError, source
from bridge.ops.flow_steps import FlowRunner, FlowStep, Layers, Steps, must_run_as_is

from .conditioner import joins_context, joint_batch
from .coupling import Coupling
from .coupling_links import is_plain
from .libraries.layers import check_features, interleaved
from .libraries.networks import Reader
from .permutation import Permutation
from .steps import call_step
from .validation import autocast_inputs, check_context, check_count, check_floating, check_tensors


class VectorLayer(nn.Module):
    """A layer on vectors, with a description for the kernel and the same map in torch's ops."""

    event_dim = 1

    def __init__(self, dim: int, context: int = 0) -> None:
        super().__init__()
        check_count("dim", dim)
        if context:
            check_count("context", context)
        self.features, self.context = dim, context
        self._runners: dict[str, FlowRunner] = {}

    @property
    def conditional(self) -> bool:
        """Whether a flow gives the layer its context."""
        return self.context != 0

    @property
    def awaits_batch(self) -> bool:
        """Whether the next input is to set the layer's parameters."""
        return False

    def forward(self, z: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return ``y`` and the log-det, for ``z`` of shape ``(..., dim)``."""
        return self._run(z, context, False)

    def inverse(self, y: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return ``z`` and the log-det of the inverse map."""
        return self._run(y, context, True)

    def extra_repr(self) -> str:
        return f"dim={self.features}" + (f", context={self.context}" if self.context else "")

    def _initialize(self, x: Tensor, inverse: bool) -> None:
        raise NotImplementedError

    def _describe(self, guard: Guard) -> Layers:
        raise NotImplementedError

    def _in_torch(self, x: Tensor, context: Tensor | None, inverse: bool) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def _run(self, x: Tensor, context: Tensor | None, inverse: bool) -> tuple[Tensor, Tensor]:
        self._check_input(x, context)
        if context is not None and context.shape[:-1] != x.shape[:-1]:
            x = x.expand(*joint_batch(x.shape[:-1], context), -1)
        if self.awaits_batch:
            self._initialize(x, inverse)
        if uses_descriptions(self, x):
            steps = runner_of(self, "alone").current(self, _read_alone)
            return steps.run(x, context, inverse)
        return self._as_is(x, context, inverse)

    def _as_is(self, x: Tensor, context: Tensor | None, inverse: bool) -> tuple[Tensor, Tensor]:
        (x,) = autocast_inputs(x)
        check_tensors("the input", x, dict(self.named_parameters()))
        return self._in_torch(x, context, inverse)

    def _check_input(self, x: Tensor, context: Tensor | None) -> None:
        check_floating(input=x)
        if x.shape[-1:] != (self.features,):
            raise ValueError(f"expected shape (..., {self.features}), got {tuple(x.shape)}")
        if context is not None:
            check_floating(input=x, context=context)
        check_context(context, self.context)


def uses_descriptions(module: nn.Module, x: Tensor) -> bool:
    """Whether ``module`` runs by its description on ``x``.

    A compiler gets the layers one by one, as do DataParallel's replicas, which last for one call.
    """
    if must_run_as_is() or "_is_replica" in vars(module):
        return False
    return isinstance(x, Tensor) and runs_kernels(x)


def runner_of(module: nn.Module, purpose: str) -> FlowRunner:
    """A runner that lives with ``module``. It is made on demand, as older pickles have none."""
    runners: dict[str, FlowRunner] = vars(module).setdefault("_runners", {})
    if purpose not in runners:
        runners[purpose] = FlowRunner()
    return runners[purpose]


def steps_of(transforms: nn.ModuleList) -> Steps:
    """The transforms of a flow as they are now."""
    return runner_of(transforms, "transforms").current(transforms, read_transforms)


def read_transforms(transforms: nn.ModuleList, guard: Guard) -> list[FlowStep]:
    """A step for each transform."""
    vars(transforms).setdefault("_runners", {})  # Added later, it would count as a change.
    guard.watch(transforms)
    modules = list(transforms)
    reasons = [_why_not(module, guard) for module in modules]
    if all(
        reason or type(each) is Permutation for each, reason in zip(modules, reasons, strict=True)
    ):
        reasons = [reason or "no layer with weights is there to join" for reason in reasons]
    return [
        FlowStep(
            f"transforms.{index} ({type(getattr(module, 'transform', module)).__name__})",
            module,
            partial(call_step, module, inverse=False, dims=(1, 1)),
            partial(call_step, module, inverse=True, dims=(1, 1)),
            reason or partial(_describe, module, guard),
        )
        for index, (module, reason) in enumerate(zip(modules, reasons, strict=True))
    ]


def _read_alone(layer: VectorLayer, guard: Guard) -> Sequence[FlowStep]:
    guard.watch(layer)
    forward, inverse = (partial(layer._as_is, inverse=flag) for flag in (False, True))
    return [
        FlowStep(type(layer).__name__, layer, forward, inverse, partial(_describe, layer, guard))
    ]


def _why_not(module: Any, guard: Guard) -> str:
    """Why no input could make ``module`` part of a kernel; empty if some can."""
    kinds = [kind for kind in (VectorLayer, Coupling, Permutation) if isinstance(module, kind)]
    if not kinds:
        return "it is no coupling, autoregressive, linear or permuting layer of ours"
    if module.event_dim != 1:
        return "its events are not vectors"
    guard.watch(module)
    if guard.has_hooks(module):
        return "it has hooks"
    if not is_plain(module, kinds[0]):
        return "it overrides a method"
    return ""


def _describe(layer: Any, guard: Guard, features: int, context: int | None) -> Layers:
    check_features(features, layer.features)
    if isinstance(layer, Permutation):
        return [description.Permutation(_table(layer, "inverse_destination", guard))]
    if layer.context and layer.context != context:
        raise UnfitError(f"it takes a context of size {layer.context}, not {context or 0}")
    if isinstance(layer, VectorLayer):
        return layer._describe(guard)
    order = _table(layer, "order", guard)
    kept, context = order[layer.mapped :], context if layer.conditional else None
    if joins_context(layer.conditioner):
        head = Reader(guard, None).head(layer.conditioner, description.Input(kept, context or 0))
    else:
        head = Reader(guard, context).head(layer.conditioner, description.Input(kept))
    return [conditioned(layer, order[: layer.mapped], head)]


def _table(layer: nn.Module, name: str, guard: Guard) -> tuple[int, ...]:
    if getattr(layer, name).is_inference():
        raise UnfitError("it was made in inference mode, where seeing a change takes a wait")
    return tuple(guard.constant(layer, name).tolist())


def transform_of(layer: Any) -> description.Affine | description.Spline:
    """The map that a layer's ``bins`` and ``settings`` stand for."""
    if layer.bins == AFFINE:
        return description.Affine("exp", layer.settings.clip)
    return description.Spline(layer.bins, layer.settings)


def conditioned(
    layer: Any, targets: tuple[int, ...], head: description.Linear
) -> description.Conditioned:
    """A layer whose conditioner gives all the parameters of each target in turn."""
    transform = transform_of(layer)
    if head.width != (needed := len(targets) * transform.parameters):
        raise UnfitError(f"its conditioner gives {head.width} results, not {needed}")
    units = interleaved(len(targets), transform.parameters)
    return description.Conditioned(transform, targets, (head,), units)


def entries(module: nn.Module, name: str, mask: Any = None) -> description.Entries:
    """A parameter or a buffer, as it is in each call."""
    return description.Entries.of(source(module, name), mask)
