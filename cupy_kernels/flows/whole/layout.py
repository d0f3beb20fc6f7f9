"""Where a flow's features lie in a block's columns, and its weights among its numbers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..spline import MAX_BINS
from .description import (
    ACTIVATIONS,
    SCALES,
    Activation,
    Affine,
    Conditioned,
    Entries,
    Indices,
    Input,
    Layer,
    Spline,
    Transform,
)
from .instructions import NONE
from .network import Network

_INVERSE, _DIVIDES, _WRAPS = 1, 2, 4  # `Flag` of transforms.cuh.


class PlacedLayer(NamedTuple):
    """A layer in its flow: the column of each feature, and where each tensor's numbers start."""

    network: Network
    slots: Indices
    starts: dict[Entries, int]


class FlowLayout:
    """The columns are: features, the context, and one conditioner's values.

    Backward has the gradients of all these after them. Scratch comes last, for the parameters of
    one chunk of targets. The flow's numbers are its tensors, flattened in turn, then `constants`.
    """

    def __init__(self, layers: Sequence[Layer], features: int, context: int) -> None:
        self.features, self.context = features, context
        self.placed_layers: list[PlacedLayer] = []
        self.size, self.slots = 0, np.arange(features)
        for layer in layers:
            _check(layer, features, context)
            if isinstance(layer, Conditioned):
                starts = np.cumsum([self.size, *[each.size for each in layer.entries]]).tolist()
                own = dict(zip(layer.entries, starts, strict=False))
                self.placed_layers.append(PlacedLayer(Network(layer), self.slots, own))
                self.size = starts[-1]
            else:
                self.slots = self.slots[list(layer.order)]
        conditioned = [placed.network.layer for placed in self.placed_layers]
        widths = [placed.network.width for placed in self.placed_layers]
        self.first_value = features + context
        self.mirror = self.first_value + max(widths, default=0)
        # With scratch for any spline, layers that each fit by themselves also fit together.
        self.fewest_columns = 2 * self.mirror + max(3 * MAX_BINS - 1, features)
        self.checkpoint_columns = (len(self.placed_layers) + 1) * features
        self.splines = sorted({kind for layer in conditioned if (kind := _kind(layer.transform))})

        numbers = [0.0, *[n for layer in conditioned for n in _numbers(layer.transform)]]
        numbers += [v.number for c in conditioned for v in c.values if isinstance(v, Activation)]
        self.constants = list(dict.fromkeys(numbers))

    def place(self, number: float) -> int:
        """Where one of the `constants` lies among the flow's numbers."""
        return self.size + self.constants.index(number)

    def activation(self, activation: Activation | None) -> tuple[int, int]:
        """Its `Activation` of activations.cuh, and the place of its number."""
        if activation is None:
            return 0, self.place(0.0)
        return 1 + ACTIVATIONS.index(activation.function), self.place(activation.number)

    def transform(self, layer: Conditioned) -> tuple[int, int, list[int]]:
        """Its `Transform` and flags of transforms.cuh, and the places of its numbers."""
        transform, flags = layer.transform, _INVERSE * layer.inverse
        if isinstance(transform, Affine):
            function, flags = SCALES.index(transform.scale), flags | _DIVIDES * transform.divides
        else:
            function = len(SCALES) + self.splines.index(_kind(transform))
            flags |= _WRAPS * transform.wraps
        return function, flags, list(map(self.place, _numbers(transform)))

    def sources(self, placed: PlacedLayer, value: Input) -> Indices:
        """The column that each sorted unit of an input comes from."""
        context = self.features + np.arange(value.context)
        return np.r_[placed.slots[list(value.features)], context][placed.network.units[value]]

    def features_and_echoes(self, placed: PlacedLayer) -> Indices:
        """For each sorted target its column, and that of the input unit that waits for it."""
        network, echoes = placed.network, np.full(self.first_value, NONE)
        for value in network.inputs:
            if value not in network.degrees.early:
                sources = self.sources(placed, value)
                echoes[sources] = self.first_value + network.column[value] + np.arange(len(sources))
        columns = placed.slots[list(network.layer.targets)][network.targets]
        return np.c_[columns, echoes[columns]]


def _kind(transform: Transform) -> str:
    """A spline's type in transforms.cuh."""
    if not isinstance(transform, Spline):
        return ""
    return f"Bins<{transform.bins}, {transform.settings.convention}>"


def _numbers(transform: Transform) -> Sequence[float]:
    if isinstance(transform, Affine):
        return transform.number, transform.floor, transform.ceiling
    return transform.settings.numbers


def _check(layer: Layer, features: int, context: int) -> None:
    """The kernel trusts its program, so no layer may name a column that is not there."""
    if not isinstance(layer, Conditioned):
        if len(layer.order) != features:
            raise ValueError(f"it permutes {len(layer.order)} features, of {features}")
        return
    inputs = [value for value in layer.values if isinstance(value, Input)]
    for named in (layer.targets, *[value.features for value in inputs]):
        if len(set(named).intersection(range(features))) != len(named):
            raise ValueError(f"{named} are not distinct features among {features}")
    if not layer.targets:
        raise ValueError("it maps no feature")
    if (wanted := max((value.context for value in inputs), default=0)) > context:
        raise ValueError(f"it reads a context of size {wanted}, but gets one of size {context}")
    if len(set(layer.entries)) != len(layer.entries):
        raise ValueError("it uses one `Entries` twice")
