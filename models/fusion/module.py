"""The module that `fuse` returns."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from torch import nn

from bridge.fuser.call import FusedCall, Options

_FORMAT = 1
# The wrapper holds the original's own tables, so neither can ever be out of date.
_SHARED = (
    *("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"),
    *("_state_dict_hooks", "_state_dict_pre_hooks"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)


class Fused(nn.Module):
    """A second way to call a module. Whatever is not about calling goes to the original."""

    _original: nn.Module
    _calls: dict[str, FusedCall]
    _options: Options

    def __init__(self, module: nn.Module, options: Options, methods: Sequence[str]) -> None:
        super().__init__()
        del vars(self)["training"]
        self._wrap(module, options, methods)

    def _wrap(self, module: nn.Module, options: Options, methods: Sequence[str]) -> None:
        calls = {name: FusedCall(module, name, options) for name in methods}
        vars(self).update({name: vars(module)[name] for name in _SHARED})
        vars(self).update(_original=module, _calls=calls, _options=options, **calls)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Unless it is among the fused methods, the original's call."""
        return self._original(*args, **kwargs)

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
        for call in self._calls.values():
            call.forget()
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
        return Fused(replica, self._options, list(self._calls))

    def __getstate__(self) -> dict[str, Any]:
        made_anew = (*_SHARED, *self._calls, "_calls", "_options")
        state = {
            name: value for name, value in super().__getstate__().items() if name not in made_anew
        }
        return state | {"_runner": (_FORMAT, *self._options), "_methods": list(self._calls)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        version, *options = state.pop("_runner")  # Options that are left out have their defaults.
        if version != _FORMAT:
            raise ValueError(f"this fused module was saved in format {version}, not {_FORMAT}")
        methods = state.pop("_methods", ["forward"])
        vars(self).update(state)
        self._wrap(self._original, Options(*options), methods)
