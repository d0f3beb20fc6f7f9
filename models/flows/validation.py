"""The argument checks that flows share."""

from collections.abc import Mapping

import torch
from torch import Tensor

from bridge.internals import is_any_autocast_enabled
from bridge.tensors import FLOATS, HALVES


def check_count(name: str, value: int, highest: int | None = None) -> None:
    """Refuse anything but an integer from 1 to ``highest``."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < 1 or (highest is not None and value > highest):
        allowed = "at least 1" if highest is None else f"from 1 to {highest}"
        raise ValueError(f"{name} must be {allowed}, got {value}")


def check_floating(**tensors: Tensor) -> None:
    """Refuse arguments that are not floating-point tensors on one device."""
    device = None
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.dtype not in FLOATS:
            found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"{name} must be a floating-point tensor, got {found}")
        if device is not None and tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but the input is on {device}")
        device = tensor.device


def check_context(context: Tensor | None, size: int) -> None:
    """Refuse a context that does not fit a layer that takes one of ``size``, or with 0 none."""
    if context is None and not size:
        return
    if context is None or not size or context.shape[-1:] != (size,):
        wanted = f"a context of shape (..., {size})" if size else "no context"
        found = "none" if context is None else f"one of shape {tuple(context.shape)}"
        raise ValueError(f"this layer takes {wanted}, got {found}")


def check_tensors(name: str, data: Tensor, parameters: Mapping[str, Tensor]) -> None:
    """Refuse tensors that cannot go into one kernel.

    The parameters share a dtype: that of ``data``, or float32 if ``data`` has half precision.
    """
    if not isinstance(data, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(data).__name__}")
    dtype, device, shared = data.dtype, data.device, None
    if dtype not in FLOATS:
        raise TypeError(f"{name} must be float32, float64, float16 or bfloat16, got {dtype}")
    for key, parameter in parameters.items():
        if not isinstance(parameter, Tensor):
            raise TypeError(f"{key} must be a tensor, got {type(parameter).__name__}")
        if parameter.device != device:
            raise ValueError(f"{name} is on device {device}, but {key} on {parameter.device}")
        own = parameter.dtype
        if own != dtype and not (own == torch.float32 and dtype in HALVES):
            raise TypeError(f"{name} has dtype {dtype}, but {key} has {own}")
        if shared is not None and own != shared:
            raise TypeError(f"{key} has dtype {own}, but the parameters before it have {shared}")
        shared = own


def autocast_inputs(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Under autocast, raise half precision to float32, as torch does for ``log``."""
    if not is_any_autocast_enabled():
        return tensors
    return tuple(_float32_under_autocast(tensor) for tensor in tensors)


def _float32_under_autocast(tensor: Tensor) -> Tensor:
    is_half = isinstance(tensor, Tensor) and tensor.dtype in HALVES and not tensor.is_meta
    return tensor.float() if is_half and torch.is_autocast_enabled(tensor.device.type) else tensor
