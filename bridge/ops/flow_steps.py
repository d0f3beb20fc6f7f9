"""Runs the steps of a flow: described neighbours together, and the others as they are.

    steps = runner.current(flow, read)     # read(flow, guard) gives a list of `FlowStep`
    z, log_det = steps.run(x, context)

Code that a compiler or a transform is looking at asks `must_run_as_is` first.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bridge import internals
from bridge.modes import state
from bridge.tensors import FLOATS, HALVES, PLAIN
from cupy_kernels.flows.whole.description import Conditioned, Layer, entries_of, inverse_of

from .flow_guard import Guard
from .flow_networked import Networked
from .flow_stage import InputKind, Stage
from .whole_flow import obstacle
from .whole_flow_formula import normal_log_density

Layers = Sequence[Layer | Networked]
Run = Callable[[Any, Any], tuple[Any, Any]]

# Training and evaluation each have a reading, so that a change of mode costs nothing.
_MOST_READINGS = 4
_IN_KERNEL = "in the kernel"


@dataclass(frozen=True)
class FlowStep:
    """One transform of a flow.

    Attributes:
        module: Holds every tensor that its layers read.
        forward: Runs it as it is, from ``x`` and the context as they came to ``y`` and the log-det.
        describe: Gives the forward direction's layers for this many features and this width of
            context (None without one), or raises ValueError to say why there are none. All that
            it reads, but for weights, must go through the guard. A text says why it never has any.
    """

    name: str
    module: nn.Module
    forward: Run
    inverse: Run
    describe: Callable[[int, int | None], Layers] | str

    def inverted(self) -> "FlowStep":
        """The step that undoes this one."""
        step, describe = replace(self, forward=self.inverse, inverse=self.forward), self.describe
        if isinstance(describe, str):
            return step
        return replace(step, describe=lambda *sizes: undone(describe(*sizes)))


def undone(layers: Layers) -> list[Layer | Networked]:
    """`inverse_of`, for networked layers too."""
    found: list[Layer | Networked] = []
    for layer in reversed(layers):
        if not isinstance(layer, Networked):
            found += inverse_of([layer])
            continue
        described: Any = layer.described
        described = described if isinstance(described, str) else inverse_of([described])[0]
        found.append(replace(layer, described=described, inverse=not layer.inverse))
    return found


def must_run_as_is() -> bool:
    """Whether a compiler, a tracer or a transform is at work, and so tensors have no values."""
    return torch.compiler.is_compiling() or internals.needs_formula() or internals.is_traced()


class _Placed(NamedTuple):
    """A step's layers as they run, or None if it runs as it is; and that in words."""

    layers: Layers | None
    where: str


class Steps:
    """The steps as one reading found them. It serves while ``guard.holds()``.

    Attributes:
        batch_axes: Whether the steps take any batch axes, and broadcast the context. If not, all
            but matrices with a row of context for each row are left to the steps as they are.
    """

    def __init__(self, steps: Sequence[FlowStep], guard: Guard, batch_axes: bool = True) -> None:
        self.steps, self.guard, self.batch_axes = list(steps), guard, batch_axes
        self._notes: dict[Any, Any] = {}
        self._directed = self.steps, [step.inverted() for step in reversed(steps)]
        self._stages: dict[Any, tuple[Stage | None, int]] = {}

    def run(self, x: Any, context: Any = None, inverse: bool = False) -> tuple[Any, Any]:
        """``y`` and the log-det. Without any step, the log-det is the number 0."""
        return self._run(x, context, inverse, False)

    def log_prob(self, x: Tensor, context: Any = None, inverse: bool = False) -> Tensor:
        """The log-det, plus the standard normal's log-density of ``y``."""
        return self._run(x, context, inverse, True)[1]

    def stage_at(
        self, place: int, x: Any, context: Any, inverse: bool
    ) -> tuple[Callable[[bool], tuple[Any, Any]] | None, int]:
        """The call of the stage that starts at this step, if one does; and the step that follows.

        The call takes ``density``. It serves callers who run the other steps in a way of their own.
        """
        x, context = self._cast(x, context)
        stage, end = self._stage(place, inverse, self._kind(x, context))
        return None if stage is None else functools.partial(stage, x, context), end

    def noted(self, find: Callable[..., Any], *args: Any) -> Any:
        """``find(guard, *args)``, which is remembered for as long as the guard holds."""
        if (key := (find, *args)) not in self._notes:
            self._notes[key] = find(self.guard, *args)
        return self._notes[key]

    def runs_any(self, kind: InputKind) -> bool:
        """Whether any step would not run as it is."""
        return any(self._place(step, kind).layers for step in self.steps)

    def report(self, title: str, kind: InputKind) -> list[str]:
        """The lines of `explain`. The inverse is shown only if one of its layers runs elsewhere."""
        context = "no context" if kind.context is None else f"a context of {kind.context}"
        forward, inverse = self._explain(kind, False), self._explain(kind, True)
        lines = [f"{title}, for {kind.features} features and {context}:"]
        lines += [f"  {line}" for line in forward]
        if sorted(forward) != sorted(inverse):
            lines += [f"{title}, inverse:", *[f"  {line}" for line in inverse]]
        return lines

    def _explain(self, kind: InputKind, inverse: bool) -> list[str]:
        """A line for each step in the order in which they run, under a line for each stage."""
        steps, lines = self._directed[inverse], []
        pairs = [(step, self._place(step, kind)) for step in steps]
        for as_is, group in itertools.groupby(pairs, lambda pair: pair[1].layers is None):
            members = list(group)
            layers = [layer for _, placed in members for layer in placed.layers or ()]
            lines.append("as they are" if as_is else _title(layers))
            lines += [f"  {step.name}: {placed.where}" for step, placed in members]
        return lines

    def _run(self, x: Any, context: Any, inverse: bool, density: bool) -> tuple[Any, Any]:
        steps, place, total = self._directed[inverse], 0, None
        while place < len(steps):
            stage, end = self.stage_at(place, x, context, inverse)
            if stage is None:
                x, own = steps[place].forward(x, context)
            else:
                folds = density and end == len(steps)
                x, own = stage(folds)
                density = density and not folds
            place, total = end, own if total is None else total + own
        total = 0 if total is None else total
        return x, total + normal_log_density(x) if density else total

    def _cast(self, x: Any, context: Any) -> tuple[Any, Any]:
        """Autocast's narrow tensors are widened again: the kernels compute in float32 anyway."""
        if not internals.is_any_autocast_enabled() or self.guard.dtype is not torch.float32:
            return x, context
        x, context = (t.float() if getattr(t, "dtype", None) in HALVES else t for t in (x, context))
        return x, context

    def _kind(self, x: Any, context: Any) -> InputKind | None:
        """None for inputs that no stage takes."""
        if type(x) not in PLAIN or x.dtype not in FLOATS or x.layout is not torch.strided:
            return None
        shape, dtype, device = x.shape, x.dtype, x.device
        if not shape or not (self.batch_axes or len(shape) == 2):
            return None
        if context is None:
            return InputKind(shape[-1], None, dtype, device)
        if type(context) not in PLAIN or context.dtype != dtype or context.device != device:
            return None
        if not context.dim() or not (self.batch_axes or context.shape[:-1] == shape[:-1]):
            return None
        return InputKind(shape[-1], context.shape[-1], dtype, device)

    def _stage(self, place: int, inverse: bool, kind: InputKind | None) -> tuple[Stage | None, int]:
        """The stage that starts at this step, if one does; and the step that follows."""
        if kind is None:
            return None, place + 1
        key = place, inverse, kind, state.emulating and (state.card or True)
        if key not in self._stages:
            layers: list[Layer | Networked] = []
            modules = []
            for step in self._directed[inverse][place:]:
                if (own := self._place(step, kind).layers) is None:
                    break
                layers += own
                modules.append(step.module)
            stage = Stage(layers, modules, kind) if layers else None
            self._stages[key] = stage, place + (len(modules) if layers else 1)
        return self._stages[key]

    def _place(self, step: FlowStep, kind: InputKind) -> _Placed:
        if isinstance(step.describe, str):
            return _Placed(None, step.describe)
        try:
            described = step.describe(kind.features, kind.context)
        except ValueError as error:
            return _Placed(None, str(error))
        layers: list[Layer | Networked] = []
        where = _IN_KERNEL
        for layer in described:
            whole = layer.described if isinstance(layer, Networked) else layer
            if not (reason := whole if isinstance(whole, str) else _obstacle(whole, kind)):
                assert not isinstance(whole, str)
                layers.append(whole)
            elif isinstance(layer, Networked):
                layers.append(replace(layer, described=reason))  # A wide one's indices are large.
                where = f"its conditioner runs in torch: {reason}"
            else:
                return _Placed(None, reason)
        return _Placed(layers, where)


def _obstacle(layer: Layer, kind: InputKind) -> str:
    for entries in entries_of([layer]):
        weight = entries.source()
        if type(weight) not in PLAIN:
            return f"it has a weight of type {type(weight).__name__}"
        if (weight.dtype, weight.device) != (kind.dtype, kind.device):
            return f"it has a weight of {weight.dtype} on {weight.device}, unlike its input"
    if not isinstance(layer, Conditioned) and len(layer.order) != kind.features:
        return f"it takes {len(layer.order)} features, not {kind.features}"
    return obstacle(layer, kind.features, kind.context or 0, kind.dtype, kind.device)


def _title(layers: Layers) -> str:
    networked = [layer for layer in layers if isinstance(layer, Networked)]
    if not networked:
        return "one kernel"
    if all(layer.is_pure for layer in networked):
        return "kernels and torch, replayed as one CUDA graph where that pays"
    return "kernels and torch, not replayed: a conditioner has hooks or code of its own"


class FlowRunner:
    """Keeps the readings of one flow. A copy or a pickle of it starts without any."""

    def __init__(self, batch_axes: bool = True) -> None:
        self._batch_axes = batch_axes
        self._readings: list[tuple[nn.Module, Steps]] = []
        self._captured: set[Steps] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return FlowRunner, (self._batch_axes,)

    def current(self, flow: Any, read: Callable[[Any, Guard], Sequence[FlowStep]]) -> Steps:
        """The steps of ``flow`` as it is now. ``read`` lists them, and watches what it reads."""
        readings = self._readings
        for reading in readings:
            if reading[0] is flow and reading[1].guard.holds():
                break
        else:
            guard = Guard()
            reading = flow, Steps(read(flow, guard), guard, self._batch_axes)
        if not readings or reading is not readings[0]:
            others = [other for other in readings if other is not reading]
            self._readings = [reading, *others][:_MOST_READINGS]
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            self._captured.add(reading[1])  # The user's graph reads its tables from now on.
        return reading[1]
