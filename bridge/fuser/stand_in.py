"""The stand-in for a tensor while a forward is traced."""

import dis
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from .calls import IN_PLACE_OPERATORS, expect_length

_UNPACK = dis.opmap["UNPACK_SEQUENCE"]
_FIELDS = ("values", "indices")
# These hand out a tensor's elements or memory, or act on autograd outside the graph.
UNRECORDABLE = frozenset(
    {"item", "tolist", "numpy", "data_ptr", "untyped_storage", "storage", "backward"}
    | {"register_hook", "retain_grad", "grad", "grad_fn", "is_leaf", "_version", "_base"}
    | {"__bool__", "__int__", "__float__", "__index__", "__array__", "__dlpack__", "__contains__"}
    | {"__repr__", "__format__", "__deepcopy__", "__reduce_ex__", "__set__"}
)


class StandIn(fx.Proxy):
    """A proxy that keeps ``+=`` in place, and never gives a made-up answer to a question."""

    tracer: Any
    __array_ufunc__ = None  # So that a NumPy number on the left leaves the operation to us.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self.tracer.require_tensor(self)
        if name in UNRECORDABLE:
            self.tracer.give_up(f"it reads .{name} of a tensor")
        member = getattr(torch.Tensor, name, None)
        if name in _FIELDS or (member is not None and not callable(member)):
            return self.tracer.create_proxy("call_function", getattr, (self, name), {})
        if member is None:
            self.tracer.give_up(f"it reads .{name}, which a plain tensor does not have")
        return lambda *args, **kwargs: self.tracer.create_proxy(
            "call_method", name, (self, *args), kwargs
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("node", "tracer"):
            self.tracer.give_up(f"it sets .{name} of a tensor")
        object.__setattr__(self, name, value)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tracer.create_proxy("call_function", operator.setitem, (self, index, value), {})

    def __iter__(self) -> Iterator[Any]:
        caller = sys._getframe(1)
        opcode, length = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        if opcode == _UNPACK:
            self.tracer.create_proxy("call_function", expect_length, (self, length), {})
        else:
            length = len(self)
        return iter([self[index] for index in range(length)])  # type: ignore[index]

    def __len__(self) -> int:
        with torch._C.DisableTorchFunction():
            return len(self.tracer.example(self))

    def __hash__(self) -> int:
        self.tracer.require_tensor(self)
        return id(self)

    def _value(self, *_: Any) -> Any:
        self.tracer.require_tensor(self)
        self.tracer.give_up("its control flow depends on a tensor's values")

    def __repr__(self) -> str:
        if self.tracer.active:
            self._value()
        return f"StandIn({self.node.name})"

    __bool__ = __int__ = __float__ = __index__ = __round__ = __contains__ = _value
    __array__ = __copy__ = __reduce_ex__ = _value
    __deepcopy__ = _value  # type: ignore[assignment]


def _in_place(name: str) -> Callable[[StandIn, Any], Any]:
    def method(self: StandIn, other: Any) -> Any:
        immutable = self.node.meta.get("static") or isinstance(other, (tuple, list))
        function = getattr(operator, f"__{name[1:] if immutable else name}__")
        return self.tracer.create_proxy("call_function", function, (self, other), {})

    return method


for _name in IN_PLACE_OPERATORS:
    setattr(StandIn, f"__{_name}__", _in_place(_name))
