"""torch's private names, so that a new torch needs changes in this file only.

Those of its compiler, which takes seconds to import, are in `fuser/dynamo.py` and `guards.py`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as _modules

_C: Any = torch._C
_KINDS = ("cuda", "cpu")

# The public forms of these take the host several times as long.
increment_version = _C._increment_version
is_any_autocast_enabled = _C._is_any_autocast_enabled
is_cudnn_enabled = _C._get_cudnn_enabled
is_cudnn_benchmark = _C._get_cudnn_benchmark
# A build of torch without CUDA lacks these two.
current_device: Any = getattr(_C, "_cuda_getDevice", None)
current_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)

dict_version = _C._dynamo.guards.dict_version
sleep = torch.cuda._sleep
is_batched = _C._functorch.is_legacy_batchedtensor
keeps_graph = _C._autograd._get_current_graph_task_keep_graph
has_kernel_for = _C._dispatch_has_kernel_for_dispatch_key
set_grad_enabled = _C._set_grad_enabled
without_autocast = _C._DisableAutocast
parse_to = _C._nn._parse_to
nn_functions = _C._nn
torch_functions = _C._VariableFunctions
exchange_frame_hook = _C._dynamo.eval_frame.set_eval_frame
is_profiling = _C._autograd._profiler_enabled
InverseTransform = torch.distributions.transforms._InverseTransform

_FLAGS = [
    getattr(_C, f"_get_{name}")
    for name in (
        *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "deterministic_algorithms"),
        *("flash_sdp_enabled", "mem_efficient_sdp_enabled", "math_sdp_enabled"),
        *("cudnn_sdp_enabled", "cublas_allow_fp16_reduced_precision_reduction"),
        "cublas_allow_bf16_reduced_precision_reduction",
    )
]
multiply_each = torch._foreach_mul
flatten, unflatten = _C._nn.flatten_dense_tensors, _C._nn.unflatten_dense_tensors
addmm_relu = torch._addmm_activation

# Unlike entering a TorchDispatchMode, these set no flags for other threads and import no compiler.
dispatch_modes = _C._len_torch_dispatch_stack
push_dispatch_mode = _C._push_on_torch_dispatch_stack
pop_dispatch_mode = _C._pop_torch_dispatch_stack


# `module(...)` calls the first, unless the module's attribute of the second name is set.
module_call = nn.Module._call_impl
COMPILED_CALL = "_compiled_call_impl"
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
GLOBAL_HOOKS = [getattr(_modules, f"_global{name}") for name in _HOOKS]


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """The hooks that a call of ``module`` runs, the global ones too."""
    return [getattr(module, name) for name in _HOOKS] + GLOBAL_HOOKS


def has_hooks(module: nn.Module) -> bool:
    """Whether any of `hook_tables` has an entry, found without making the list."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _modules._global_forward_hooks
        or _modules._global_forward_pre_hooks
        or _modules._global_backward_hooks
        or _modules._global_backward_pre_hooks
    )


def autocast_state() -> tuple[torch.dtype | None, ...]:
    """The autocast dtype of each device type, or nothing while autocast is off."""
    if not is_any_autocast_enabled():
        return ()
    return tuple(
        [torch.get_autocast_dtype(k) if torch.is_autocast_enabled(k) else None for k in _KINDS]
    )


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


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def settings() -> tuple[Any, ...]:
    """The flags of torch that decide which kernels a call launches."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        autocast_state(),
        _C._get_fp32_precision_getter("cuda", "conv"),
        _C._get_fp32_precision_getter("cuda", "matmul"),
        *[flag() for flag in _FLAGS],
    )


def is_deterministic() -> bool:
    return bool(_C._get_cudnn_deterministic() or _C._get_deterministic_algorithms())


def conv_precision() -> str:
    return str(_C._get_fp32_precision_getter("cuda", "conv"))


def matmul_precision() -> str:
    return str(_C._get_fp32_precision_getter("cuda", "matmul"))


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


def borrowed(tensor: Tensor) -> Tensor:
    """A tensor on the same memory, which does not keep the allocator from using that again."""
    memory = tensor.untyped_storage()
    storage = _C._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, len(memory))
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def abandon_capture(device: int, pool: tuple[int, int]) -> None:
    """Do for the allocator what the end of a capture does not get to, if the capture broke."""
    with contextlib.suppress(RuntimeError):  # A later torch has done it.
        _C._cuda_endAllocateToPool(device, pool)
        _C._cuda_releasePool(device, pool)


@contextlib.contextmanager
def device_waits_held_by(lock: Any) -> Iterator[None]:
    """Make ``torch.cuda.synchronize`` and ``empty_cache`` in other threads wait for ``lock``."""

    def after_lock(function: Callable[[], None]) -> None:
        with lock:
            function()

    originals = {name: getattr(_C, name) for name in ("_cuda_synchronize", "_cuda_emptyCache")}
    vars(_C).update({name: functools.partial(after_lock, f) for name, f in originals.items()})
    try:
        yield
    finally:
        vars(_C).update(originals)


def saved_by_autograd(results: Sequence[Tensor]) -> Iterator[Tensor]:
    """The tensors that the backward pass of ``results`` reads."""
    pending: list[Any] = [result.grad_fn for result in results]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            for name in _saved_names(node.__class__):
                saved = getattr(node, name)
                yield from filter(torch.is_tensor, saved if isinstance(saved, tuple) else [saved])


@functools.cache
def _saved_names(kind: type) -> list[str]:
    raw = [name.removeprefix("_raw_") for name in dir(kind) if name.startswith("_raw_saved_")]
    return [name if hasattr(kind, name) else f"_{name}" for name in raw]


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """``function.apply`` without its Python half, which only prepares for torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
