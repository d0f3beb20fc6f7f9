"""Repeats an op's launches for tensors that are like the ones they were planned and checked with.

At small sizes a call's time goes to reading tensor attributes and to allocating. Here one call of
torch.compile's C++ guard compares the type, dtype, device, shape, strides and dispatch state of all
inputs, and its allocator makes the outputs. Only addresses differ between replays: nothing that
depends on a tensor's values is kept.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from bridge import internals
from bridge import tensors as library
from bridge.modes import Issued, observers, state
from cupy_kernels.runtime.arguments import extents
from cupy_kernels.runtime.build import Build
from cupy_kernels.runtime.device import CPU
from cupy_kernels.runtime.geometry import Triple
from cupy_kernels.runtime.kernel import Kernel, edits
from cupy_kernels.runtime.signature import POINTER, VIEW

from .recording import Recording

# Plans may depend on whether an address suits a 128-bit access.
_ALIGNMENT = 16
_misalignment = _ALIGNMENT.__rmod__
_MOST_KEYS = 256
_MOST_PER_KEY = 8

Results = Sequence[Tensor | None]


class Likeness:
    """All that a plan may depend on: the tensors' kinds, alignment and overlaps, and the card."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.same_kinds = internals.tensor_guard(tensors)
        self.card = state.card
        spans = list(map(library.addresses, tensors))
        self.misalignments = [span.start % _ALIGNMENT for span in spans]
        self.distances = [
            (i, j, a.start - b.start)
            for (i, a), (j, b) in itertools.combinations(enumerate(spans), 2)
            if a.start in b or b.start in a
        ]

    def addresses(self, tensors: Sequence[Tensor]) -> list[int] | None:
        """Return where the tensors start, if nothing else about them has changed."""
        if len(tensors) != len(self.misalignments) or not self.same_kinds(*tensors):
            return None
        starts = list(map(Tensor.data_ptr, tensors))
        if list(map(_misalignment, starts)) != self.misalignments:
            return None
        if self.card != state.card:
            return None
        for i, j, distance in self.distances:
            if starts[i] - starts[j] != distance:
                return None
        return starts


class _RecordedLaunch(NamedTuple):
    kernel: Kernel  # Only a kernel that is alive counts its edits.
    build: Build
    grid: Triple
    block: Triple
    shared_mem: int
    values: Sequence[Any]
    # For each tensor argument: its place among the values, its source, and the bytes into that.
    slots: list[tuple[int, int, int]]
    extents: list[tuple[int, int, str]]


class Replay:
    """Checked launches, with each tensor replaced by a place in an input or an allocation."""

    def __init__(self, inputs: Sequence[Tensor], recording: Recording, results: Results) -> None:
        """Raise ``ValueError`` unless allocations and launches were all that happened."""
        new = recording.allocations
        spans = list(map(library.addresses, (*inputs, *new)))
        if recording.computed or not all(spans):
            raise ValueError("torch did some of the work, or a tensor is empty")
        if any(tensor.device != inputs[0].device for tensor in (*inputs, *new)):
            raise ValueError("the tensors are on several devices")
        self.device, self.edits = inputs[0].get_device(), edits[0]
        self.allocate = internals.strided_allocator(inputs[0].device)
        self.layouts = [(tuple(tensor.shape), tensor.stride(), tensor.dtype) for tensor in new]
        written: set[int] = set()
        self.launches = [_recorded(issued, spans, written) for issued in recording.launches]
        self.written = [index for index in written if index < len(inputs)]
        self.results = [_result(result, (*inputs, *new), spans) for result in results]
        homes = [at for at, _ in self.results if at is not None]
        if any(at < len(inputs) and at not in written for at in homes):
            raise ValueError("a result is an input")
        for place, (at, view) in enumerate(self.results):
            # A dispatch mode sees an allocation, and whoever asked for it gets an alias.
            if at and at >= len(inputs) and view is Tensor.detach and homes.count(at) == 1:
                self.results[place] = at, None

    def __call__(self, inputs: Sequence[Tensor], starts: list[int]) -> Results | None:
        """Run on the inputs at these addresses. ``None`` leaves the call to the checked path."""
        device = self.device
        if 0 in starts or (device != CPU and device != internals.current_device()):
            return None
        new = list(itertools.starmap(self.allocate, self.layouts))
        starts += map(Tensor.data_ptr, new)
        stream = 0 if device == CPU else internals.current_stream(device)
        for _, build, grid, block, shared_mem, recorded, slots, reaches in self.launches:
            values = list(recorded)
            for position, source, offset in slots:
                values[position] = starts[source] + offset
            if device == CPU:
                moved = zip(slots, reaches, strict=True)
                buffers = [(values[slot[0]], *reach[1:]) for slot, reach in moved]
                build.emulate(grid, block, values, shared_mem, buffers)
            else:
                build.launch(device, stream, grid, block, values, shared_mem)
        if self.written:
            internals.increment_version([inputs[index] for index in self.written])
        new[:0] = inputs
        return tuple(
            [
                None if index is None else view(new[index]) if view else new[index]
                for index, view in self.results
            ]
        )


class Replays(dict[Hashable, list[tuple[Likeness, Replay | None]]]):
    """An op's replays, under keys that tell most of them apart. ``None`` marks a refusal."""

    def knows(self, key: Hashable, inputs: Sequence[Tensor]) -> bool:
        """Tell whether tensors of these kinds have passed the checks before."""
        for likeness, _ in self.get(key, ()):  # `any` takes twice as long.
            if len(inputs) == len(likeness.misalignments) and likeness.same_kinds(*inputs):
                return True
        return False

    def repeat(self, key: Hashable, inputs: Sequence[Tensor]) -> Results | None:
        """Return the results of a replay, if one fits."""
        if not is_watched():
            for likeness, replay in self.get(key, ()):
                if replay and (starts := likeness.addresses(inputs)):
                    if replay.edits == edits[0]:
                        return replay(inputs, starts)
                    self[key] = []
        return None

    def run(
        self, key: Hashable, inputs: Sequence[Tensor], function: Callable[..., Results], *args: Any
    ) -> Any:
        """Return ``function(*args)``, which depends on nothing but ``key`` and ``inputs``.

        A key's second call is recorded, so that one-off sizes cost little.
        """
        if (results := self.repeat(key, inputs)) is not None:
            return results
        if is_watched():
            return function(*args)
        known = self.get(key)
        if known is None:
            if len(self) >= _MOST_KEYS:
                self.clear()
            self[key] = []
            return function(*args)
        if (
            len(known) >= _MOST_PER_KEY
            or any(likeness.addresses(inputs) for likeness, _ in known)
            or not all(type(tensor) in library.PLAIN for tensor in inputs)
        ):
            return function(*args)
        with Recording() as recording:
            results = function(*args)
        try:
            replay = Replay(inputs, recording, results)
        except ValueError:
            replay = None
        known.append((Likeness(inputs), replay))
        return results


def is_watched() -> bool:
    """Observers must see each launch, and a dispatch mode each allocation."""
    return bool(observers or internals.dispatch_modes())


def _locate(address: int, spans: Sequence[range]) -> tuple[int, int]:
    """Any span that holds the address will do, since overlapping inputs keep their distance."""
    for index, span in enumerate(spans):
        if address in span:
            return index, address - span.start
    raise ValueError("a tensor is neither an input nor newly allocated")


def _recorded(issued: Issued, spans: Sequence[range], written: set[int]) -> _RecordedLaunch:
    """Also adds the tensors that the launch writes to ``written``."""
    build, slots, position = issued.kernel.build, [], 0
    for parameter, arg in zip(build.signature.parameters, issued.args, strict=True):
        if parameter.kind in (POINTER, VIEW) and arg is not None:
            source, offset = _locate(issued.values[position], spans)
            if not parameter.const:
                written.add(source)
            slots.append((position, source, offset))
        position += 1 + 2 * parameter.rank if parameter.kind == VIEW else 1
    reaches = extents(build.signature, issued.args, library)
    kernel, grid, block, shared_mem, values, _ = issued
    return _RecordedLaunch(kernel, build, grid, block, shared_mem, values, slots, reaches)


def _result(
    result: Tensor | None, tensors: Sequence[Tensor], spans: Sequence[range]
) -> tuple[int | None, Callable[[Tensor], Tensor] | None]:
    """Return which tensor holds ``result``, and how to view it there unless it is that tensor."""
    if result is None:
        return None, None
    if type(result) is not Tensor:
        raise ValueError("a result is a tensor subclass")
    index, offset = _locate(result.data_ptr(), spans)
    home, view = tensors[index], (result.shape, result.stride())
    if result.dtype != home.dtype:
        raise ValueError("a result reinterprets its memory")
    if (*view, offset) == (home.shape, home.stride(), 0):
        return index, None if result is home else Tensor.detach
    start = offset // home.itemsize
    return index, lambda tensor: tensor.as_strided(*view, tensor.storage_offset() + start)
