"""Dynamo's guards, with nothing taken on trust, and a short cut while the module is unchanged.

A network has thousands of guards, which take longer than its graph does at batch 1. Dynamo's own
short cut (`use_recursive_dict_tags_for_guards`) misses changes to tensors, and can crash.
"""

import operator
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._dynamo.guards import CheckFunctionManager, _get_closure_vars
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from torch.utils._pytree import tree_leaves

from bridge.internals import GLOBAL_HOOKS, dispatch_modes
from bridge.tensors import PLAIN

from .snapshot import LEFT_OUT, Snapshot, Watch

_TREE: Any = torch._C._dynamo.guards
_OWNER, _ARGUMENTS = "L['bound'][0]", ("L['args']", "L['kwargs']")


class Call(NamedTuple):
    """``function(*bound, *args, **kwargs)``, where `bound` holds a method's ``self``."""

    function: Callable[..., Any]
    bound: tuple[Any, ...]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def module_of(call: Call) -> nn.Module | None:
    """The module whose forward or method is called."""
    return call.bound[0] if call.bound and isinstance(call.bound[0], nn.Module) else None


class Guards(CheckFunctionManager):
    """The conditions under which a capture holds."""

    def __init__(
        self,
        methods: list[tuple[type, str]],
        watch: Watch,
        code: CodeType,
        traced: Any,
        **options: Any,
    ) -> None:
        self._methods, self._watch = methods, watch
        self._unguarded = self._read_unguarded()
        self._held: list[object] = []
        self._freed: list[object] = []
        self._rest: Any = None
        self._passed: Callable[[], Snapshot | None] = lambda: None
        with (
            # To log their time, Dynamo would flush the processor's caches, which takes 30 ms.
            mock.patch("torch._dynamo.guards.profile_guard_manager", lambda *args: 0.0),
            # It would also look up each guard's line of source, for a comment that `failure` drops.
            mock.patch("torch._dynamo.guards.get_verbose_code_part", lambda code, *_: f"{code} #"),
        ):
            super().__init__(code, traced, **options)
        _guard_orders(self.guard_manager.root, traced.global_scope)

    def id_ref(self, obj: object, obj_str: str) -> int:
        """A guard on an object's address must not outlive the object."""
        try:
            self._held.append(weakref.ref(obj, self._freed.append))
        except TypeError:
            self._held.append(obj)
        return id(obj)

    def hold(self, call: Call) -> bool:
        if dispatch_modes():
            with without_dispatch_modes():
                return self.hold(call)
        if self._freed or not self._check(call):
            return False
        return all(map(operator.is_, self._read_unguarded(), self._unguarded))

    def failure(self, call: Call) -> str:
        """The first condition that does not hold."""
        if self._freed:
            return "an object that it read is gone"
        with without_dispatch_modes():
            parts = self.guard_manager.check_verbose(call._asdict()).verbose_code_parts
        return (
            "".join(parts[:1]).partition("#")[0].strip() or "a method, global hook or process group"
        )

    def _check(self, call: Call) -> bool:
        """Guards that passed beside a snapshot need not run again while the snapshot holds."""
        scope, owner, passed = call._asdict(), module_of(call), self._passed()
        if passed and not self._rest.check(scope):
            return False
        snapshot = None if owner is None else self._watch.current(owner)
        if passed and passed is snapshot and not _is_given_state(call, snapshot):
            return True
        if not self.guard_manager.check(scope):
            return False
        if snapshot:
            self._rest = self._rest or _outside_snapshot(self.guard_manager.root)
            self._passed = weakref.ref(snapshot)
        return True

    def _read_unguarded(self) -> list[object]:
        """Dynamo takes these to be fixed, but a patch or %autoreload changes a class's methods."""
        found = [code_of(getattr(cls, name, None)) for cls, name in self._methods]
        return [*found, any(GLOBAL_HOOKS), dist.is_available() and dist.is_initialized()]


def code_of(method: Any) -> object:
    return getattr(getattr(method, "fget", method), "__code__", None)


def _guard_orders(root: Any, names: dict[str, Any]) -> None:
    """Dynamo's guards on the order of an OrderedDict do not see `move_to_end`."""
    pending = [root]
    while pending:
        node = pending.pop()
        pending += [child for child, _ in _children(node)]
        is_ordered = isinstance(node, _TREE.DictGuardManager) and node.get_key_value_managers()
        if is_ordered and issubclass(node.get_type_of_guarded_value(), OrderedDict):
            source = node.get_source()
            test = f"lambda L: list({source}.keys()) == list(dict.keys({source}))"
            is_unmoved = eval(test, {**_get_closure_vars(), "G": names})
            root.add_epilogue_lambda_guard(is_unmoved, [f"the order of {source}"], None)


def _is_given_state(call: Call, snapshot: Snapshot) -> bool:
    """Whether an argument is one of the module's own tensors, which `is` could tell."""
    values = [*call.args, *call.kwargs.values()]
    if not all(type(value) is Tensor for value in values):
        values = tree_leaves(values)
    return not snapshot.tensor_ids.isdisjoint(map(id, values))


def _outside_snapshot(root: Any) -> Any:
    """The tree of guards, less the branches that read only what a `Snapshot` notes."""
    noted: set[Any] = set()
    strangers: list[str] = []

    def visit(node: Any, is_reached: bool) -> bool:
        source, kind = node.get_source(), node.get_type_of_guarded_value()
        is_reached = is_reached or source == _OWNER
        if kind is OrderedDict and any(name in source for name in LEFT_OUT):
            is_reached = False
        if issubclass(kind, Tensor) and not (is_reached or source.startswith(_ARGUMENTS)):
            strangers.append(source)
        children = [visit(child, is_reached and by_dict) for child, by_dict in _children(node)]
        if not (is_reached and all(children)) or any(map(_relates, node.get_leaf_guards())):
            return False
        is_table = issubclass(kind, nn.Module) or kind is dict
        # An OrderedDict changes its order without a new version.
        is_leaf = not children and kind in (OrderedDict, *PLAIN)
        if is_table or is_leaf or node.is_guarded_value_immutable():
            noted.add(node)
        return node in noted

    visit(root, False)
    # A tensor from elsewhere might become one of the module's, unseen by `_is_given_state`.
    return root if strangers else root.clone_manager(lambda node: node not in noted)


def _children(node: Any) -> Iterator[tuple[Any, bool]]:
    """Each child, and whether it is a module's `__dict__` or an entry of a dict."""
    kind = node.get_type_of_guarded_value()
    if isinstance(node, _TREE.DictGuardManager):
        for pair in node.get_key_value_managers().values():
            yield from ((child, kind is dict) for child in pair if child is not None)
    for accessor, child in zip(node.get_accessors(), node.get_child_managers(), strict=True):
        if issubclass(kind, nn.Module):
            yield child, isinstance(accessor, _TREE.GetGenericDictGuardAccessor)
        else:
            yield child, kind is dict and isinstance(accessor, _TREE.DictGetItemGuardAccessor)


def _relates(guard: Any) -> bool:
    """Whether it compares its value with another, which may lie outside the snapshot."""
    is_relation = isinstance(guard, _TREE.RelationalGuard)
    return is_relation and not isinstance(guard, _TREE.NO_TENSOR_ALIASING)
