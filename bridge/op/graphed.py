"""Replays a function's repeated calls as CUDA graphs, where that pays and nobody could tell."""

import itertools
import operator
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from bridge import internals
from bridge.tensors import PLAIN
from cupy_kernels.runtime.arguments import overlaps
from cupy_kernels.runtime.kernel import edits

from .arena import Arena, retire_all
from .cuda_graph import CudaGraph, Roles, is_snapshot
from .graph_call import RETAINED, replay
from .replay import is_watched
from .survey import Survey, storage_of

# Kinds of call that are counted, that have a graph, and the calls after which one may lose it.
_MOST_CASES, _MOST_CAPTURED, _IDLE_CALLS = 256, 16, 1024
# Graphs of one kind of call, for forwards whose backward has not run yet.
_MOST_AT_ONCE = 4
_NUMBERS = (int, float, bool, type(None), torch.Size)


class _Case:
    """One kind of call: the first runs as usual, the second is surveyed, the third is captured."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.fits, self.edits = internals.tensor_guard(tensors), edits[0]
        self.calls, self.due, self.patience, self.last_used = 0, 3, 1, 0
        self.obstacle, self.awaits_backward = "", False
        self.roles: Roles | None = None
        self.written: list[int] = []
        self.written_storages: set[int] = set()
        self.graphs: list[CudaGraph] = []
        self.addresses: list[int] = []

    def leave(self, arena: Arena) -> None:
        self.graphs = [graph for graph in self.graphs if graph.arena is not arena]

    def give_up(self, obstacle: str) -> None:
        self.obstacle, self.graphs = obstacle, []

    def postpone(self) -> None:
        """Each capture that comes to nothing doubles the wait for the next."""
        self.due, self.patience = self.calls + self.patience + 1, 2 * self.patience


class Graphed:
    """`function` of tensors and numbers, which gives a sequence of tensors.

    Its results are one autograd node's: none may lie on the way to another, or be left out of a
    backward pass unless the others' gradients reach all that it depends on.

    Args:
        steady: for each input, whether it usually stays at one address, as a parameter does.
        aside: the results that usually get no gradient.
        obstacle: why it must not replay, if the caller knows a reason.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Any]],
        steady: Sequence[bool],
        aside: Collection[int] = (),
        obstacle: str = "",
    ) -> None:
        self._function, self._steady, self._aside = function, steady, aside
        self._obstacle, self._calls = obstacle, 0
        self._is_tensor: list[bool] = []
        self._cases: dict[Hashable, _Case] = {}
        self._arenas: weakref.WeakSet[Arena] = weakref.WeakSet()
        # An arena is as large as its largest tenant needed, so it goes when any of them does.
        weakref.finalize(self, _retire, self._arenas).atexit = False

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        if not self._is_tensor:
            self._meet(inputs)
        if self._obstacle or _must_run(self._device):
            return self._function(*inputs)
        tensors, case = self._case_of(inputs)
        self._calls += 1
        case.calls, case.last_used = case.calls + 1, self._calls
        if case.obstacle:
            return self._ordinary(inputs)
        addresses = list(map(Tensor.data_ptr, tensors))
        earlier, case.addresses = case.addresses, addresses
        if graphs := case.graphs:
            for index in graphs[0].roles.copied:
                earlier[index] = addresses[index]
            if addresses != earlier or _is_aliased(case, graphs[0].roles.copied, tensors):
                case.graphs = []
                case.postpone()
        graph = next((graph for graph in case.graphs if graph.arena.lock.acquire(False)), None)
        if graph is None and case.roles and case.calls >= case.due and not case.awaits_backward:
            graph = self._capture(case, inputs, tensors, earlier)
        if graph is not None:
            return replay(graph, tensors, self._bound(inputs), case.give_up)
        surveys = case.roles is None and case.calls > 1
        results = self._survey(case, inputs, tensors) if surveys else self._ordinary(inputs)
        if case.calls == 1 or case.awaits_backward:
            _watch_backward(case, results, self._aside)
        return results

    def examine(self, *inputs: Any) -> tuple[Sequence[Any], str]:
        """The results by the ordinary path, and why such calls do not replay; empty if they do."""
        if not self._is_tensor:
            self._meet(inputs)
        if self._obstacle:
            return self._function(*inputs), self._obstacle
        tensors, known = self._case_of(inputs)
        case = _Case(tensors)
        return self._survey(case, inputs, tensors), known.obstacle or case.obstacle

    def _meet(self, inputs: Sequence[Any]) -> None:
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        if not tensors or not all(t.is_cuda and t.device == tensors[0].device for t in tensors):
            self._obstacle = self._obstacle or "their tensors are not all on one GPU"
        elif not all(type(v) in _NUMBERS or _is_plain(v) for v in inputs):
            self._obstacle = self._obstacle or "they take more than plain tensors and numbers"
        else:
            self._device = tensors[0].get_device()
        is_tensor = [isinstance(value, Tensor) for value in inputs]
        self._is_number = [not flag for flag in is_tensor]
        self._is_given = [
            flag and not steady for flag, steady in zip(is_tensor, self._steady, strict=True)
        ]
        self._is_tensor = is_tensor or [False]

    def _case_of(self, inputs: Sequence[Any]) -> tuple[list[Tensor], _Case]:
        tensors = list(itertools.compress(inputs, self._is_tensor))
        key = (
            internals.settings(),
            internals.current_stream(self._device),
            *itertools.compress(inputs, self._is_number),
            *[(t.shape, t.stride()) for t in itertools.compress(inputs, self._is_given)],
        )
        case = self._cases.get(key)
        if case is None or case.edits != edits[0] or not case.fits(*tensors):
            if len(self._cases) >= _MOST_CASES:
                self._cases = {key: old for key, old in list(self._cases.items()) if old.graphs}
            case = self._cases[key] = _Case(tensors)
        return tensors, case

    def _bound(self, inputs: Sequence[Any]) -> Callable[..., Sequence[Tensor]]:
        """The function of the tensors alone."""
        function, is_tensor = self._function, self._is_tensor
        numbers = list(itertools.compress(inputs, self._is_number))

        def of_tensors(*tensors: Tensor) -> Sequence[Tensor]:
            sources = iter(numbers), iter(tensors)
            return function(*[next(sources[flag]) for flag in is_tensor])

        return of_tensors

    def _ordinary(self, inputs: Sequence[Any]) -> Sequence[Any]:
        try:
            return self._function(*inputs)
        except torch.OutOfMemoryError:
            retire_all()  # The next try has their memory too.
            raise

    def _survey(self, case: _Case, inputs: Sequence[Any], tensors: list[Tensor]) -> Sequence[Any]:
        settings, versions = internals.settings(), list(map(_version, tensors))
        with Survey(tensors[0].device) as survey:
            results = self._ordinary(inputs)
        given = list(itertools.compress(self._is_given, self._is_tensor))
        copied = [index for index, is_given in enumerate(given) if is_given]
        changed = [i for i, tensor in enumerate(tensors) if _version(tensor) != versions[i]]
        case.written = [
            i for i, tensor in enumerate(tensors) if storage_of(tensor) in survey.written
        ]
        case.roles = Roles(copied, changed, self._aside, survey.draws)
        if internals.settings() != settings:
            case.obstacle = "they start or end a `with` block"
        else:
            case.obstacle = (
                survey.obstacle
                or _obstacle(tensors, results, copied, case.written)
                or survey.cost([*(tensors[index] for index in copied), *results])
            )
        return results

    def _capture(
        self, case: _Case, inputs: Sequence[Any], tensors: list[Tensor], earlier: list[int]
    ) -> CudaGraph | None:
        """A new graph, with its arena locked; or None."""
        assert case.roles
        captured = [other for other in list(self._cases.values()) if other.graphs]
        if len(case.graphs) >= _MOST_AT_ONCE:
            return None
        if len(captured) >= _MOST_CAPTURED and not case.graphs:
            idle = min(captured, key=operator.attrgetter("last_used"))
            if self._calls - idle.last_used < _IDLE_CALLS:
                return None
            idle.graphs = []
        moved = [i for i, address in enumerate(case.addresses) if address != earlier[i]]
        roles = case.graphs[0].roles if case.graphs else case.roles
        roles = roles._replace(copied=sorted({*roles.copied, *moved}))
        case.written_storages = {storage_of(tensors[index]) for index in case.written}
        if _is_aliased(case, roles.copied, tensors):
            case.postpone()
            return None
        arena = Arena.take(self._device, internals.current_stream(self._device))
        try:
            graph = CudaGraph(self._bound(inputs), tensors, roles, arena)
        except BaseException as error:
            arena.retire()
            if not isinstance(error, Exception):
                raise
            cause = str(error).partition("\n")[0].partition(". ")[0]
            case.obstacle = f"their capture failed ({cause})"
            return None
        case.graphs = [*case.graphs, graph]
        arena.tenants.add(case)
        self._arenas.add(arena)
        return graph


def _retire(arenas: "weakref.WeakSet[Arena]") -> None:
    for arena in list(arenas):
        arena.retire()


def _must_run(device: int) -> bool:
    """Whether something now needs to see each op, or each tensor that is saved.

    Within a backward pass, a checkpoint is running the call again in order to save memory.
    """
    return (
        is_watched()
        or internals.needs_formula()
        or internals.saved_tensor_hooks() is not None
        or internals.in_backward()
        or torch.is_anomaly_enabled()
        or internals.current_device() != device
        or torch.cuda.is_current_stream_capturing()
    )


def _is_plain(value: Any) -> bool:
    is_dense = type(value) in PLAIN and value.layout is torch.strided and not value.is_nested
    return is_dense and not (value.is_quantized or value.is_conj() or value.is_neg())


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _obstacle(
    tensors: Sequence[Tensor], results: Sequence[Any], copied: Sequence[int], written: Sequence[int]
) -> str:
    """What the copies in and out of an arena would change."""
    if not all(map(_is_plain, results)):
        return "they give more than plain tensors"
    if not set(written).isdisjoint(copied):
        return "they write to an argument"
    storages = [storage_of(result) for result in results]
    if len(set(storages).difference(map(storage_of, tensors))) < len(results):
        return "a result is empty, or shares its memory with an input or another result"
    if any(overlaps(result.shape, result.stride()) for result in results):
        return "a result is expanded"
    if any(result.requires_grad for result in results):
        if any(tensor.is_inference() for i, tensor in enumerate(tensors) if i not in copied):
            return "they train with an inference tensor"
        if not all(is_snapshot(tensors[index]) for index in written):
            return "they write to a weight or a large buffer while they train"
    return ""


def _is_aliased(case: _Case, copied: Sequence[int], tensors: Sequence[Tensor]) -> bool:
    """Whether an input that is copied in lies in a buffer that the call writes."""
    return any(storage_of(tensors[index]) in case.written_storages for index in copied)


def _watch_backward(case: _Case, results: Sequence[Any], aside: Collection[int]) -> None:
    """A backward pass must have run before one is captured: it picks algorithms and compiles."""

    def note(grads: Any) -> None:
        case.awaits_backward = False
        if internals.keeps_graph():
            case.give_up(RETAINED)

    for place, result in enumerate(results):
        if place not in aside and isinstance(result, Tensor) and result.grad_fn is not None:
            case.awaits_backward = True
            result.grad_fn.register_prehook(note)
