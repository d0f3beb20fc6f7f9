"""Writes the CUDA source of one kernel, and packs the numbers that it takes at run time.

The source is the tile's constants, a struct of sizes and strides, and one line for each value.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...runtime.dtypes import C_TYPE
from ..ir.nodes import REDUCERS, Node
from ..ir.pointwise import DEFINED, struct_of
from ..schedule.axes import flattened, volume
from ..schedule.geometry import Geometry
from ..schedule.grouping import Operand
from ..schedule.memory import Buffer, Target
from ..schedule.trace import Value
from .naming import Identifiers, axis_names, axis_set, kernel_name, summary
from .taps import TapLoop, indented

BEFORE, WITHIN, AFTER = range(3)  # The sweep.

_KERNEL = """\
// {summary}
namespace ck {{
using Real = {real};
using Index = {index};
constexpr int INNER_RANK = {ranks[0]}, OUTER_RANK = {ranks[1]}, BLOCK_RANK = {ranks[2]};
constexpr int THREADS_X = {tiling.threads_x}, THREADS_Y = {tiling.threads_y};
constexpr int COLUMNS = {tiling.columns}, ROWS = {tiling.rows}, PACK = {tiling.pack};
constexpr int OVERLAP = {tiling.overlap};
constexpr bool STRIPS = {strips}, WHOLE_STRIPS = {whole_strips};
constexpr bool REUSES_SHARED = {reuses_shared};
}}
#include "pointwise.cuh"
#include "reductions/access.cuh"
{includes}{defined}using namespace ck;

// Each read and write lists the axes along which its tensor varies. The inner axes make up the
// tile's x and the outer ones its y, fastest first; ALL_X is all the inner ones, at one stride.
enum : Axes {{ {axes} }};

struct alignas(8) Numbers {{
{fields}
}};

extern "C" __global__ void {cluster}__launch_bounds__(THREADS, {occupancy}) {name}(
{parameters}) {{
  const Tile tile(n.space);
{body}
}}
"""


class Generated(NamedTuple):
    """A kernel's source, the buffers that it takes, and its last argument."""

    name: str
    summary: str
    text: str
    buffers: list[Buffer]
    numbers: np.void


def generate(
    geometry: Geometry,
    roles: Mapping[Node, str],
    counters: list[Buffer],
    backwards: bool,
    homes: Mapping[Buffer, Buffer],
) -> Generated:
    """An output in `homes` lies in that input. The two share a pointer, as `__restrict__` needs."""
    return _Writer(geometry, roles, homes).finish(counters, backwards)


class _Writer:
    def __init__(
        self, geometry: Geometry, roles: Mapping[Node, str], homes: Mapping[Buffer, Buffer]
    ) -> None:
        self.geometry = geometry
        self.roles = roles
        self.homes = homes
        self.grouping = geometry.grouping
        self.trace = geometry.grouping.trace
        self.identifiers = Identifiers()
        self.names: dict[Value, str] = {}
        # What each buffer holds. A write goes by the name that its buffer was read under, if any.
        self.contents = {t.buffer: self._role(t.node, t.partial) for t in self.trace.targets}
        for value in reversed(self.trace.values):
            if value.kind == "read":
                self.contents[value.read.buffer] = self._role(value.node, _is_state(value))
        self.pointers: dict[Buffer, str] = {}
        self.scalars: dict[Node, str] = {}
        self.indices: dict[str, list[int]] = {}
        self.stage_of: dict[Value, int] = {}
        self.lines: tuple[list[str], ...] = ([], [], [])
        self.in_window: dict[Value, list[str]] = {}
        # Each axis inside a window, with the pool whose loop it belongs to.
        self.pool_of = {
            axis: value
            for value in self.trace.values
            if value.kind == "pool"
            for axis in value.pool.inside
        }

    def finish(self, counters: list[Buffer], backwards: bool) -> Generated:
        self.contents |= dict.fromkeys(counters, "counter")
        # Large loads come first, so that they are all in flight before the first barrier.
        large = self.grouping.large(self.grouping.reads.values())
        early = [v for v, o in self.grouping.reads.items() if o in large]
        early.sort(key=lambda value: self.geometry.turn_run(self.grouping.reads[value]))
        for value in dict.fromkeys([*early, *self.trace.values]):
            self._define(value)
        for target, result in zip(self.trace.targets, self.trace.results, strict=True):
            self._write(target, result)
        self.lines[AFTER].extend(f"count_launch({self._pointer(counter)});" for counter in counters)

        written = {*counters, *(self.homes.get(t.buffer, t.buffer) for t in self.trace.targets)}
        parameters = [
            f"{'' if buffer in written else 'const '}{C_TYPE[buffer.dtype]}* __restrict__ {name}"
            for buffer, name in self.pointers.items()
        ]
        fields = [f"double {name};" for name in self.scalars.values()] + ["Space space;"]
        fields += [
            f"{'Index' if len(numbers) == 1 else 'Strides'} {name};"
            for name, numbers in self.indices.items()
        ]
        name, ops = kernel_name(self.geometry, self.roles), summary(self.geometry)
        axes = axis_names(self.geometry)[:-2]
        cluster = self.geometry.cluster
        text = _KERNEL.format(
            name=name,
            summary=ops,
            defined=self._definitions(),
            axes=", ".join(f"{axis} = {1 << bit}" for bit, axis in enumerate(axes)),
            real="float" if self.geometry.real_size == 4 else "double",
            index="int" if self.geometry.index_size == 4 else "long long",
            ranks=self.geometry.ranks,
            tiling=self.geometry.tiling,
            strips=str(self.geometry.tiling.strips).lower(),
            whole_strips=str(self.geometry.has_whole_strips).lower(),
            reuses_shared=str(self.geometry.reuses_shared).lower(),
            includes="".join(f'#include "reductions/{name}.cuh"\n' for name in self._headers()),
            cluster=f"__cluster_dims__({cluster}) " if cluster > 1 else "",
            occupancy=self.geometry.occupancy,
            fields="\n".join(indented(fields)),
            parameters=",\n".join(indented(indented([*parameters, "const Numbers n"]))),
            body="\n".join(indented(self._body())),
        )
        return Generated(name, ops, text, list(self.pointers), self._numbers(backwards))

    def _headers(self) -> list[str]:
        """Only those that the kernel uses, since each takes the compiler a while to read."""
        values = self.trace.values
        operands = [*self.grouping.reads.values(), *self.geometry.writes.values()]
        is_used = {
            "reduce": any(v.node.op == "reduce" or v.kind in ("reduce", "merge") for v in values),
            "cluster": self.geometry.cluster > 1,
            "transpose": any(map(self.geometry.turn_run, operands)),
            "window": any(value.kind == "pool" for value in values),
            "resample": any(value.node.op == "resample" for value in values),
        }
        return [name for name in is_used if is_used[name]]

    def _definitions(self) -> str:
        """The source of the users' functions that the kernel calls."""
        nodes = [value.node for value in self.trace.values]
        functions = [node.function for node in nodes if node.op == "pointwise"]
        functions += [node.derivative.function for node in nodes if node.op == "grad"]
        sources = dict.fromkeys(DEFINED[name].source for name in functions if name in DEFINED)
        return "".join(['#include "defined.cuh"\n', *sources]) if sources else ""

    def _body(self) -> list[str]:
        before, within, after = self.lines
        if self.grouping.swept is None:
            return before + after
        loop = (
            f"for (Sweep<{'XY'[self.grouping.swept]}> step(tile); step.more(); step.advance()) {{"
        )
        return [*before, loop, *indented(within), "}", *after]

    def _stage(self, value: Value) -> int:
        if self.grouping.swept is None:
            return BEFORE
        if value.axes.intersection(self.geometry.groups[self.grouping.swept]):
            return WITHIN
        if value in self.grouping.reductions and not self.geometry.is_resident(value):
            return AFTER
        return max((self.stage_of[arg] for arg in value.args), default=BEFORE)

    def _define(self, value: Value) -> None:
        self.stage_of[value] = stage = self._stage(value)
        if value.node.op in ("constant", "scalar") and value.kind == "compute":
            self.names[value] = f"number({self._number(value.node)})"
            return
        self.names[value] = name = self.identifiers.new(self._wanted_name(value))
        place = "step" if stage == WITHIN else "tile"
        lines = self.lines[stage]
        if around := self._pool_around(value):
            place, lines = self._tap_of(around), self.in_window.setdefault(around, [])
        if value.kind == "pool":
            tap = self._tap_of(value)
            body = [
                *self.in_window.get(value, []),
                f"{name}.take({tap}, {self._arguments(value)});",
            ]
            loop = TapLoop(self.geometry, value, name, place, tap, self._index, self._number)
            lines.extend(loop.lines(body))
        elif value.kind not in ("reduce", "merge"):
            lines.append(f"const auto {name} = {self._expression(value, place)};")
        else:
            reduction = f"Reduction<{_reducer(value.node)}, {'XY'[self.geometry.along(value)]}>"
            if self.geometry.is_resident(value):
                state = f"{reduction}({place}, {self._arguments(value)})"
                if self.geometry.cluster > 1:
                    state = f"merge_cluster<{self.geometry.cluster}>({state})"
                lines.append(f"const auto {name} = {state};")
            else:
                take = "take" if value.kind == "reduce" else "take_states"
                self.lines[BEFORE].append(f"{reduction} {name};")
                self.lines[WITHIN].append(f"{name}.{take}(step, {self._arguments(value)});")
                self.lines[AFTER].append(f"{name}.merge_threads();")

    def _pool_around(self, value: Value) -> Value | None:
        """The innermost pool in whose loop a value is computed."""
        pools = [self.pool_of[axis] for axis in flattened(value.placement) if axis in self.pool_of]
        return min(pools, key=self.trace.values.index, default=None)

    def _tap_of(self, pool: Value) -> str:
        return "inner_tap" if self._pool_around(pool) else "tap"

    def _wanted_name(self, value: Value) -> str:
        if value.kind == "pool":
            return f"{value.node.op.removesuffix('_winner')}_state"
        if value.kind in ("reduce", "merge"):
            return f"{self._role(value.node, is_state=True)}_state"
        if _is_state(value):
            return f"{self._role(value.node, is_state=True)}_word"
        return self.roles[value.node]

    def _role(self, node: Node, is_state: bool) -> str:
        """A state serves all the results of its reducer."""
        return node.reduction.reducer if is_state else self.roles[node]

    def _arguments(self, value: Value) -> str:
        return ", ".join(self.names[arg] for arg in value.args)

    def _expression(self, value: Value, place: str) -> str:
        node, arguments = value.node, self._arguments(value)
        if value in self.grouping.reads:
            return self._read(self.grouping.reads[value], place)
        if value.kind == "result":
            if node.op == "reduce":
                return f"{arguments}.result<{_finisher(node)}>()"
            return f"{arguments}.{'winner' if node.op == 'max_pool_winner' else 'value'}"
        match node.op:
            case "pointwise":
                return f"map<op::{struct_of(node.function)}>({arguments})"
            case "grad":
                function, operand = node.derivative
                return f"map<op::Grad<op::{struct_of(function)}, {operand}>>({arguments})"
            case "cast":
                return f"map<op::RoundTo<{C_TYPE[node.dtype]}>>({arguments})"
            case "reduce":
                return f"map<Alone<{_reducer(node)}, {_finisher(node)}>>({arguments})"
            case "expand":
                return arguments
        raise NotImplementedError(f"no CUDA source for {node}")

    def _read(self, operand: Operand, place: str) -> str:
        axes, strides = self._axes(operand), self._strides(operand)
        if operand.buffer is None:
            return f"position<{axes}>({place}, {strides})"
        address = self._address(operand.buffer, operand.word, operand.start)
        arguments = f"{place}, {address}, {strides}"
        if run := self.geometry.turn_run(operand):
            return f"read_transposed<{axes}, {run}>({arguments})"
        for (dim, period, shift, distance), index in operand.jumps.items():
            field = self._index(f"{self._pointer(operand.buffer)}_jump{dim}", [distance])
            jump = f"Jump<{self._axes(index)}, {period}, {shift}>"
            arguments += f", {jump}{{{self._strides(index)}, {field}}}"
        if operand.steps and self.geometry.strides(operand)[0] == 1:
            axes += " | UNIT_STRIDE"
        return f"read<{axes}, {self.geometry.access(operand)}>({arguments})"

    def _write(self, target: Target, result: Value) -> None:
        operand, stage = self.geometry.writes[target], self.stage_of[result]
        sources = [self.names[result]]
        if target.partial:
            words = range(REDUCERS[target.node.reduction.reducer].state_size)
            sources = [f"{sources[0]}.result<Word<{word}>>()" for word in words]
        axes, strides = self._axes(operand), self._strides(operand)
        run = self.geometry.turn_run(operand)
        call = (
            f"write_transposed<{axes}, {run}>"
            if run
            else f"write<{axes}, {self.geometry.access(operand)}>"
        )
        for word, source in enumerate(sources):
            place = "step" if stage == WITHIN else "tile"
            address = self._address(target.buffer, word, target.start)
            self.lines[stage].append(f"{call}({place}, {address}, {strides}, {source});")

    def _number(self, node: Node) -> str:
        if node.op == "scalar":
            return "n." + self.scalars.setdefault(node, f"scalar{len(self.scalars)}")
        if math.isfinite(node.number):
            return repr(node.number)
        if math.isnan(node.number):
            return "quiet_nan<Real>()"
        return f"{'-' * (node.number < 0)}infinity<Real>()"

    def _pointer(self, buffer: Buffer) -> str:
        buffer = self.homes.get(buffer, buffer)
        if buffer not in self.pointers:
            self.pointers[buffer] = self.identifiers.new(f"{buffer.role}_{self.contents[buffer]}")
        return self.pointers[buffer]

    def _address(self, buffer: Buffer, word: int, start: int) -> str:
        pointer = self._pointer(buffer)
        if start:
            return f"{pointer} + {self._index(f'{pointer}_start', [start])}"
        if word == 0:
            return pointer
        assert buffer.strides is not None
        return f"{pointer} + {word} * {self._index(f'{pointer}_word', [buffer.strides[1]])}"

    def _index(self, name: str, numbers: list[int]) -> str:
        while self.indices.get(name, numbers) != numbers:
            name += "_again"
        self.indices[name] = numbers
        return f"n.{name}"

    def _strides(self, operand: Operand) -> str:
        name = self._pointer(operand.buffer) if operand.buffer else "position"
        return self._index(name, self.geometry.strides(operand))

    def _axes(self, operand: Operand) -> str:
        strides = self.geometry.strides(operand)
        return axis_set(self.geometry, (i for i, stride in enumerate(strides) if stride))

    def _numbers(self, backwards: bool) -> np.void:
        """The bytes of `struct Numbers`."""
        geometry = self.geometry
        bits = 8 * geometry.index_size
        sizes = [*(volume(run) for run in geometry.axes), *geometry.tiles, geometry.strips]
        integers = [number for size in sizes for number in _divisor(size, bits)]
        integers += [*geometry.extents, geometry.sweep, int(backwards)]
        integers += [number for numbers in self.indices.values() for number in numbers]
        layout = f"={len(self.scalars)}d{len(integers)}{'I' if bits == 32 else 'Q'}"
        unsigned = (number % 2**bits for number in integers)  # A jump may be negative.
        packed = struct.pack(layout, *(node.number for node in self.scalars), *unsigned)
        words = math.ceil(len(packed) / 8)
        record = np.frombuffer(packed.ljust(8 * words, b"\0"), [("words", np.uint64, (words,))])
        result: np.void = record.copy()[0]
        return result


def _divisor(size: int, bits: int) -> tuple[int, int, int]:
    """The fields of tile.cuh's Divisor."""
    shift = (size - 1).bit_length()
    return size, (2**bits * (2**shift - size)) // size + 1, shift


def _is_state(value: Value) -> bool:
    return value.kind == "read" and value.read.word is not None


def _reducer(node: Node) -> str:
    return f"reducer::{REDUCERS[node.reduction.reducer].struct}"


def _finisher(node: Node) -> str:
    return f"{_reducer(node)}::{node.reduction.result.title()}"
