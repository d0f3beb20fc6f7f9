"""A normalizing flow: a base distribution and the transforms that turn it into the data's."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, Normal, Transform, constraints

from bridge.ops.flow_description import Affine, elementwise, inverse_of
from bridge.ops.flow_guard import Guard, UnfitError
from bridge.ops.flow_steps import FlowStep, Layers, Steps

from .chain import FlowPass, as_step, run_chain
from .context import accepts, takes_context
from .coupling import SplineCoupling
from .coupling_links import is_plain
from .described import entries, read_transforms, runner_of, steps_of, uses_descriptions
from .permutation import Permutation
from .steps import event_dims, map_shape, sum_trailing, support
from .validation import check_count

Base = int | Sequence[int] | Distribution | Callable[..., Distribution]


class StandardNormal(nn.Module):
    """A standard normal base that follows its flow to another device or dtype."""

    loc: Tensor
    scale: Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        for size in shape:
            check_count("each size of the base", size)
        self.event_shape = tuple(shape)
        self.register_buffer("loc", torch.zeros(self.event_shape))
        self.register_buffer("scale", torch.ones(self.event_shape))

    def forward(self, context: Tensor | None = None) -> Distribution:
        # Validation would wait for the GPU.
        normal = Normal(self.loc, self.scale, validate_args=False)
        return Independent(normal, len(self.event_shape), validate_args=False)

    def steps_after(self, transforms: nn.ModuleList, normalizing: bool) -> Steps:
        """The transforms, and at the base's end of them the step that standardises it."""

        def read(transforms: nn.ModuleList, guard: Guard) -> list[FlowStep]:
            steps, describe = read_transforms(transforms, guard), partial(self._describe, guard)
            base = FlowStep("base", self, self._standardize, self._restore, describe)
            return [*steps, base] if normalizing else [base.inverted(), *steps]

        return runner_of(self, f"normalizing={normalizing}").current(transforms, read)

    def _standardize(self, z: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor]:
        return (z - self.loc) / self.scale, -self.scale.log().sum()

    def _restore(self, z: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor]:
        return z * self.scale + self.loc, self.scale.log().sum()

    def _describe(self, guard: Guard, features: int, context: int | None) -> Layers:
        """The kernel reads ``loc`` and ``scale`` in each call, since users temper a base there."""
        guard.watch(self)
        if guard.has_hooks(self) or not is_plain(self, StandardNormal):
            raise UnfitError("it has hooks or code of its own")
        if not self.loc.shape == self.scale.shape == self.event_shape == (features,):
            raise UnfitError(f"its events are not vectors of {features} features")
        return inverse_of(
            [elementwise(Affine("raw"), entries(self, "loc"), entries(self, "scale"))]
        )


def _log_prob(base: Distribution, z: Tensor) -> Tensor:
    """``base.log_prob(z)``, for an empty batch too, on which that of ``Independent`` fails."""
    if type(base) is not Independent:
        return base.log_prob(z)
    return sum_trailing(_log_prob(base.base_dist, z), base.reinterpreted_batch_ndims)


class Flow(nn.Module):
    """The distribution of ``x = f(z)`` with ``z`` from ``base``: log p(x) = log p(z) - log|det f'|.

    It is a flow module itself: ``flow(z)`` and ``flow.inverse(x)`` return values and a log-det.

    Args:
        base: A size or shape, for a standard normal; a ``Distribution``; or a module or function
            that returns one, and that is given the context if there is one.
        transforms: Flow modules and ``torch.distributions.Transform`` objects, in any mix. A
            module gets the context if its ``forward`` has a parameter of that name, and gives a
            log-det for each event of its ``event_dim`` axes.
        normalizing: The transforms lead from the data to the base, as in zuko and nflows, rather
            than from the base to the data, as in ``torch.distributions``.
        context_dims: How many trailing axes make up one context.
    """

    def __init__(
        self,
        base: Base,
        transforms: Iterable[nn.Module | Transform],
        *,
        normalizing: bool = False,
        context_dims: int = 1,
    ) -> None:
        super().__init__()
        if isinstance(base, (int, Sequence)):
            base = StandardNormal([base] if isinstance(base, int) else base)
        elif not isinstance(base, Distribution) and not callable(base):
            raise TypeError(f"base must be a shape, a Distribution or a callable, got {base!r}")
        self.base: Any = base
        self.transforms = nn.ModuleList([as_step(transform) for transform in transforms])
        self.normalizing, self.context_dims = normalizing, context_dims

    @property
    def conditional(self) -> bool:
        """Whether any transform takes a context."""
        return any([takes_context(step) for step in self.transforms])

    @property
    def event_dim(self) -> int:
        """How many trailing axes of ``z`` make up one event."""
        return self._event_axes(None)[0]

    def forward(self, z: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Map from the base to the data; return ``x`` and the log-det."""
        return self._run(z, context, self._event_axes(context)[0], to_data=True)

    def inverse(self, x: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Map from the data to the base; return ``z`` and the log-det."""
        return self._run(x, context, self._event_axes(context)[1], to_data=False)

    def forward_shape(self, shape: torch.Size) -> torch.Size:
        """Return the shape of ``x`` for a ``z`` of this shape, without a context."""
        for step in self._steps(to_data=True):
            shape = map_shape(step, shape, self.normalizing)
        return shape

    def inverse_shape(self, shape: torch.Size) -> torch.Size:
        """Return the shape of ``z`` for an ``x`` of this shape, without a context."""
        for step in self._steps(to_data=False):
            shape = map_shape(step, shape, not self.normalizing)
        return shape

    def log_prob(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        """Return the log-density of each event in ``x``."""
        base, data_dims = self._base(context)
        z, log_det = self._run(x, context, data_dims, to_data=False, density=True)
        if z is None:
            return log_det
        if z.shape[z.dim() - len(base.event_shape) :] != base.event_shape:
            raise ValueError(
                f"the base has events of shape {tuple(base.event_shape)}, but the transforms "
                f"give it values of shape {tuple(z.shape)}"
            )
        return _log_prob(base, z) + log_det

    def rsample(self, shape: int | Sequence[int] = (), context: Tensor | None = None) -> Tensor:
        """Draw differentiable samples, of shape ``(*shape, *context batch, *event)``."""
        base, z = self._draw(shape, context)
        return self._run(z, context, len(base.event_shape), to_data=True)[0]

    def sample(self, shape: int | Sequence[int] = (), context: Tensor | None = None) -> Tensor:
        """Draw samples without gradients."""
        with torch.no_grad():
            return self.rsample(shape, context)

    def rsample_and_log_prob(
        self, shape: int | Sequence[int] = (), context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Draw differentiable samples and their log-densities, in one pass."""
        base, z = self._draw(shape, context)
        x, log_det = self._run(z, context, len(base.event_shape), to_data=True)
        return x, _log_prob(base, z) - log_det

    def _event_axes(self, context: Tensor | None) -> tuple[int, int]:
        """Return the event axes of ``z`` and of ``x``, as far as they show with this context."""
        base = self.base
        if not hasattr(base, "event_shape") and (context is not None or accepts(base, 0)):
            base = self._distribution(context)
        return self._event_dims(len(getattr(base, "event_shape", ())), context)

    def _support(self, output: bool) -> constraints.Constraint:
        """Return the set of values of ``z`` or, for ``output``, of ``x``."""
        steps = self._steps(to_data=not output)
        return support(steps[0], output != self.normalizing, 0) if steps else constraints.real

    def _event_dims(self, base_dims: int, context: Tensor | None) -> tuple[int, int]:
        """Return the event axes of ``z`` and of ``x``: at least what each transform needs."""
        change = 0
        for step in self._steps(to_data=True):
            before, after = event_dims(step, self.normalizing, context)
            base_dims = max(base_dims, before - change)
            change += after - before
        return base_dims, base_dims + change

    def _steps(self, to_data: bool) -> list[nn.Module]:
        steps = list(self.transforms)
        return steps[::-1] if to_data == self.normalizing else steps

    def _distribution(self, context: Tensor | None) -> Distribution:
        if isinstance(self.base, Distribution):
            return self.base
        return (
            self.base()
            if context is None or not self._base_is_conditional()
            else self.base(context)
        )

    def _base_is_conditional(self) -> bool:
        return not isinstance(self.base, (Distribution, StandardNormal)) and accepts(self.base, 1)

    def _base(self, context: Tensor | None) -> tuple[Distribution, int]:
        """Return the base, with events as large as the transforms', and the event axes of ``x``."""
        base = self._distribution(context)
        base_dims, data_dims = self._event_dims(len(base.event_shape), context)
        if base_dims > len(base.event_shape):
            base = Independent(base, base_dims - len(base.event_shape), validate_args=False)
        return base, data_dims

    def _draw(
        self, shape: int | Sequence[int], context: Tensor | None
    ) -> tuple[Distribution, Tensor]:
        base = self._base(context)[0]
        if context is not None:
            batch = context.shape[: context.dim() - self.context_dims]
            base = base.expand(torch.broadcast_shapes(base.batch_shape, batch))
        size = torch.Size([shape] if isinstance(shape, int) else shape)
        return base, base.rsample(size) if base.has_rsample else base.sample(size)

    def _run(
        self,
        x: Tensor,
        context: Tensor | None,
        event_dim: int,
        to_data: bool,
        density: bool = False,
    ) -> tuple[Any, Tensor]:
        """With ``density``, the result may be None and the log-density, as for `run_chain`."""
        steps = self._steps(to_data)
        contexts: list[Tensor | None] = [None] * len(steps)
        if context is not None:
            contexts = [context if takes_context(step) else None for step in steps]
            if all([own is None for own in contexts]) and not self._base_is_conditional():
                raise ValueError("got a context, but neither the base nor a transform takes one")
        described = self._described(density) if uses_descriptions(self, x) else None
        chain = FlowPass(steps, contexts, to_data == self.normalizing, described, context)
        return run_chain(chain, x, (event_dim, self.context_dims))

    def _described(self, density: bool) -> Steps:
        if density and isinstance(self.base, StandardNormal):
            return self.base.steps_after(self.transforms, self.normalizing)
        return steps_of(self.transforms)


class SplineFlow(Flow):
    """A neural spline flow of coupling layers (Durkan and others, 2019) on a standard normal.

    Layers map the odd and the even features in turn, from the data to the base.

    Args:
        dim: The number of features.
        context: The size of the context vector.
        layers: The number of coupling layers.
        bins, hidden, bound, convention: As for :class:`SplineCoupling`.
        permute: Shuffle the features after every second layer.
    """

    def __init__(
        self,
        dim: int,
        context: int = 0,
        *,
        layers: int = 6,
        bins: int = 8,
        hidden: Sequence[int] = (64, 64),
        bound: float = 5.0,
        convention: str = "zuko",
        permute: bool = True,
    ) -> None:
        check_count("dim", dim)
        check_count("layers", layers)
        transforms: list[nn.Module] = []
        for index in range(layers):
            if permute and dim > 2 and index and index % 2 == 0:
                transforms.append(Permutation(torch.randperm(dim)))
            mask = [dim > 1 and feature % 2 == index % 2 for feature in range(dim)]
            transforms.append(
                SplineCoupling(
                    mask,
                    context=context,
                    hidden=hidden,
                    bins=bins,
                    bound=bound,
                    convention=convention,
                )
            )
        super().__init__(dim, transforms, normalizing=True)
