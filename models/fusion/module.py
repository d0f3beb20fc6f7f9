"""`fuse`, and the module that it returns."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from bridge.fuser.capture import is_tracing
from bridge.fuser.runner import Runner

_FORMAT = 1
# The wrapper holds the original's own tables, so neither can ever be out of date.
_SHARED = (
    *("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"),
    *("_state_dict_hooks", "_state_dict_pre_hooks"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)


def fuse(module: nn.Module, strict: bool = False, *, tune: bool = True) -> nn.Module:
    """Return a module that computes what `module` does, with what surrounds its convs fused.

    Convs run in torch, in a pose that suits them. Biases, activations, pools, reductions and norms
    run in generated kernels, in as few passes over memory as they allow. The rest stays in torch.
    The result shares the original's parameters, buffers, children and attributes, under the same
    ``state_dict`` keys, and follows any later change to them.

    Args:
        module: any module. It is not changed.
        strict: raise `FusionError` if anything but a conv, a view or dropout stays in torch:
            here if that shows without inputs, else at the call.
        tune: on a GPU and without gradients, measure the ways to pose each large conv, once for
            each size class, and remember the fastest on disk.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"fuse takes a torch.nn.Module, not a {type(module).__name__}")
    fused = Fused(module, strict, tune)
    if strict:
        fused._runner.check_strict()
    return fused


def _forward_of(runner: Runner) -> Callable[..., Any]:
    def forward(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from bridge.fuser.compiling import call_compiled

            return call_compiled(runner, args, kwargs)
        if is_tracing():
            return runner.module(*args, **kwargs)
        return runner(args, kwargs)

    # torch.compile limits the recompilations of each code object, so modules must not share one.
    forward.__code__ = forward.__code__.replace()
    return forward


class Fused(nn.Module):
    """A second way to call a module. Whatever is not about calling goes to the original."""

    _original: nn.Module
    _runner: Runner

    def __init__(self, module: nn.Module, strict: bool, tune: bool) -> None:
        super().__init__()
        del vars(self)["training"]
        self._wrap(module, strict, tune)

    def _wrap(self, module: nn.Module, strict: bool, tune: bool) -> None:
        vars(self).update({name: vars(module)[name] for name in _SHARED})
        vars(self).update(_original=module, _runner=Runner(module, strict, tune))
        vars(self)["forward"] = _forward_of(self._runner)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_original" not in self.__dict__:
            raise AttributeError(name)
        return getattr(self.__dict__["_original"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = "_original" not in vars(self) or name in vars(self) or hasattr(type(self), name)
        if is_own:
            object.__setattr__(self, name, value)
        else:
            setattr(self._original, name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            object.__delattr__(self, name)
        else:
            delattr(self._original, name)

    def __getitem__(self, index: Any) -> Any:
        return self._original[index]  # type: ignore[index]

    def __repr__(self) -> str:
        return f"Fused({self._original!r})"

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        """As for any module. A Sequential replaces its table when a layer is deleted."""
        vars(self)["_modules"] = self._original._modules
        return super().named_modules(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        """Set the mode of the original, which is the mode of both."""
        self._original.train(mode)
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        """Apply `fn` to the original and its submodules."""
        self._original.apply(fn)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._runner.forget()
        self._original._apply(*args, **kwargs)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The original's state."""
        return self._original.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Load the original's state."""
        return self._original.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._original._load_from_state_dict(*args, **kwargs)

    def _replicate_for_data_parallel(self) -> "Fused":
        replica = self._original._replicate_for_data_parallel()
        return Fused(replica, self._runner.strict, self._runner.tune)

    def __getstate__(self) -> dict[str, Any]:
        state = {
            name: value for name, value in super().__getstate__().items() if name not in _SHARED
        }
        del state["forward"]
        return state | {"_runner": (_FORMAT, self._runner.strict, self._runner.tune)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        version, strict, tune = (*state["_runner"], True)[:3]  # `tune` may be left out.
        if version != _FORMAT:
            raise ValueError(f"this fused module was saved in format {version}, not {_FORMAT}")
        vars(self).update(state)
        self._wrap(self._original, strict, tune)
