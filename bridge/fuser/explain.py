"""What `explain` hears of a call: each step, and why it is not in a kernel or a CUDA graph."""

import textwrap
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from bridge.ops.chain import Executor
from cupy_kernels.reductions.ir.nodes import Output, dense_strides

from .casts import CastCall
from .convs.posed import Launching
from .lower.layout import channels_last, same_layout
from .lower.scans import ScanCall
from .steps import Step


class _Report(threading.local):
    """This thread's lines, which are None unless a call is being explained."""

    lines: list[str] | None = None
    source = False

    @contextmanager
    def taken(self, source: bool) -> Iterator[list[str]]:
        """Collect the lines of the calls inside. With `source`, they show the CUDA source too."""
        lines: list[str] = []
        self.lines, self.source = lines, source
        try:
            yield lines
        finally:
            self.lines = None

    def step(self, step: Step, values: Sequence[Any]) -> None:
        self._add(*_describe(step, values, self.source))

    def in_torch(self, label: str, reason: str) -> None:
        self._add(f"  torch  {label}: {reason}")

    def replay(self, obstacle: str) -> None:
        verdict = f"do not replay: {obstacle}" if obstacle else "replay as a CUDA graph"
        self._add(f"  graph  the steps above {verdict}")

    def _add(self, *lines: str) -> None:
        assert self.lines is not None
        self.lines += lines


report = _Report()


def _describe(step: Step, values: Sequence[Any], source: bool) -> list[str]:
    if isinstance(step.function, ScanCall):
        return [f"  fused  {step.function.name}, in a kernel of its own"]
    if isinstance(step.function, CastCall):
        return [f"  cast   {step.label}, in one launch"]
    if not isinstance(step.function, Executor):
        lines = [f"  torch  {step.label}: {step.reason}"] if step.reason else []
        if isinstance(step.function, Launching):
            lines += [" " * 11 + kernel.name for kernel in step.function.kernels]
        return lines
    results = ", ".join(map(_describe_output, step.function.chain.outputs))
    kernels = step.function.describe(*values, source=source)
    return [
        f"  fused  {step.label} -> {results}",
        *(textwrap.indent(kernel, " " * 11) for kernel in kernels),
    ]


def _describe_output(output: Output) -> str:
    shape = output.node.shape
    strides = output.strides or dense_strides(shape)
    if same_layout(shape, strides, dense_strides(shape)):
        layout = ""
    elif len(shape) > 2 and same_layout(shape, strides, channels_last(shape)):
        layout = " channels_last"
    else:
        layout = f" with strides {strides}"
    return f"{output.dtype} {shape}{layout}"
