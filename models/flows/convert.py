"""Converts planar and radial stacks of normflows and Pyro, without importing either."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .origin import package_of
from .planar import PlanarFlow
from .radial import RadialFlow

# normflows allows alpha = 0, which no softplus gives. This is as good in every dtype.
SMALLEST_ALPHA = 1e-30


def convert_flow(stack: Any) -> PlanarFlow | RadialFlow:
    """Return one fused module with the outputs of a normflows or Pyro planar or radial stack.

    ``stack`` is a layer, a sequence of layers, a normflows ``NormalizingFlow``, a
    ``ComposeTransform`` or a ``TransformedDistribution``. A base distribution is left out. The
    result has a copy of the parameters, with their dtype and device.
    """
    layers = _layers_of(stack)
    if not layers:
        raise ValueError("the stack has no layers")
    converted = [_read(index, layer) for index, layer in enumerate(layers)]
    kind, first = converted[0]
    vector = next(iter(first.values()))
    for index, (own_kind, own) in enumerate(converted):
        if own_kind is not kind:
            raise ValueError(
                f"layer {index} is not of the kind of layer 0. Convert the planar and the radial "
                "parts one by one, and chain them"
            )
        own_vector = next(iter(own.values()))
        if _describe(own_vector) != _describe(vector):
            raise ValueError(
                f"layer {index} has {_describe(own_vector)}, but layer 0 has {_describe(vector)}"
            )

    sizes = len(vector), len(layers)
    with torch.device("meta"):  # Draws no random numbers.
        flow = PlanarFlow(*sizes, eps=0.0) if kind is PlanarFlow else RadialFlow(*sizes)
    for name in first:
        packed = torch.stack([own[name].detach() for _, own in converted])
        setattr(flow, name, nn.Parameter(packed))
    return flow


def _describe(vector: Tensor) -> str:
    return f"dim {len(vector)} and {vector.dtype} on {vector.device}"


def _layers_of(stack: Any) -> list[Any]:
    for attribute in ("flows", "parts", "transforms"):
        if hasattr(stack, attribute):
            stack = getattr(stack, attribute)
            break
    if isinstance(stack, list | tuple | nn.ModuleList | nn.Sequential):
        parts: Iterable[Any] = stack
        return [layer for part in parts for layer in _layers_of(part)]
    return [stack]


def _vector(weight: Tensor) -> Tensor:
    """Drop the batch axis of 1 that normflows gives its vectors."""
    if weight.ndim != 2 or len(weight) != 1:
        raise ValueError(
            f"only flows on vectors convert, but a layer has weights of shape {tuple(weight.shape)}"
        )
    return weight[0]


def _normflows_planar(layer: Any) -> dict[str, Tensor]:
    if layer.act != "tanh":
        raise ValueError(f"only planar layers with tanh convert, got act={layer.act!r}")
    return {"w": _vector(layer.w), "u": _vector(layer.u), "b": layer.b.reshape(())}


def _normflows_radial(layer: Any) -> dict[str, Tensor]:
    # normflows takes the absolute value of alpha, where we take its softplus.
    alpha = layer.alpha.double().abs().clamp(min=SMALLEST_ALPHA).reshape(())
    raw = (alpha + (-torch.expm1(-alpha)).log()).to(layer.alpha.dtype)
    return {"center": _vector(layer.z_0), "alpha": raw, "beta": layer.beta.reshape(())}


def _pyro_planar(layer: Any) -> dict[str, Tensor]:
    return {"w": layer.w, "u": layer.u, "b": layer.bias.reshape(())}


def _pyro_radial(layer: Any) -> dict[str, Tensor]:
    alpha, beta = layer.alpha_prime.reshape(()), layer.beta_prime.reshape(())
    return {"center": layer.x0, "alpha": alpha, "beta": beta}


# By library and class name. A subclass may compute something else, so it does not count.
_READERS: dict[tuple[str, str], tuple[type, Callable[[Any], dict[str, Tensor]]]] = {
    ("normflows", "Planar"): (PlanarFlow, _normflows_planar),
    ("normflows", "Radial"): (RadialFlow, _normflows_radial),
    ("pyro", "Planar"): (PlanarFlow, _pyro_planar),
    ("pyro", "Radial"): (RadialFlow, _pyro_radial),
}


def _read(index: int, layer: Any) -> tuple[type, dict[str, Tensor]]:
    """Return our class for ``layer``, and its parameters under our names, a vector first."""
    own = type(layer)
    key = package_of(own), own.__name__
    if key not in _READERS:
        raise TypeError(
            f"layer {index} is a {own.__module__}.{own.__name__}, "
            "not a Planar or Radial of normflows or Pyro"
        )
    kind, reader = _READERS[key]
    return kind, reader(layer)
