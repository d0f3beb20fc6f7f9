"""Which modules take a context, and how contexts are matched with the events of a batch."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

Parameters = Mapping[str, inspect.Parameter]

# Where torch.compile and torch's checkpoint wrapper keep the module that they call.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
# Reading a signature takes as long as a launch.
_methods: WeakKeyDictionary[Any, Parameters] = WeakKeyDictionary()


def unwrap(module: Any) -> Any:
    """Return the module inside any wrappers that only change how it runs."""
    inner = module.__dict__.get("_original")
    for name in _WRAPPED:
        if name in module._modules:
            inner = module._modules[name]
    return unwrap(inner) if isinstance(inner, nn.Module) else module


def parameters_of(function: Any) -> Parameters:
    """Return the parameters of a function, or of a module's ``forward``."""
    if isinstance(function, nn.Module):
        function = unwrap(function).forward
    if isinstance(function, torch.ScriptMethod):
        names = [argument.name for argument in function.schema.arguments[1:]]
        return {name: inspect.Parameter(name, _POSITIONAL[1]) for name in names}
    if torch.compiler.is_compiling() or not inspect.ismethod(function):
        return inspect.signature(function).parameters
    if function.__func__ not in _methods:
        _methods[function.__func__] = inspect.signature(function).parameters
    return _methods[function.__func__]


def accepts(function: Any, count: int) -> bool:
    """Tell whether a function or module can be called with ``count`` positional arguments."""
    parameters = list(parameters_of(function).values())
    named = [parameter for parameter in parameters if parameter.kind in _POSITIONAL]
    if count > len(named):
        return any([parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters])
    return all([parameter.default is not parameter.empty for parameter in named[count:]])


def takes_context(step: Any) -> bool:
    """Tell whether ``step`` is to be given the flow's context."""
    if (conditional := getattr(step, "conditional", None)) is not None:
        return bool(conditional)
    parameters = parameters_of(step)
    if any([parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()]):
        # A wrapper that passes everything on hides the signature of `forward` only.
        return "context" in parameters or "context" in parameters_of(step.inverse)
    return "context" in parameters


def broadcast_batch(batch: torch.Size, context: Any, context_dims: int) -> torch.Size | None:
    """Return the batch that events and contexts broadcast to.

    It is ``None`` for a context that is not laid out as ``context_dims`` says, such as labels.
    """
    if not isinstance(context, Tensor) or (context_dims and not context.is_floating_point()):
        return None
    own = context.shape[: context.dim() - context_dims]
    pairs = zip(reversed(batch), reversed(own), strict=False)
    if context.dim() < context_dims or any([1 != a != b != 1 for a, b in pairs]):
        return None
    return torch.broadcast_shapes(batch, own)


def common_batch(batch: torch.Size, context: Any, context_dims: int) -> torch.Size | None:
    """As ``broadcast_batch``, and ``None`` for a context that has an entry for each event."""
    shape = getattr(context, "shape", ())
    if batch and len(shape) > len(batch) and shape[: len(batch)] == batch:
        return None
    return broadcast_batch(batch, context, context_dims)


def spread(tensor: Tensor, batch: torch.Size, dims: int) -> Tensor:
    """Expand the axes before the last ``dims`` to ``batch``."""
    return tensor.expand((*batch, *tensor.shape[tensor.dim() - dims :]))


def call_in_rows(
    call: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    tensors: tuple[Tensor, Tensor],
    dims: tuple[int, int],
    batch: torch.Size,
) -> tuple[Tensor, Tensor]:
    """Call a layer on events and contexts with one batch axis, as other libraries' layers need."""
    rows = [spread(tensor, batch, own) for tensor, own in zip(tensors, dims, strict=True)]
    y, log_det = call(*[row.reshape(batch.numel(), *row.shape[len(batch) :]) for row in rows])
    return y.reshape((*batch, *y.shape[1:])), log_det.reshape((*batch, *log_det.shape[1:]))
