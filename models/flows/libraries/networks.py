"""Describes the conditioners of torch and of the libraries."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from bridge.ops.flow_description import Activation, Entries, Gate, Indices, Input, Linear, Sum
from bridge.ops.flow_guard import Guard, UnfitError, source

from ..made import MaskedLinear
from ..origin import path_of
from .known import recognise

_FUNCTIONS: dict[Any, tuple[str, float]] = {
    **{getattr(F, name): (name, 1.0) for name in ("elu", "silu", "gelu", "softplus", "mish")},
    **{getattr(at, name): (name, 1.0) for name in ("relu", "tanh", "sigmoid") for at in (torch, F)},
    F.leaky_relu: ("leaky_relu", 0.01),
}
_ACTIVATIONS: dict[str, Callable[[Any], tuple[str, float]]] = {
    path_of(nn.ReLU): lambda _: ("relu", 1.0),
    path_of(nn.Tanh): lambda _: ("tanh", 1.0),
    path_of(nn.Sigmoid): lambda _: ("sigmoid", 1.0),
    path_of(nn.SiLU): lambda _: ("silu", 1.0),
    path_of(nn.Mish): lambda _: ("mish", 1.0),
    path_of(nn.ELU): lambda elu: ("elu", elu.alpha),
    path_of(nn.LeakyReLU): lambda relu: ("leaky_relu", relu.negative_slope),
    path_of(nn.GELU): lambda gelu: ("gelu_tanh" if gelu.approximate == "tanh" else "gelu", 1.0),
    path_of(nn.Softplus): lambda softplus: ("softplus", softplus.beta),
}
_SOFTPLUS_THRESHOLD = 20


class Spread(NamedTuple):
    """A vector of ``width`` zeros, but for ``input`` at these places."""

    input: Input
    places: Indices
    width: int


class Reader:
    """Follows a network's ``forward`` on descriptions of values, in place of tensors."""

    def __init__(self, guard: Guard, context: int | None) -> None:
        self.guard = guard
        self.context = None if context is None else Input((), context)

    def head(self, network: Any, x: Input | Spread) -> Linear:
        """The last layer of ``network``, from which all the others can be reached."""
        value = self.call(network, x)
        if not isinstance(value, Linear):
            raise UnfitError(f"{type(network).__name__} does not end in a linear layer")
        return value

    def call(self, network: Any, x: Any, may_overwrite: bool = False) -> Any:
        """``network(x)``. The libraries' networks that take a context get this reader's."""
        if not isinstance(network, nn.Module):
            if network not in _FUNCTIONS:
                raise UnfitError(f"{getattr(network, '__name__', 'a function')} is unknown")
            return Activation(_hidden(x), *_FUNCTIONS[network])
        path = recognise(self.guard, network, _KNOWN)
        if path in _NETWORKS:
            return _NETWORKS[path](self, network, x)
        if getattr(network, "inplace", False) and not may_overwrite:
            raise UnfitError(f"{type(network).__name__} works in place")
        if getattr(network, "threshold", _SOFTPLUS_THRESHOLD) != _SOFTPLUS_THRESHOLD:
            raise UnfitError("Softplus has a threshold of its own")
        function, number = _ACTIVATIONS[path](network)
        return Activation(_hidden(x), function, float(number))

    def each(self, modules: nn.Module) -> list[Any]:
        """The members of a list of modules."""
        self.guard.watch(modules)
        return list(modules._modules.values())

    def chain(self, x: Any, *networks: Any) -> Any:
        for network in networks:
            x = self.call(network, x)
        return x

    def of_context(self, network: Any, name: str) -> Any:
        """What this layer of ``network`` makes of the context."""
        if not hasattr(network, name):
            raise UnfitError(f"{type(network).__name__} takes no context")
        return self.call(getattr(network, name), self.context)

    def with_context(self, x: Any) -> Any:
        """``x`` and the context, side by side."""
        if self.context is None:
            return x
        if not isinstance(x, Input) or x.context:
            raise UnfitError("the context joins a hidden layer")
        return Input(x.features, self.context.context)


def is_pure(guard: Guard, network: Any) -> bool:
    """Whether a call of ``network`` runs only code of torch and the libraries."""
    if not isinstance(network, nn.Module):
        return network in _FUNCTIONS or network is torch.zeros_like
    path = path_of(type(network))
    try:
        recognise(guard, network, [path] if path.startswith(_PURE) else _KNOWN)
    except UnfitError:
        return False
    functions = [value for value in vars(network).values() if callable(value)]
    return all(is_pure(guard, part) for part in (*network.children(), *functions))


def rows_of(linear: Linear, rows: Any) -> Linear:
    """Only these results."""
    weight, bias = (e and replace(e, index=e.index[rows]) for e in (linear.weight, linear.bias))
    assert weight
    return Linear(linear.input, weight, bias)


def _hidden(x: Any) -> Any:
    if isinstance(x, (Input, Spread)):
        raise UnfitError("the network does not start with a linear layer")
    return x


def _linear(reader: Reader, layer: Any, x: Any, mask: Any = None) -> Linear:
    weight = Entries.of(source(layer, "weight"), mask)
    if weight.index.shape[1:] != (x.width,):
        raise UnfitError(f"a weight of shape {weight.index.shape} meets {x.width} inputs")
    if isinstance(x, Spread):
        x, weight = x.input, replace(weight, index=weight.index[:, x.places])
    return Linear(x, weight, None if layer.bias is None else Entries.of(source(layer, "bias")))


def _masked_linear(reader: Reader, layer: Any, x: Any) -> Linear:
    mask = reader.guard.constant(layer, "mask")
    if not np.isin(mask, (0, 1)).all():
        raise UnfitError("a mask holds other numbers than 0 and 1")
    return _linear(reader, layer, x, mask != 0)


def _dropout(reader: Reader, dropout: Any, x: Any) -> Any:
    if dropout.p and dropout.training:
        raise UnfitError("dropout is active")
    return x


def _sequential(reader: Reader, network: Any, x: Any) -> Any:
    given = x
    for module in reader.each(network):
        x = reader.call(module, x, may_overwrite=x is not given)
    return x


def _without_batch_norm(block: Any) -> None:
    if getattr(block, "use_batch_norm", False) or getattr(block, "batch_norm", None):
        raise UnfitError("it has batch norm")


def _residual_block(reader: Reader, block: Any, x: Any, gated: bool = True) -> Sum:
    _without_batch_norm(block)
    first, second = reader.each(block.linear_layers)
    branch = reader.chain(x, block.activation, first)
    if reader.context and not gated:
        branch = Sum(branch, reader.of_context(block, "context_layer"))
    branch = reader.chain(branch, block.activation, block.dropout, second)
    if reader.context and gated:
        branch = Gate(branch, reader.of_context(block, "context_layer"))
    return Sum(x, branch)


def _residual_net(reader: Reader, net: Any, x: Any) -> Any:
    if getattr(net, "preprocessing", None) is not None:
        x = reader.call(net.preprocessing, x)
    blocks = reader.each(net.blocks)
    return reader.chain(reader.with_context(x), net.initial_layer, *blocks, net.final_layer)


def _feedforward_block(reader: Reader, block: Any, x: Any) -> Any:
    _without_batch_norm(block)
    return reader.chain(x, block.linear, block.activation, block.dropout)


def _nflows_made(reader: Reader, made: Any, x: Any) -> Any:
    x = reader.call(made.initial_layer, x)
    if reader.context:
        x = Sum(x, reader.call(made.activation, reader.of_context(made, "context_layer")))
    if not made.use_residual_blocks:
        x = reader.call(made.activation, x)
    return reader.chain(x, *reader.each(made.blocks), made.final_layer)


def _normflows_made(reader: Reader, made: Any, x: Any) -> Any:
    x = reader.chain(x, made.preprocessing, made.initial_layer)
    if reader.context:
        x = Sum(x, reader.of_context(made, "context_layer"))
    return reader.chain(x, *reader.each(made.blocks), made.final_layer)


def _sbi_made(reader: Reader, made: Any, x: Any) -> Linear:
    """sbi puts a feature that is always zero in front, and drops its results."""
    if not isinstance(x, Input):
        raise UnfitError("a MADE follows another network")
    head = _nflows_made(reader, made, Spread(x, np.arange(x.width) + 1, x.width + 1))
    return rows_of(head, slice(made.output_multiplier, None))


def _nflows_mlp(reader: Reader, mlp: Any, x: Any) -> Any:
    for layer in (mlp._input_layer, *reader.each(mlp._hidden_layers)):
        x = reader.chain(x, layer, mlp._activation)
    return reader.chain(x, mlp._output_layer, *[mlp._activation] * bool(mlp._activate_output))


def _dropout_mlp(reader: Reader, mlp: Any, x: Any, activation: Any) -> Any:
    if reader.context:
        raise UnfitError("MLP takes no context")
    x = reader.chain(x, mlp._input_layer, activation)
    for pair in zip(reader.each(mlp._hidden_layers), reader.each(mlp._dropout_layers), strict=True):
        x = reader.chain(x, pair[0], activation, pair[1])
    x = reader.call(mlp._output_layer, x)
    return reader.call(mlp._output_activation, x) if mlp._activate_output else x


def _sbi_context_map(reader: Reader, network: Any, x: Any) -> Any:
    if reader.context is None:
        raise UnfitError("it needs a context")
    return reader.of_context(network, "spline_predictor")


_NETWORKS: dict[str, Callable[[Reader, Any, Any], Any]] = {
    path_of(nn.Identity): lambda reader, _, x: x,
    path_of(nn.Dropout): _dropout,
    path_of(nn.Linear): _linear,
    path_of(nn.Sequential): _sequential,
    path_of(MaskedLinear): _masked_linear,
    "zuko.nn.Linear": _linear,
    "zuko.nn.MaskedLinear": _masked_linear,
    "zuko.nn.Residual": lambda reader, block, x: Sum(_hidden(x), _sequential(reader, block, x)),
    "nflows.nn.nets.mlp.MLP": _nflows_mlp,
    "nflows.nn.nets.resnet.ResidualBlock": _residual_block,
    "nflows.nn.nets.resnet.ResidualNet": _residual_net,
    "nflows.transforms.made.MADE": _nflows_made,
    "nflows.transforms.made.MaskedFeedforwardBlock": _feedforward_block,
    "nflows.transforms.made.MaskedLinear": _masked_linear,
    "nflows.transforms.made.MaskedResidualBlock": partial(_residual_block, gated=False),
    "glasflow.nets.mlp.MLP": lambda reader, mlp, x: _dropout_mlp(
        reader, mlp, x, mlp._activation_fn
    ),
    "nessai.flows.nets.MLP": lambda reader, mlp, x: _dropout_mlp(reader, mlp, x, mlp._activation),
    "normflows.nets.made.MADE": _normflows_made,
    "normflows.nets.made.MaskedFeedforwardBlock": _feedforward_block,
    "normflows.nets.made.MaskedLinear": _masked_linear,
    "normflows.nets.made.MaskedResidualBlock": _residual_block,
    "normflows.nets.mlp.MLP": lambda reader, mlp, x: reader.call(mlp.net, x),
    "normflows.nets.resnet.ResidualBlock": _residual_block,
    "normflows.nets.resnet.ResidualNet": _residual_net,
    "sbi.neural_nets.net_builders.flow.ContextSplineMap": _sbi_context_map,
    "sbi.utils.nn_utils.TransformMADEWrapper": _sbi_made,
}
_KNOWN = _NETWORKS.keys() | _ACTIVATIONS.keys()
_PURE = ("torch.nn.modules.", "zuko.nn.", "normflows.utils.nn.")
