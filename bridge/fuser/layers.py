"""Which of torch's own layers the tracer looks into, and stand-ins for those that branch."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from .calls import check_input, cumulative_momentum

Record = Callable[..., Any]

_TRANSPARENT = {
    f"torch.nn.modules.{name}"
    for name in (
        *("activation", "batchnorm", "container", "conv", "dropout", "flatten", "instancenorm"),
        *("linear", "module", "normalization", "padding", "pixelshuffle", "pooling", "upsampling"),
    )
}


def is_opaque(module: nn.Module) -> bool:
    """Whether the module is one of torch's that stays a single call in the graph."""
    forward = getattr(module.forward, "__func__", module.forward)
    home = getattr(forward, "__module__", None) or ""
    if isinstance(module, (nn.SyncBatchNorm, nn.MultiheadAttention)):
        return True
    compiled = hasattr(module, "_torchdynamo_orig_callable") or hasattr(module, "_c")
    return compiled or (home.startswith("torch.") and home not in _TRANSPARENT)


def trace_forward(module: nn.Module, record: Record, *args: Any, **kwargs: Any) -> Any:
    """Run the forward on stand-ins. ``record(function, *args)`` adds a call to the graph."""
    forward = getattr(module.forward, "__func__", None)
    if forward is _BatchNorm.forward:
        return _batch_norm(module, record, *args, **kwargs)
    if forward is _InstanceNorm.forward:
        return _instance_norm(module, record, *args, **kwargs)
    return module.forward(*args, **kwargs)


def _batch_norm(layer: Any, record: Record, input: Any) -> Any:
    """`_BatchNorm.forward`, with its check and its host read left for run time."""
    record(check_input, layer._check_input_dim, input)
    momentum = layer.momentum or 0.0
    if layer.training and layer.track_running_stats and layer.num_batches_tracked is not None:
        if layer.momentum is None:
            momentum = record(cumulative_momentum, layer.num_batches_tracked)
        else:
            layer.num_batches_tracked.add_(1)
    from_batch = layer.training or (layer.running_mean is None and layer.running_var is None)
    tracked = not layer.training or layer.track_running_stats
    mean, variance = (layer.running_mean, layer.running_var) if tracked else (None, None)
    return record(
        F.batch_norm,
        input,
        mean,
        variance,
        layer.weight,
        layer.bias,
        from_batch,
        momentum,
        layer.eps,
    )


def _instance_norm(layer: Any, record: Record, input: Any) -> Any:
    """`_InstanceNorm.forward`, with its branch on a missing batch dim left for run time."""
    record(check_input, layer._check_input_dim, input)
    rank = layer._get_no_batch_dim()
    batched = input.reshape((1,) * (rank + 1 - input.dim()) + input.shape)
    return layer._apply_instance_norm(batched).view(input.shape)
