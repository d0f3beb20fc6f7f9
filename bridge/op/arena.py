"""The memory of CUDA graphs, and the capture of one into it.

Nothing in an arena outlives the call that wrote it: inputs are copied in, and results out. So any
graphs that replay on one stream can share an arena, one call at a time.
"""

import contextlib
import functools
import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from bridge import internals
from cupy_kernels.runtime.installation import load_cupy

# All arenas of a card together. Steps that need more keep the GPU busy without a graph.
_SHARE_OF_CARD = 1 / 3

_arenas: "weakref.WeakSet[Arena]" = weakref.WeakSet()
_capturing = threading.RLock()
# torch's allocator of pinned memory may still refer to a graph whose capture broke.
_broken: list[torch.cuda.CUDAGraph] = []


class Arena:
    """A private pool of torch's allocator. A call holds `lock` to the end of its backward."""

    def __init__(self, device: int, stream: int) -> None:
        self.device, self.stream = device, stream
        self.lock, self.nbytes, self.is_retired = threading.Lock(), 0, False
        self.pool = torch.cuda.graph_pool_handle()
        self.first: torch.cuda.CUDAGraph | None = None  # The pool lives as long as a graph in it.
        self.tenants: weakref.WeakSet[Any] = weakref.WeakSet()

    @classmethod
    def take(cls, device: int, stream: int) -> "Arena":
        """The largest free arena of the stream, or a new one, locked."""
        for arena in sorted(_arenas, key=lambda arena: -arena.nbytes):
            if (arena.device, arena.stream) == (device, stream) and arena.lock.acquire(False):
                return arena
        arena = cls(device, stream)
        arena.lock.acquire()
        _arenas.add(arena)
        return arena

    def retire(self) -> None:
        """Have every tenant drop its graphs here, so that the memory goes back to torch."""
        self.is_retired = True
        _arenas.discard(self)
        for tenant in list(self.tenants):
            tenant.leave(self)


def retire_all() -> None:
    for arena in list(_arenas):
        arena.retire()


class GraphCapture:
    """Captures graphs one after another. With a generator of their own, other threads can draw."""

    def __init__(self, arena: Arena) -> None:
        self.generator = torch.Generator(torch.device("cuda", arena.device))
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self._arena, self._open = arena, False

    def next_graph(self) -> None:
        """End the graph that is being captured, if any, and begin another."""
        self.end()
        self.graphs.append(torch.cuda.CUDAGraph())
        with self._own_generator():
            self.graphs[-1].capture_begin(self._arena.pool, capture_error_mode="relaxed")
        self._open = True

    def end(self) -> None:
        if self._open:
            self._open = False
            try:
                with warnings.catch_warnings(action="ignore"):  # It may be empty.
                    self.graphs[-1].capture_end()
            except RuntimeError:
                _broken.append(self.graphs[-1])
                internals.abandon_capture(self._arena.device, self._arena.pool)
                raise
            self._arena.first = self._arena.first or self.graphs[-1]

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        """Inside, random ops draw from `generator`."""
        internals.push_dispatch_mode(self)
        try:
            yield
        finally:
            internals.pop_dispatch_mode(None)

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        draws = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        with self._own_generator() if draws else contextlib.nullcontext():
            return func(*args, **(kwargs or {}))

    @contextlib.contextmanager
    def _own_generator(self) -> Iterator[None]:
        default = torch.cuda.default_generators[self._arena.device]
        theirs = default.graphsafe_get_state()
        default.graphsafe_set_state(self.generator)
        try:
            yield
        finally:
            default.graphsafe_set_state(theirs)


@contextlib.contextmanager
def capturing(arena: Arena) -> Iterator[GraphCapture]:
    """Begin a capture into `arena`. It runs nothing. Raises if the arenas grow past their bound."""
    capture, was_collecting = GraphCapture(arena), gc.isenabled()
    stream, workspaces = _side_stream(arena.device, arena.stream)
    # CUDA refuses a wait for the whole device while any stream is captured.
    with _capturing, internals.device_waits_held_by(_capturing), _in_order_on(stream):
        torch.cuda.empty_cache()  # What the ordinary calls used would lie idle beside the arena.
        with torch.cuda.use_mem_pool(workspaces):
            torch.cuda.current_blas_handle()
            blank = torch.zeros(16, 16, device=stream.device, dtype=torch.float32)
            torch.addmm(blank[0], blank, blank)
            del blank
        before = torch.cuda.memory_reserved()
        gc.disable()  # A graph that is collected now would break the capture.
        try:
            capture.next_graph()
            yield capture
        finally:
            if was_collecting:
                gc.enable()
            capture.end()
        arena.nbytes += max(torch.cuda.memory_reserved() - before, 0)
    held = sum(other.nbytes for other in _arenas if other.device == arena.device)
    if held > _SHARE_OF_CARD * torch.cuda.get_device_properties(arena.device).total_memory:
        raise torch.OutOfMemoryError("graphs would hold more than a third of the GPU's memory")


@contextlib.contextmanager
def _in_order_on(stream: torch.cuda.Stream) -> Iterator[None]:
    """Before a capture begins, torch clears the random state that a replay then sets."""
    home = torch.cuda.current_stream()
    stream.wait_stream(home)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        home.wait_stream(stream)


@functools.cache
def _side_stream(device: int, stream: int) -> tuple[torch.cuda.Stream, torch.cuda.MemPool]:
    """Where the graphs for `stream` are captured: not one of torch's streams, which it lends twice.

    cuBLAS keeps a workspace for it for ever, or until torch.compile frees them all. In a pool of
    its own, that neither pins an arena nor can become another tensor's memory.
    """
    runtime = load_cupy().cuda.runtime
    handle = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
    return torch.cuda.ExternalStream(handle, device), torch.cuda.MemPool()
