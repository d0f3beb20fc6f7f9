"""The lines that `explain` shows for a step."""

import textwrap
from collections.abc import Sequence
from typing import Any

from bridge.ops.chain import Executor
from cupy_kernels.reductions.ir.nodes import Output, dense_strides

from .convs.posed import PosedConv
from .lower.layout import channels_last, same_layout
from .steps import Step


def describe(step: Step, values: Sequence[Any], source: bool) -> list[str]:
    if not isinstance(step.function, Executor):
        lines = [f"  torch  {step.label}: {step.reason}"] if step.reason else []
        if isinstance(step.function, PosedConv):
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
