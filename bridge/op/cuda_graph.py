"""A function of tensors, captured forward and backward as CUDA graphs."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bridge import internals
from bridge.internals import borrowed

from .arena import Arena, GraphCapture, capturing
from .survey import storage_of

# Backward is cut after this many bytes of gradients, which then leave while the rest is computed.
_STAGE_BYTES = 2**25
_LEAST_DISTRIBUTED_STAGES = 4
# Buffers up to this size are copied before a forward, in case it has to be run again.
SNAPSHOT_BYTES = 2**18


class Roles(NamedTuple):
    """What a survey has found out about a function.

    Attributes:
        copied: the inputs that are copied in. The others are read, and written, where they are.
        changed: the inputs that it writes in place, as autograd sees.
        aside: the results that are not expected to get a gradient.
        draws: whether it draws random numbers.
    """

    copied: Sequence[int]
    changed: Sequence[int]
    aside: Collection[int]
    draws: bool


class BackwardStage(NamedTuple):
    """A part of the backward pass, which leaves the gradients of these inputs."""

    graph: torch.cuda.CUDAGraph
    inputs: list[int]
    gradients: "Copier"


class Copier:
    """Makes new tensors of the present contents of some, with a launch for each dtype."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = list(tensors)
        groups: dict[torch.dtype, list[int]] = {}
        for index, tensor in enumerate(tensors):
            if tensor.dtype != torch.bool and _is_dense(tensor):
                groups.setdefault(tensor.dtype, []).append(index)
        self._groups = [(g, [tensors[i] for i in g]) for g in groups.values() if len(g) > 1]
        self._alone = sorted(set(range(len(tensors))).difference(*(g for g, _ in self._groups)))

    def __call__(self) -> list[Tensor]:
        copies = self._tensors.copy()
        for index in self._alone:
            old = copies[index]
            copies[index] = old.new_empty_strided(old.shape, old.stride()).copy_(old)
        for indices, tensors in self._groups:
            for index, copy in zip(indices, internals.multiply_each(tensors, 1), strict=True):
                copies[index] = copy
        return copies


def _is_dense(tensor: Tensor) -> bool:
    return torch.empty_like(tensor, device="meta").stride() == tensor.stride()


def is_snapshot(tensor: Tensor) -> bool:
    """Whether an input that stays where it is counts as a small buffer."""
    is_weight = isinstance(tensor, nn.Parameter) or tensor.requires_grad
    return not is_weight and tensor.nbytes <= SNAPSHOT_BYTES


class CudaGraph:
    """Capturing runs nothing. All tensors here lie in the arena, and hold only during a call.

    Attributes:
        buffers: where each copied input goes.
        snapshots: the small buffers, as they were before the forward.
        upstream: where the gradient of each result goes, if backward reads one.
        saved: the inputs that backward reads where they are.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Tensor]],
        inputs: Sequence[Tensor],
        roles: Roles,
        arena: Arena,
    ) -> None:
        self.arena, self.roles = arena, roles
        self.stages: list[BackwardStage] = []
        trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        with capturing(arena) as capture, _autocast_cache_off():
            # Twins of the inputs keep their hooks and their `.grad` out of the capture.
            twins = [
                torch.empty_like(t) if i in roles.copied else t.detach()
                for i, t in enumerate(inputs)
            ]
            self.buffers = {index: borrowed(twins[index]) for index in roles.copied}
            small = [i for i, t in enumerate(inputs) if i not in self.buffers and is_snapshot(t)]
            snapshots = Copier([twins[index] for index in small])() if trains else []
            self.snapshots = dict(zip(small, map(borrowed, snapshots), strict=False))
            for twin, tensor in zip(twins, inputs, strict=True):
                twin.requires_grad_(trains and tensor.requires_grad)
            with capture.drawing() if roles.draws else contextlib.nullcontext():
                results = function(*twins)
            self.results = Copier(list(map(borrowed, results)))
            self.constants = [i for i, result in enumerate(results) if not result.requires_grad]
            if len(self.constants) < len(results):
                self._capture_backward(capture, twins, results)
        self._forward, self.generator = capture.graphs[0], capture.generator

    def forward(self) -> None:
        """Replay the forward pass, with the random numbers that the ordinary path would draw."""
        if not self.roles.draws:
            self._forward.replay()
            return
        default = torch.cuda.default_generators[self.arena.device]
        self.generator.set_state(default.get_state())
        self._forward.replay()
        default.set_offset(self.generator.get_offset())

    def _capture_backward(
        self, capture: GraphCapture, twins: Sequence[Tensor], results: Sequence[Tensor]
    ) -> None:
        places = [i for i in range(len(results)) if i not in (*self.constants, *self.roles.aside)]
        roots = [results[place] for place in places]
        read = {
            storage_of(t) for t in internals.saved_by_autograd(roots) if t.layout is torch.strided
        }
        if not read:
            raise RuntimeError("backward keeps nothing, and so may run any number of times")
        self.saved = {
            i for i, t in enumerate(twins) if i not in self.buffers and storage_of(t) in read
        }
        leaves = {index: twin for index, twin in enumerate(twins) if twin.requires_grad}
        share = _STAGE_BYTES
        if dist.is_available() and dist.is_initialized():
            total = sum(leaf.nbytes for leaf in leaves.values())
            share = min(share, total // _LEAST_DISTRIBUTED_STAGES)
        ready: dict[int, Tensor] = {}

        def end_stage() -> None:
            gradients = Copier(list(map(borrowed, ready.values())))
            self.stages.append(BackwardStage(capture.graphs[-1], list(ready), gradients))
            ready.clear()

        def take(index: int, leaf: Tensor) -> None:
            if sum(gradient.nbytes for gradient in ready.values()) > share:
                end_stage()
                capture.next_graph()
            if leaf.grad is not None:
                ready[index], leaf.grad = leaf.grad, None

        hooks = [
            leaf.register_post_accumulate_grad_hook(functools.partial(take, index))
            for index, leaf in leaves.items()
        ]
        capture.next_graph()
        upstream = [torch.empty_like(root) for root in roots]
        self.upstream = dict(zip(places, map(borrowed, upstream), strict=True))
        try:
            with (
                torch.autograd.set_multithreading_enabled(False),
                torch.autocast("cuda", enabled=False),
            ):
                torch.autograd.backward(roots, upstream)
        finally:
            for hook in hooks:
                hook.remove()
        end_stage()


@contextlib.contextmanager
def _autocast_cache_off() -> Iterator[None]:
    """A cached cast would be missing in the graph, and a captured one has no values yet."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
