"""A conv that torch runs as it was given: in channels_last, as in eager mode, or as a matmul."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge.tensors import DTYPE_NAME
from cupy_kernels.convs.dims import Dim
from cupy_kernels.convs.pose import Problem
from cupy_kernels.reductions.ir.nodes import Shape, dense_strides

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


class Geometry(NamedTuple):
    """A conv's settings, one number for each spatial dim. `padding` may also be "same"."""

    stride: Shape
    padding: Shape | str
    dilation: Shape
    transposed: bool
    output_padding: Shape
    groups: int

    def output_shape(self, x: Shape, weight: Shape) -> Shape:
        """Raises if the shapes do not fit."""
        taken, given = weight[1] * self.groups, weight[0]
        if self.transposed:
            taken, given = given, taken
        sizes = list(x[2:])
        if not isinstance(self.padding, str):
            for dim, (size, stride) in enumerate(zip(x[2:], self.stride, strict=True)):
                reach = self.dilation[dim] * (weight[dim + 2] - 1) + 1 - 2 * self.padding[dim]
                grown = (size - 1) * stride + reach + self.output_padding[dim]
                sizes[dim] = grown if self.transposed else (size - reach) // stride + 1
        if x[1] != taken or len(x) != len(weight) or min(sizes) < 1:
            raise ValueError(f"a weight of shape {weight} does not fit an input of shape {x}")
        return (x[0], given, *sizes)

    def as_2d(self) -> "Geometry":
        """A 1-d conv as a 2-d conv over one row."""
        return self._replace(
            stride=(1, *self.stride),
            padding=self.padding if isinstance(self.padding, str) else (0, *self.padding),
            dilation=(1, *self.dilation),
            output_padding=(0, *self.output_padding),
        )

    def bind(self) -> Callable[..., Tensor]:
        """The conv as a function of its input, its weight, and perhaps a bias."""
        stride, padding, dilation, transposed, output_padding, groups = self
        if transposed:
            function = getattr(F, f"conv_transpose{len(stride)}d")
            return lambda x, w, b=None: function(
                x, w, b, stride, padding, output_padding, groups, dilation
            )
        function = getattr(F, f"conv{len(stride)}d")
        return lambda x, w, b=None: function(x, w, b, stride, padding, dilation, groups)


@dataclass(frozen=True)
class Conv:
    """The conv, with no bias, of an input in `dtype`, and in channels_last or `contiguous`.

    Attributes:
        plain_gradient: eager torch would give the weight a contiguous gradient.
        eager_input: the strides that the input has in eager torch.
        eager_last: eager torch gives the output in channels_last.
        has_bias: the first thing done to the output is to add the conv's own bias.
        computed_weight: a chain makes the weight, and stores it in `dtype` and channels_last.
    """

    geometry: Geometry
    shape: Shape
    dtype: torch.dtype
    device: torch.device
    weight_shape: Shape
    weight_strides: Shape
    weight_dtype: torch.dtype
    contiguous: bool = False
    plain_gradient: bool = False
    eager_input: Shape = ()
    eager_last: bool = True
    has_bias: bool = False
    computed_weight: bool = False

    @property
    def output_shape(self) -> Shape:
        return self.geometry.output_shape(self.shape, self.weight_shape)

    @property
    def problem(self) -> Problem:
        """The conv as poses see it."""
        stride, padding, dilation, transposed, _, groups = self.geometry
        kernel, output = self.weight_shape[2:], self.output_shape
        if isinstance(padding, str):  # torch puts the odd pixel of "same" at the end.
            padding = tuple(d * (k - 1) // 2 for d, k in zip(dilation, kernel, strict=True))
        dims = tuple(map(Dim, self.shape[2:], output[2:], kernel, stride, padding, dilation))
        dims = (Dim(),) * (3 - len(dims)) + dims
        dtype = DTYPE_NAME[self.dtype]
        return Problem(output[0], self.shape[1], output[1], dims, transposed, dtype, groups)

    @property
    def numeric_geometry(self) -> Geometry | None:
        """The geometry with numbers for its padding; None if that differs between the two ends."""
        geometry, kernel = self.geometry, self.weight_shape[2:]
        if not isinstance(geometry.padding, str):
            return geometry
        spans = [d * (k - 1) for d, k in zip(geometry.dilation, kernel, strict=True)]
        is_even = not any(span % 2 for span in spans)
        return geometry._replace(padding=tuple(span // 2 for span in spans)) if is_even else None

    @property
    def is_pointwise(self) -> bool:
        """Whether it is a matmul of all pixels, or with a stride of some."""
        geometry = self.geometry
        is_padded = not isinstance(geometry.padding, str) and any(geometry.padding)
        is_spread = geometry.transposed and self.output_shape[2:] != self.shape[2:]
        is_single = set(self.weight_shape[2:]) == {1} and geometry.groups == 1
        return is_single and not is_padded and not is_spread

    def eager_strides(self, shape: Shape) -> Shape:
        """Dense strides in the layout in which eager torch runs it."""
        return dense_strides(shape, (0, *range(2, len(shape)), 1) if self.eager_last else None)

    def with_computed_weight(self) -> "Conv":
        """The same, for a weight that a chain stores as the conv needs it."""
        shape = self.weight_shape
        return replace(
            self,
            weight_strides=dense_strides(shape, (0, *range(2, len(shape)), 1)),
            weight_dtype=self.dtype,
            plain_gradient=False,
            computed_weight=True,
        )

    def with_eager_gradient(self, weight: Tensor) -> Tensor:
        """The weight, through views whose backward lays its gradient out as in eager torch."""
        is_relaid = self.plain_gradient and weight.requires_grad
        return weight.reshape(-1).view(self.weight_shape) if is_relaid else weight

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._function(x, self.with_eager_gradient(weight))

    @cached_property
    def _function(self) -> Callable[[Tensor, Tensor], Tensor]:
        rank, dtype = len(self.shape), self.dtype
        if self.contiguous:
            conv = self.geometry.bind()
            return lambda x, weight: conv(
                x, weight.to(dtype, memory_format=torch.contiguous_format)
            )
        is_1d = rank == 3
        conv = (self.geometry.as_2d() if is_1d else self.geometry).bind()
        # With one channel or one pixel the input's strides say nothing, so the weight's must.
        is_ambiguous = self.shape[1] == 1 or set(self.shape[2:]) == {1}
        if self.weight_dtype == dtype and not is_ambiguous and not is_1d:
            return conv

        def run(x: Tensor, weight: Tensor) -> Tensor:
            if is_1d:  # torch's 1-d conv makes its input contiguous.
                x, weight = x.unsqueeze(2), weight.unsqueeze(2)
            result = conv(x, weight.to(dtype, memory_format=_FORMATS[max(rank, 4)]))
            return result.squeeze(2) if is_1d else result

        return run


class EagerConv:
    """The very call that eager torch makes, with the bias if there is one."""

    def __init__(self, conv: Conv) -> None:
        self._function = conv.geometry.bind()
        self._format = _FORMATS[len(conv.shape)] if conv.eager_last else torch.contiguous_format
        self._is_relaid = conv.computed_weight and not conv.eager_last

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._is_relaid:  # Otherwise torch would convert the input to the weight's layout.
            weight = weight.to(memory_format=torch.contiguous_format)
        # Autocast may have narrowed the input for us already. It then does the rest.
        return self._function(x, weight, bias).contiguous(memory_format=self._format)


class MatmulConv:
    """A pointwise conv of an input in channels_last, which cuBLAS runs."""

    def __init__(self, conv: Conv) -> None:
        batch, channels, *space = conv.output_shape
        self._conv, self._shape = conv, (batch, *space, channels)

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        geometry, matrix = self._conv.geometry, weight.flatten(1).to(self._conv.dtype)
        product = torch.mm(rows_of(x, geometry.stride), matrix if geometry.transposed else matrix.T)
        return product.view(self._shape).movedim(-1, 1).detach()


def rows_of(x: Tensor, stride: Shape = ()) -> Tensor:
    """The pixels as the rows of a matrix: a view, if x is in channels_last and none is skipped."""
    if any(step > 1 for step in stride):
        x = x[:, :, *[slice(None, None, step) for step in stride]]
    return x.movedim(1, -1).reshape(-1, x.shape[1])


def in_channels_last(x: Tensor) -> Tensor:
    """x, dense in channels_last, for any rank from 3."""
    if x.ndim == 3:
        return x.mT.contiguous().mT
    return x.contiguous(memory_format=_FORMATS[x.ndim])


def gradients(
    geometry: Geometry, grad: Tensor, x: Tensor, weight: Tensor, needs: Sequence[bool]
) -> list[Tensor | None]:
    """torch's own gradients of the input and the weight. They are differentiable."""
    if x.ndim == 3:  # torch's 1-d conv would make its operands contiguous.
        grad, x, weight = grad.unsqueeze(2), x.unsqueeze(2), weight.unsqueeze(2)
        rows = gradients(geometry.as_2d(), grad, x, weight, needs)
        return [None if row is None else row.squeeze(2) for row in rows]
    found = torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, [*needs, False])
    return [gradient if need else None for gradient, need in zip(found, needs, strict=False)]


def weight_gradient(geometry: Geometry, x: Tensor, grad: Tensor, shape: Sequence[int]) -> Tensor:
    blank = x.new_empty(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
    gradient = gradients(geometry, grad, x, blank, (False, True))[1]
    assert gradient is not None
    return gradient
