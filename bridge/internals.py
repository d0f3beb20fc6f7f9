"""torch's private names, so that a new torch needs changes in this file only.

Those of its compiler, which takes seconds to import, are in `fuser/dynamo.py`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_C: Any = torch._C

# The public forms of these take the host several times as long.
increment_version = _C._increment_version
is_any_autocast_enabled = _C._is_any_autocast_enabled
is_cudnn_enabled = _C._get_cudnn_enabled
is_cudnn_benchmark = _C._get_cudnn_benchmark
# A build of torch without CUDA lacks these two.
current_device: Any = getattr(_C, "_cuda_getDevice", None)
current_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)

sleep = torch.cuda._sleep
is_batched = _C._functorch.is_legacy_batchedtensor
keeps_graph = _C._autograd._get_current_graph_task_keep_graph
has_kernel_for = _C._dispatch_has_kernel_for_dispatch_key
set_grad_enabled = _C._set_grad_enabled
without_autocast = _C._DisableAutocast
parse_to = _C._nn._parse_to
nn_functions = _C._nn
torch_functions = _C._VariableFunctions
is_profiling = _C._autograd._profiler_enabled

# Unlike entering a TorchDispatchMode, these set no flags for other threads and import no compiler.
dispatch_modes = _C._len_torch_dispatch_stack
push_dispatch_mode = _C._push_on_torch_dispatch_stack
pop_dispatch_mode = _C._pop_torch_dispatch_stack


def is_traced() -> bool:
    """Tell whether ``make_fx`` or a fake-tensor mode is recording torch calls."""
    if not dispatch_modes():
        return False
    keys = _C._TorchDispatchModeKey
    return any(_C._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE))


def outside_tracing() -> Any:
    """A context in which tensors are real, though a tracer's modes are active."""
    return torch.utils._python_dispatch._disable_current_modes()


def needs_formula() -> bool:
    """Tell whether a transform is active that would not see a launch, and so go wrong."""
    return in_forward_ad() or _C._are_functorch_transforms_active() or bool(_C._get_tracing_state())


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def saved_tensor_hooks() -> Any:
    """The hooks that now see what autograd saves, as a checkpoint's do, or None."""
    return _C._autograd._top_saved_tensors_default_hooks(False)


def is_deterministic() -> bool:
    return bool(_C._get_cudnn_deterministic() or _C._get_deterministic_algorithms())


def conv_precision() -> str:
    return str(_C._get_fp32_precision_getter("cuda", "conv"))


def conv_memory_format(x: Tensor, weight: Tensor, *geometry: Any) -> Any:
    """The layout of the result of the backend that torch would pick for a conv."""
    backend = _C._select_conv_backend(x, weight, None, *geometry)
    return _C._conv_determine_backend_memory_format(x, weight, backend)


def promises_new_tensor(name: str) -> bool:
    """Tell it by the schemas of an ATen op. A composite op may return its input."""
    schemas = _C._jit_get_schemas_for_operator(f"aten::{name}")
    ops = {
        ".".join(filter(None, (schema.name, schema.overload_name))): schema
        for schema in schemas
        if not schema.is_mutable
    }
    kernels = [name for name in ops if _C._dispatch_has_kernel(name)]
    return bool(kernels) and not any(
        has_kernel_for(name, "CompositeImplicitAutograd")
        or any(result.alias_info for result in ops[name].returns)
        for name in kernels
    )


def aten_schemas() -> list[Any]:
    """The schemas of ATen's operators, without TorchScript's own on lists and numbers."""
    schemas = (each for each in _C._jit_get_all_schemas() if each.name.startswith("aten::"))
    return [s for s in schemas if _C._dispatch_has_kernel(f"{s.name}.{s.overload_name}".strip("."))]


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """One C++ call that compares type, dtype, device, shape, strides and dispatch state."""
    guards = _C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def strided_allocator(device: torch.device) -> Callable[..., Tensor]:
    """``empty_strided(shape, strides, dtype)`` on the current device, past the dispatcher."""
    return getattr(_C._dynamo.guards, f"_empty_strided_{device.type}")


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """``function.apply`` without its Python half, which only prepares for torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
