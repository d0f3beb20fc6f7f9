"""Answer a traced forward's questions about shapes and dtypes, with no real computation."""

from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from .calls import function_of, name_of, written_by
from .errors import UntraceableError
from .intercept import has_hooks
from .lower.lazy import Lazy, lazy_of
from .lower.table import Kind, lowering_of
from .planner import answer, apply_lowering
from .signature import is_plain


class Foresight:
    """The values of a growing graph's nodes, for one set of real inputs.

    Our own lowerings know the shapes of most operations. torch's fake tensors know nearly all,
    but take seconds to load, so they serve only when ours do not.

    Attributes:
        real: the tensor of each placeholder and attribute.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self.real: dict[fx.Node, Any] = {}
        self._graph = graph
        self._lazy: dict[fx.Node, Any] | None = {}
        self._fake: dict[fx.Node, Any] = {}
        self._fake_mode: Any = None

    def value(self, wanted: fx.Node) -> Any:
        """A static node's value; for any other, something of the right type and shape."""
        if wanted in self.real:
            return self.real[wanted]
        if wanted.meta.get("static") and all(node in self.real for node in wanted.all_input_nodes):
            return _run(wanted, self.real)
        if self._lazy is not None:
            try:
                return self._by_lowering(wanted, self._lazy)
            except Exception:
                self._lazy = None
        return self._by_fake_tensors(wanted)

    def _by_lowering(self, wanted: fx.Node, values: dict[fx.Node, Any]) -> Any:
        for node in self._graph.nodes:
            if node not in values:
                values[node] = self._lower(node, values)
        if wanted.meta.get("static"):
            return values[wanted]
        return pytree.tree_map_only(Lazy, Lazy.meta, values[wanted])

    def _lower(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        if is_plain(self.real.get(node)):
            return lazy_of(self.real[node])
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        if node.meta.get("static"):
            return answer(node, args, kwargs)
        lowering = lowering_of(node)
        if lowering is None:
            raise NotImplementedError(name_of(node))
        if isinstance(target := written_by(node), fx.Node) and lowering.kind is not Kind.VIEW:
            return values[target]
        return apply_lowering(node, lowering, args, kwargs)

    def _by_fake_tensors(self, wanted: fx.Node) -> Any:
        self._fake_mode = self._fake_mode or FakeTensorMode(allow_non_fake_inputs=True)
        self._fake |= self.real
        with self._fake_mode, torch.set_grad_enabled(torch.is_grad_enabled()):
            for node in self._graph.nodes:
                if node not in self._fake:
                    self._fake[node] = _run(node, self._fake)
        return self._fake[wanted]


def _run(node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    if node.op == "call_module" and has_hooks(node.meta["module"]):
        raise UntraceableError(f"it branches on a shape that the hook of {node.target} may change")
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    return function_of(node)(*args, **kwargs)
