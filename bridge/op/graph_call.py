"""One call that replays a `CudaGraph`, from its forward to the end of its backward."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from bridge import internals

from .autograd import Gradients, differentiate
from .cuda_graph import CudaGraph
from .replay import is_watched

Function = Callable[..., Sequence[Tensor]]
RETAINED = "backward keeps its graph, or is itself differentiated"


def replay(
    graph: CudaGraph, inputs: Sequence[Tensor], function: Function, give_up: Callable[[str], None]
) -> Sequence[Tensor]:
    """The results of `function`, from its graph, whose arena the caller has locked.

    `give_up` hears why, if backward was of a kind that the graph cannot serve.
    """
    if not graph.stages:
        try:
            _forward(graph, inputs)
            return graph.results()
        finally:
            graph.arena.lock.release()
    call = _Call(graph, function, give_up)
    call.forward(inputs)
    # Each stage is an autograd node, and waits for the one before it by an empty tensor.
    outputs: Sequence[Tensor] = ()
    for number in reversed(range(len(graph.stages))):
        leaves = [call.inputs[index] for index in graph.stages[number].inputs]
        outputs = _apply(call, number, *leaves, *outputs)
    return outputs


def _forward(graph: CudaGraph, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Returns the inputs as the graph read them, on autograd's graph where the given ones are."""
    read = list(inputs)
    for index, buffer in graph.buffers.items():
        given = inputs[index]
        read[index] = (buffer.detach() if given.requires_grad else buffer).copy_(given)
    graph.forward()
    if graph.roles.changed:
        internals.increment_version([inputs[index] for index in graph.roles.changed])
    return read


class _Call:
    """Holds the arena until its backward has run, or autograd lets go of it.

    The graphs serve a plain, last backward pass. For any other, the ordinary path runs the forward
    again, on the inputs, buffers and random state that the replay had, and differentiates that.
    """

    def __init__(
        self, graph: CudaGraph, function: Function, give_up: Callable[[str], None]
    ) -> None:
        self.graph, self._function, self._give_up = graph, function, give_up
        self._is_open, self._is_spent = True, False
        self._recomputed: list[Tensor | None] | None = None

    def forward(self, inputs: Sequence[Tensor]) -> None:
        self._autocast = internals.autocast_state()
        self._random = torch.cuda.get_rng_state() if self.graph.roles.draws else None
        self.inputs = _forward(self.graph, inputs)
        self._versions, self._addresses = self._stamps()

    def backward(self, number: int, grads: Gradients) -> Gradients:
        """The gradients of one stage. Stage 0 comes first, and gets those of the results."""
        if number == 0:
            self._begin(grads)
        stage = self.graph.stages[number]
        if self._recomputed is None:
            stage.graph.replay()
            found: Gradients = stage.gradients()
        else:
            found = [self._recomputed[index] for index in stage.inputs]
        if number == len(self.graph.stages) - 1:
            self._recomputed = None
            if self._is_spent:
                self.close()
        return found

    def close(self) -> None:
        if self._is_open:
            self._is_open, self.inputs = False, []
            self.graph.arena.lock.release()

    __del__ = close

    def _stamps(self) -> tuple[list[int], list[int]]:
        return [tensor._version for tensor in self.inputs], list(map(Tensor.data_ptr, self.inputs))

    def _begin(self, grads: Gradients) -> None:
        if self._is_spent:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Specify retain_graph=True "
                "when calling backward the first time."
            )
        versions, addresses = self._stamps()
        changed: set[int] = set()
        if versions != self._versions:
            changed = {i for i, version in enumerate(versions) if version != self._versions[i]}
        obstacle = self._obstacle(grads, addresses)
        recomputes = bool(obstacle) or is_watched() or torch.cuda.is_current_stream_capturing()
        kept = {*self.graph.snapshots, *self.graph.buffers}
        if stale := changed - kept if recomputes else changed & self.graph.saved:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {tuple(self.inputs[min(stale)].shape)}"
            )
        if obstacle:
            self._give_up(obstacle)
        self._recomputed = self._recompute(grads) if recomputes else None
        self._is_spent = not internals.keeps_graph()
        if not recomputes:
            for place, buffer in self.graph.upstream.items():
                grad = grads[place]
                buffer.copy_(buffer.new_zeros(()) if grad is None else grad)

    def _obstacle(self, grads: Gradients, addresses: list[int]) -> str:
        given = [place for place, grad in enumerate(grads) if grad is not None]
        if internals.keeps_graph() or torch.is_grad_enabled():
            return RETAINED
        if not given or any(place not in self.graph.upstream for place in given):
            return "backward starts from other results than the usual ones"
        if addresses != self._addresses:
            return "their weights move between forward and backward"
        if internals.needs_formula() or any(internals.is_batched(grads[p]) for p in given):
            return "backward runs under a transform"
        return ""

    def _recompute(self, grads: Gradients) -> list[Tensor | None]:
        graph, create_graph = self.graph, torch.is_grad_enabled()
        with torch.enable_grad(), self._as_in_forward():
            # Views keep the derivatives partial. What lies in the arena must not be kept.
            inputs = [
                graph.snapshots.get(i, tensor).clone()
                if i in graph.snapshots or i in graph.buffers
                else tensor.view_as(tensor)
                for i, tensor in enumerate(self.inputs)
            ]
            results = self._function(*inputs)
        needs = [tensor.requires_grad for tensor in inputs]
        return differentiate(results, grads, inputs, needs, create_graph)

    @contextlib.contextmanager
    def _as_in_forward(self) -> Iterator[None]:
        dtype, device = (self._autocast or (None,))[0], self.graph.arena.device
        with (
            torch.autocast("cuda", dtype, enabled=dtype is not None, cache_enabled=False),
            torch.random.fork_rng([device], enabled=self._random is not None),
        ):
            if self._random is not None:
                torch.cuda.set_rng_state(self._random, device)
            yield


class _Stage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, number: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.call, ctx.number = call, number
        ctx.set_materialize_grads(False)
        if number:
            return (torch.empty(0, device=call.inputs[0].device),)
        results = call.graph.results()
        ctx.mark_non_differentiable(*[results[place] for place in call.graph.constants])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, number = ctx.call, ctx.number
        is_last = number == len(call.graph.stages) - 1
        tokens = [] if is_last else [torch.empty(0, device=call.graph.arena.device)]
        return None, None, *call.backward(number, grads), *tokens


_apply = internals.plain_apply(_Stage)
