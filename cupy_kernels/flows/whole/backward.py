"""Writes the program of a flow's backward kernel, and lists the patches of its weights."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .description import ZERO, Activation, Gate, Indices, Value, operands
from .forward import LayerWriter, start
from .instructions import NONE, Code, Opcode, scattered, span
from .layout import FlowLayout

PATCH = 32


class Backward(NamedTuple):
    """Code, its columns, those of its tape, and the ``patches`` and ``places`` of weights.cu."""

    code: Code
    columns: int
    tape_columns: int
    patches: NDArray[np.int32]
    places: NDArray[np.int32]


class _BackwardWriter(LayerWriter):
    """A layer's part of the tape has its values, their gradients, and those of its parameters."""

    def write(self, checkpoint: int, tape: int, room: int) -> None:
        network, first, mirror = self.network, self.layout.first_value, self.layout.mirror
        self._recompute(checkpoint)
        self.save(first, network.width, tape)
        for step in reversed(range(network.steps)):
            for chunk in network.chunks(step, room):
                self._chunk_back(chunk, step, tape + 2 * network.width)
            for value, units, _ in reversed(list(network.made_in(step))):
                self._hidden_back(value, units, step)
        for value in network.inputs:
            sources = self.layout.sources(self.placed, value)[: network.done(value, 0)]
            out, count = self.column(value), len(sources)
            reads, writes = span(mirror + out, count), scattered(mirror + sources)
            table = self.assembler.table(sources.tolist())
            self.assembler.add(Opcode.SCATTER, reads, writes, count=count, out=out, table=table)
        self.save(mirror + first, network.width, tape + network.width)

    def matrices(self, tape: int) -> list[tuple[int, int, Indices]]:
        """For each product, its gradients and its inputs on the tape, and its weights and bias."""
        column, grads = self.network.column, tape + self.network.width
        found = [
            (grads + column[value], tape + column[node.linear.input], np.c_[self.products[value]])
            for value, node in self.network.nodes.items()
            if node
        ]
        parameters, no_bias = grads + self.network.width, np.full_like(self.biases, ZERO)
        for index, (source, weight) in enumerate(self.terms):
            places = np.c_[weight, no_bias if index else self.biases]
            found.append((parameters, tape + column[source], places))
        return found if self.terms else [*found, (parameters, tape, self.biases[:, None])]

    def _recompute(self, checkpoint: int) -> None:
        """The features after the layer are known too, so nothing has to be solved for again."""
        network, dim = self.network, self.layout.features
        self.assembler.add(Opcode.RESTORE, 0, span(0, dim), count=dim, out=0, table=checkpoint)
        if network.solves:
            after, self.columns = span(self.scratch, dim), self.scratch + dim
            fields = {"count": dim, "out": self.scratch, "table": checkpoint + dim}
            self.assembler.add(Opcode.RESTORE, 0, after, **fields)
        grads = self.layout.mirror + self.layout.first_value
        self.assembler.add(
            Opcode.CLEAR, 0, span(grads, network.width), count=network.width, out=grads
        )
        for value in network.inputs:
            sources = self.layout.sources(self.placed, value)
            sources[network.done(value, 0) :] += self.scratch
            self.gather(value, sources)
        self.hidden(None)

    def _chunk_back(self, chunk: slice, step: int, tape: int) -> None:
        rows, mirror = self.parameters(chunk, step), self.layout.mirror
        features, echoes = self.targets[chunk].T
        count = rows.stop - rows.start
        reads = scattered([*features, *(mirror + echoes[echoes != NONE])])
        writes = scattered(mirror + features) | span(self.scratch, count)
        self.transform(Opcode.TRANSFORM_BACK, chunk, reads, writes)
        for source, weight in self.terms:
            self._product_back(weight[rows], self.scratch, source, step)
        self.save(self.scratch, count, tape + rows.start)

    def _hidden_back(self, value: Value, units: slice, step: int) -> None:
        if node := self.network.nodes[value]:
            grads = self.layout.mirror + self.column(value, units.start)
            self._product_back(self.products[value][0][units], grads, node.linear.input, step)
            if node.addend:
                self._pass(
                    Opcode.PASS_BACK, self.network.slope(node.addend), value, units, node.addend
                )
        elif isinstance(value, Activation):
            self._pass(Opcode.ACTIVATE_BACK, value, value, units, value.input)
        elif isinstance(value, Gate):
            self._pass(Opcode.GATE_BACK, None, value, units, value.input, value.other)
        else:
            for term in operands(value):
                self._pass(Opcode.PASS_BACK, self.network.slope(term), value, units, term)

    def _product_back(self, weight: Indices, grads: int, source: Value, step: int) -> None:
        weight, slope = weight[:, : self.network.done(source, step)].T, self.network.slope(source)
        out, values = (
            self.layout.mirror + self.column(source),
            self.column(source if slope else None),
        )
        self.product(
            Opcode.DENSE_BACK, weight, np.full(len(weight), ZERO), slope, out, grads, values
        )

    def _pass(
        self, op: Opcode, activation: Activation | None, value: Value, units: slice, *to: Value
    ) -> None:
        out, count = self.column(value, units.start), units.stop - units.start
        x, other, *_ = [*(self.column(each, units.start) for each in to), NONE]
        values, mirror = span(x, count) | span(other, count), self.layout.mirror
        reads, writes = values | span(mirror + out, count), values << mirror
        self.pointwise(op, activation, reads, writes, count=count, out=out, in_=x, other=other)


def backward_program(layout: FlowLayout, most_columns: int) -> Backward:
    """Write all layers from the last, within ``most_columns``."""
    assembler, scratch = start(layout), 2 * layout.mirror
    columns, tape = scratch, 0
    patches, places = [], []
    for index, placed in reversed(list(enumerate(layout.placed_layers))):
        writer = _BackwardWriter(assembler, layout, placed, placed.network.column, scratch)
        writer.write(index * layout.features, tape, most_columns - scratch)
        for grads, values, matrix in writer.matrices(tape):
            outputs, inputs = matrix.shape
            for n in range(0, outputs, PATCH):
                for k in range(0, inputs, PATCH):
                    if ((own := matrix[n : n + PATCH, k : k + PATCH]) != ZERO).any():
                        patches.append((grads + n, outputs - n, values + k, inputs - 1 - k))
                        places.append(np.full((PATCH, PATCH), ZERO, np.int32))
                        places[-1][: own.shape[0], : own.shape[1]] = own
        columns = max(columns, writer.columns)
        tape += 2 * placed.network.width + len(writer.biases)
    tables = np.array(patches, np.int32), np.array(places, np.int32)
    return Backward(assembler.finish(), columns, tape, *tables)
