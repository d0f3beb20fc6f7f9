"""Builds chains by hand, for the tests of their kernels."""

import torch

from bridge.launch import DTYPE_NAME
from bridge.ops.chain import Executor
from cupy_kernels.reductions.ir.builder import Builder
from cupy_kernels.reductions.ir.nodes import Output, Window, dense_strides


def strides(shape, layout):
    last = layout == "nhwc" and len(shape) > 2
    return dense_strides(shape, [0, *range(2, len(shape)), 1] if last else None)


def random(shape, device, layout="nchw", dtype=torch.float32):
    return torch.empty_strided(shape, strides(shape, layout), dtype=dtype, device=device).normal_()


def executor(build, tensors, layout="nchw"):
    b = Builder()
    results = build(b, *(b.input(t.shape, DTYPE_NAME[t.dtype]) for t in tensors))
    results = results if isinstance(results, list) else [results]
    dtype = DTYPE_NAME[tensors[0].dtype]
    return Executor(b.finish([Output(y, dtype, strides(y.shape, layout)) for y in results]))


def window(kernel, stride, padding, dilation=1, rank=2, **options):
    return Window(*((n,) * rank for n in (kernel, stride, padding, dilation)), **options)
