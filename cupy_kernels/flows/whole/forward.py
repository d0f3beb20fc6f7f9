"""Writes the program of a flow's forward kernel."""

from typing import NamedTuple

import numpy as np

from .description import Activation, Gate, Indices, Input, Value, operands
from .instructions import NONE, Assembler, Code, Op, scattered, span
from .layout import Layout, Stage


class Program(NamedTuple):
    """Code, and how many columns it uses."""

    code: Code
    columns: int


class LayerWriter:
    """Writes the instructions of one layer. Its targets' parameters go to column ``scratch``."""

    def __init__(self, assembler: Assembler, layout: Layout, stage: Stage, scratch: int) -> None:
        self.assembler, self.layout, self.stage, self.scratch = assembler, layout, stage, scratch
        self.network, self.each = stage.network, stage.network.layer.transform.parameters
        self.terms, self.biases = self.network.head(stage.starts)
        self.products = {
            value: self.network.product(node.linear, stage.starts)
            for value, node in self.network.nodes.items()
            if node
        }
        self.targets = layout.features_and_echoes(stage)
        self.columns = scratch

    def column(self, value: Value | None, first: int = 0) -> int:
        """Where a unit of the value lies."""
        return (
            NONE if value is None else self.layout.first_value + self.network.column[value] + first
        )

    def save(self, first: int, count: int, to: int) -> None:
        self.assembler.add(Op.SAVE, span(first, count), 0, count=count, in_=first, table=to)

    def gather(self, value: Input, sources: Indices) -> None:
        out, count, table = self.column(value), len(sources), self.assembler.table(sources.tolist())
        reads, writes = scattered(sources), span(out, count)
        self.assembler.add(Op.GATHER, reads, writes, count=count, out=out, table=table)

    def hidden(self, step: int | None) -> None:
        """Make the hidden units of one step, or of all."""
        for value, units, last in self.network.made_in(step):
            out, count = self.column(value, units.start), units.stop - units.start
            if node := self.network.nodes[value]:
                weight, bias = self.products[value]
                source = node.linear.input
                weight = weight[units, : self.network.done(source, last)]
                columns = out, self.column(source), self.column(node.addend, units.start)
                self.product(Op.DENSE, weight, bias[units], node.activation, *columns)
                continue
            op = Op.GATE if isinstance(value, Gate) else Op.SUM
            activation = value if isinstance(value, Activation) else None
            x, other, *_ = [*(self.column(each, units.start) for each in operands(value)), NONE]
            reads, writes = span(x, count) | span(other, count), span(out, count)
            fields = {"count": count, "out": out, "in_": x, "other": other}
            self.pointwise(Op.ACTIVATE if activation else op, activation, reads, writes, **fields)

    def parameters(self, chunk: slice, step: int) -> slice:
        """Make the parameters of these sorted targets, and return their rows of the head."""
        rows = slice(chunk.start * self.each, chunk.stop * self.each)
        bias, addend = self.biases[rows], NONE
        self.columns = max(self.columns, self.scratch + len(bias))
        for source, weight in self.terms:
            weight = weight[rows, : self.network.done(source, step)]
            self.product(Op.DENSE, weight, bias, None, self.scratch, self.column(source), addend)
            bias, addend = np.full_like(bias, NONE), self.scratch
        if not self.terms:
            weight = np.empty((len(bias), 0), np.int64)
            self.product(Op.DENSE, weight, bias, None, self.scratch, 0, NONE)
        return rows

    def transform(self, op: Op, chunk: slice, reads: int, writes: int) -> None:
        function, flags, places = self.layout.transform(self.network.layer)
        self.assembler.add(
            op,
            reads | span(self.scratch, (chunk.stop - chunk.start) * self.each),
            writes,
            count=chunk.stop - chunk.start,
            in_=self.scratch,
            function=function,
            flags=flags,
            table=self.assembler.table(self.targets[chunk].ravel().tolist()),
            numbers=self.assembler.numbers(places),
        )

    def pointwise(
        self, op: Op, activation: Activation | None, reads: int, writes: int, **fields: int
    ) -> None:
        function, place = self.layout.activation(activation)
        numbers = self.assembler.numbers([place])
        self.assembler.add(op, reads, writes, function=function, numbers=numbers, **fields)

    def product(
        self,
        op: Op,
        weight: Indices,
        bias: Indices,
        activation: Activation | None,
        out: int,
        source: int,
        other: int,
    ) -> None:
        count, depth = weight.shape
        function, place = self.layout.activation(activation)
        self.assembler.add(
            op,
            span(source, depth) | span(other, count),
            span(out, count),
            count=count,
            out=out,
            in_=source,
            other=other,
            depth=depth,
            function=function,
            numbers=self.assembler.product(weight, bias, place),
        )


def start(layout: Layout) -> Assembler:
    """An assembler whose first table says in which column each result lies."""
    assembler = Assembler(layout.place(0.0))
    assembler.table(layout.slots.tolist())
    return assembler


def forward_program(layout: Layout, most_columns: int) -> Program:
    """Write all layers, within ``most_columns``."""
    assembler, dim, columns = start(layout), layout.features, layout.mirror
    for index, stage in enumerate(layout.stages):
        writer, network = LayerWriter(assembler, layout, stage, layout.mirror), stage.network
        for value in network.inputs:
            writer.gather(value, layout.sources(stage, value)[: network.done(value, 0)])
        writer.save(0, dim, index * dim)
        for step in range(network.steps):
            writer.hidden(step)
            for chunk in network.chunks(step, most_columns - layout.mirror):
                writer.parameters(chunk, step)
                features, echoes = writer.targets[chunk].T
                writes = scattered([*features, *(features + dim), *echoes])
                writer.transform(Op.TRANSFORM, chunk, 0, writes)
        columns = max(columns, writer.columns)
    assembler.add(Op.SAVE, span(0, dim), 0, count=dim, in_=0, table=len(layout.stages) * dim)
    return Program(assembler.finish(), columns)
