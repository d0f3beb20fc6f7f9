"""Builds described flows with random weights, as functions of all their tensors."""

import math

import numpy as np
import torch

from bridge.ops.flow_description import (
    Activation,
    Affine,
    Conditioned,
    Entries,
    Gate,
    Input,
    Linear,
    Permutation,
    Spline,
    Sum,
    elementwise,
    inverse_of,
    lower_upper,
)
from bridge.ops.spline import Settings
from bridge.ops.whole_flow import WholeFlow
from bridge.ops.whole_flow_formula import flow_formula
from cupy_kernels.flows.whole.description import entries_of

ZUKO_AFFINE = Affine("exp", 1 / math.log(1000))
ZUKO_SPLINE = Spline(8, Settings.clipped(5.0))
CIRCULAR_SPLINE = Spline(8, Settings.clipped(1.5), wraps=True)
NFLOWS_SPLINE = Spline(10, Settings(3.0, 0.5))


class Described:
    """Each method but `case` appends a layer, and returns the flow."""

    def __init__(self, dim, context=0, gain=0.7):
        self.dim, self.context, self.gain = dim, context, gain
        self.layers, self.tensors = [], []
        self.random = np.random.default_rng(int(torch.randint(2**31, ())))

    def made(self, transform, hidden=(12, 12), activation="relu", degrees=None):
        """A masked MLP that has the context joined to its input."""
        degrees = self.random.permutation(self.dim) + 1 if degrees is None else np.array(degrees)
        value = Input(tuple(range(self.dim)), self.context)
        before = np.r_[degrees, np.zeros(self.context)]
        for width in hidden:
            after = np.arange(width) % (degrees.max() + 1)  # Some are of use to no target.
            linear = self._linear(value, width, after[:, None] >= before)
            value, before = Activation(linear, activation, 0.3), after
        mask = np.repeat(degrees, transform.parameters)[:, None] > before
        return self._add(transform, range(self.dim), self._linear(value, len(mask), mask))

    def residual_made(self, transform, width=12, activation="relu"):
        """Masked residual blocks that have the context added."""
        degrees, units = np.arange(self.dim) + 1, np.arange(width) % max(self.dim - 1, 1) + 1
        context, square = Input((), self.context), units[:, None] >= units
        value = self._linear(Input(tuple(range(self.dim))), width, units[:, None] >= degrees)
        value = Sum(value, Activation(self._linear(context, width), activation))
        for _ in range(2):
            inner = self._linear(Activation(value, activation), width, square)
            inner = Activation(Sum(inner, self._linear(context, width)), activation)
            value = Sum(value, self._linear(inner, width, square))
        mask = np.repeat(degrees, transform.parameters)[:, None] > units
        return self._add(transform, range(self.dim), self._linear(value, len(mask), mask))

    def gated_coupling(self, transform, width=12, activation="relu"):
        """Residual blocks that are gated by the context."""
        kept, targets = self._halves()
        value = self._linear(Input(kept, self.context), width)
        for _ in range(2):
            inner = self._linear(Activation(value, activation), width)
            inner = self._linear(Activation(inner, activation), width)
            value = Sum(value, Gate(inner, self._linear(Input((), self.context), width)))
        return self._add(
            transform, targets, self._linear(value, len(targets) * transform.parameters)
        )

    def two_nets(self, transform, width=9, activation="leaky_relu"):
        """A coupling layer with one net for the shifts and one for the scales."""
        kept, targets = self._halves()
        hidden = [Activation(self._linear(Input(kept), width), activation, 0.1) for _ in range(2)]
        head = tuple(self._linear(value, len(targets)) for value in hidden)
        units = np.arange(2 * len(targets)).reshape(2, -1).T
        self.layers.append(Conditioned(transform, targets, head, units))
        return self

    def constant(self, transform):
        """A transform of every feature by constants."""
        count = self.dim * transform.parameters
        return self._add(transform, range(self.dim), self._entries(count))

    def scaled(self, transform):
        scale = self._entries(self.dim)
        self.tensors[-1] += self.tensors[-1].sign()
        self.layers.append(elementwise(transform, self._entries(self.dim), scale))
        return self

    def lu(self):
        below = np.tri(self.dim, k=-1, dtype=bool)
        lower, upper = [self._entries(self.dim, self.dim, mask=mask) for mask in (below, below.T)]
        diagonal, bias = self._entries(self.dim), self._entries(self.dim)
        self.layers += lower_upper(lower, upper, diagonal, Affine("softplus", floor=0.5), bias)
        return self

    def permuted(self):
        self.layers.append(Permutation(tuple(self.random.permutation(self.dim).tolist())))
        return self

    def case(self, device, rows=19, inverse=False, density=False, dtype=torch.float32):
        """The kernel, the formula, and their inputs: x, the context and the weights."""
        layers = inverse_of(self.layers) if inverse else self.layers
        flow = WholeFlow(layers, self.dim, self.context)

        def kernel(x, context, *tensors):
            self.tensors[:] = tensors
            return flow(x, context, density)

        def formula(x, context, *tensors):
            self.tensors[:] = tensors
            weights = [entries.source() for entries in entries_of(layers)]
            return flow_formula(layers, x, context, weights, density)

        inputs = torch.randn(rows, self.dim), torch.randn(rows, self.context), *self.tensors
        return kernel, formula, *[tensor.detach().to(device, dtype) for tensor in inputs]

    def _entries(self, *shape, mask=None):
        index, fan_in = len(self.tensors), shape[1] if len(shape) > 1 else 4
        self.tensors.append(torch.randn(shape) * self.gain / max(fan_in, 1) ** 0.5)
        return Entries.of(lambda: self.tensors[index], mask)

    def _linear(self, value, width, mask=None):
        return Linear(value, self._entries(width, value.width, mask=mask), self._entries(width))

    def _halves(self):
        order = self.random.permutation(self.dim).tolist()
        return tuple(order[: self.dim // 2]), tuple(order[self.dim // 2 :])

    def _add(self, transform, targets, *head):
        shape = len(targets), transform.parameters
        units = np.arange(math.prod(shape)).reshape(shape)
        self.layers.append(Conditioned(transform, tuple(targets), head, units))
        return self
