"""Builds chains: the primitives of the IR, and norms and softmax as compositions of them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from .maps import Resampling
from .nodes import (
    REDUCERS,
    Chain,
    Cut,
    Detail,
    Node,
    Output,
    Reduction,
    Shape,
    Update,
    Window,
    broadcast_shapes,
    is_dense,
)
from .pointwise import POINTWISE, ROWS
from .pools import pool_stages

Operand = Node | float
Dims = int | Iterable[int]

FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")
# Past this many taps, dims are resampled in separate passes.
_MOST_TAPS = 16
_POWERS = {0.5: "sqrt", -0.5: "rsqrt", -1.0: "reciprocal"}


class Builder:
    """Makes nodes, then a chain. Operands broadcast as in torch, and dims may be negative.

    >>> b = Builder()
    >>> x, bias = b.input((8, 16, 5, 5), "float32"), b.input((16, 1, 1), "float32")
    >>> y = b.softmax(b.pointwise("add", x, bias), 1)
    >>> chain = b.finish([Output(y, "float32")])
    """

    def __init__(self) -> None:
        self.inputs: list[Node] = []
        self._nodes: dict[tuple[object, ...], Node] = {}

    def node(
        self, op: str, args: Sequence[Node], shape: Sequence[int], detail: Detail = None
    ) -> Node:
        """The one node with these fields. The repr tells 0.0 from -0.0, and matches NaN."""
        key = (op, tuple(args), tuple(shape), repr(detail))
        if key not in self._nodes:
            self._nodes[key] = Node(op, tuple(args), tuple(shape), detail)
        return self._nodes[key]

    def adopt(self, node: Node) -> None:
        """Lets later expressions share a node that another builder made."""
        self._nodes.setdefault((node.op, node.args, node.shape, repr(node.detail)), node)

    def finish(
        self,
        outputs: Iterable[Output],
        updates: Iterable[Update] = (),
        counters: Iterable[Node] = (),
    ) -> Chain:
        """The chain from all inputs, in the order of their making, to `outputs`."""
        chain = Chain(tuple(self.inputs), tuple(outputs), tuple(updates), tuple(counters))
        for node, dtype, strides in chain.outputs:
            if node.op == "input" and "int" in node.dtype and "int" in dtype:
                raise TypeError(f"a chain computes in floating point, so cannot copy {node.dtype}")
            if strides is not None and not is_dense(node.shape, strides):
                raise ValueError(f"strides {strides} overlap or leave gaps in shape {node.shape}")
        for target, node in chain.updates:
            if target.op != "input" or target.shape != node.shape:
                raise ValueError(f"an update needs an input of shape {node.shape}, not {target}")
        return chain

    # Primitives

    def input(self, shape: Sequence[int], dtype: str) -> Node:
        """The next tensor that the chain takes. Its strides are read at each call."""
        self.inputs.append(Node("input", (), tuple(shape), dtype))
        return self.inputs[-1]

    def constant(self, value: float) -> Node:
        """A number that is written into the source."""
        return self.node("constant", (), (), float(value))

    def scalar(self, value: float) -> Node:
        """A number that is passed at launch, so that another value compiles nothing."""
        # Never shared: two that are equal at one batch size would otherwise change the source.
        return Node("scalar", (), (), float(value))

    def pointwise(self, name: str, *operands: Operand) -> Node:
        """An op of `POINTWISE` on nodes and numbers."""
        if (row := ROWS.get(name)) is None:
            raise ValueError(f"unknown pointwise op {name!r}; there are {', '.join(POINTWISE)}")
        if len(operands) != row.arity:
            raise TypeError(f"{name} takes {row.arity} operands, but got {len(operands)}")
        args = [x if isinstance(x, Node) else self.constant(x) for x in operands]
        if name == "div" and args[1].op == "constant" and 1e-30 < abs(args[1].number) < 1e30:
            return self.mul(args[0], 1 / args[1].number)  # As torch does on a GPU.
        if name == "mul" and (_is_mish(*args) or _is_mish(*reversed(args))):
            return self.pointwise("mish", args[0] if _is_mish(*args) else args[1])
        if name == "pow" and args[1].op == "constant" and args[1].number in _POWERS:
            return self.pointwise(_POWERS[args[1].number], args[0])
        return self.node("pointwise", args, broadcast_shapes(*(x.shape for x in args)), name)

    def reduce(self, reducer: str, x: Node, dims: Dims, result: str = "value") -> Node:
        """A reducer of `REDUCERS` over `dims`, which stay with size 1."""
        if reducer not in REDUCERS or result not in REDUCERS[reducer].results:
            raise ValueError(f"unknown reducer {reducer!r} with result {result!r}")
        reduced = normalize_dims(dims, len(x.shape))
        shape = [1 if dim in reduced else size for dim, size in enumerate(x.shape)]
        args = [x, self.position(x.shape, reduced)] if REDUCERS[reducer].gives_position else [x]
        return self.node("reduce", args, shape, Reduction(reducer, reduced, result))

    def position(self, shape: Shape, dims: Sequence[int]) -> Node:
        """Numbers the elements along `dims` of a tensor of `shape`, and broadcasts to it."""
        return self.node("position", [], [n if dim in dims else 1 for dim, n in enumerate(shape)])

    def max_pool(self, x: Node, window: Window) -> Node:
        """The largest element of each window."""
        return self._pool("max_pool", x, window)

    def avg_pool(self, x: Node, window: Window) -> Node:
        """The mean of each window."""
        if set(window.dilation) != {1}:
            raise ValueError(f"an average pool has no dilation, but got {window.dilation}")
        return self._pool("avg_pool", x, window)

    def _pool(self, op: str, x: Node, window: Window) -> Node:
        for stage in pool_stages(window, x.shape):
            x = self.node(op, [x], stage.pooled(x.shape), stage)
        return x

    def reshape(self, x: Node, shape: Sequence[int]) -> Node:
        """The same elements in row-major order. `shape` holds no -1."""
        if math.prod(shape) != x.numel or any(size < 0 for size in shape):
            raise ValueError(f"cannot reshape {x.shape} to {tuple(shape)}")
        if x.op == "reshape":
            x = x.args[0]
        return x if x.shape == tuple(shape) else self.node("reshape", [x], shape)

    def permute(self, x: Node, order: Sequence[int]) -> Node:
        """Dim i of the result is dim `order[i]` of x."""
        rank = len(x.shape)
        if len(normalize_dims(order, rank)) != rank:
            raise ValueError(f"{tuple(order)} is not an order of {rank} dims")
        order = tuple(dim % rank for dim in order) if rank else ()
        return self.node("permute", [x], [x.shape[dim] for dim in order], order)

    def expand(self, x: Node, shape: Shape) -> Node:
        """x, broadcast to `shape`."""
        return x if x.shape == shape else self.node("expand", [x], shape)

    def resample(self, x: Node, resampling: Resampling) -> Node:
        """x, read through an index map along each of some dims."""
        for stage in resampling.stages(_MOST_TAPS):
            sizes = {m.dim: m.inputs if stage.transposed else m.outputs for m in stage.maps}
            shape = [sizes.get(dim, size) for dim, size in enumerate(x.shape)]
            x = self.node("resample", [x], shape, stage)
        return x

    def cat(self, pieces: Sequence[Node], dim: int) -> Node:
        """The pieces, joined along `dim`."""
        (dim,) = normalize_dims(dim, len(pieces[0].shape))
        if len({(len(x.shape), x.shape[:dim], x.shape[dim + 1 :]) for x in pieces}) > 1:
            raise ValueError(f"cannot join shapes {[x.shape for x in pieces]} along dim {dim}")
        shape = list(pieces[0].shape)
        shape[dim] = sum(x.shape[dim] for x in pieces)
        return self.node("cat", pieces, shape, Cut(dim)) if len(pieces) > 1 else pieces[0]

    def cast(self, x: Node, dtype: str) -> Node:
        """x rounded to `dtype`. Outputs are rounded anyway: this is for an explicit `.to()`."""
        return self.node("cast", [x], x.shape, dtype)

    def detach(self, x: Node) -> Node:
        """x, with no gradient."""
        return self.node("detach", [x], x.shape)

    # Compositions. Every reduction keeps its dims; `squeeze` drops them.

    def add(self, a: Operand, b: Operand) -> Node:
        return self.pointwise("add", a, b)

    def sub(self, a: Operand, b: Operand) -> Node:
        return self.pointwise("sub", a, b)

    def mul(self, a: Operand, b: Operand) -> Node:
        return self.pointwise("mul", a, b)

    def squeeze(self, x: Node, dims: Dims) -> Node:
        """x without `dims`, which have size 1."""
        dropped = normalize_dims(dims, len(x.shape))
        return self.reshape(x, [size for dim, size in enumerate(x.shape) if dim not in dropped])

    def per_channel(self, vector: Node, x: Node) -> Node:
        """A (C,) vector shaped to broadcast along dim 1 of x."""
        return self.reshape(vector, (x.shape[1],) + (1,) * (len(x.shape) - 2))

    def mean(self, x: Node, dims: Dims) -> Node:
        """sum(x) / n."""
        total = self.reduce("sum", x, dims)
        return self.mul(total, self.scalar(_ratio(1, reduced_count(total))))

    def var(self, x: Node, dims: Dims, correction: float = 1) -> Node:
        """sum((x - mean)^2) / max(n - correction, 0)."""
        variance = self.reduce("moments", x, dims, "variance")
        if correction == 0:
            return variance
        count = reduced_count(variance)
        return self.mul(variance, self.scalar(_ratio(count, max(count - correction, 0))))

    def logsumexp(self, x: Node, dims: Dims) -> Node:
        """log(sum(exp(x)))."""
        return self.reduce("softmax", x, dims, "logsumexp")

    def softmax(self, x: Node, dims: Dims) -> Node:
        """exp(x - peak) / total, where peak = max(x) and total = sum(exp(x - peak))."""
        shifted = self.sub(x, self.reduce("softmax", x, dims, "peak"))
        total = self.reduce("softmax", x, dims, "total")
        return self.mul(self.pointwise("exp", shifted), self.pointwise("reciprocal", total))

    def log_softmax(self, x: Node, dims: Dims) -> Node:
        """(x - peak) - log(total)."""
        shifted = self.sub(x, self.reduce("softmax", x, dims, "peak"))
        return self.sub(shifted, self.pointwise("log", self.reduce("softmax", x, dims, "total")))

    def moments(self, x: Node, dims: Dims) -> tuple[Node, Node]:
        """The mean and the biased variance, from one reading of x."""
        return self.reduce("moments", x, dims, "mean"), self.var(x, dims, correction=0)

    def normalize(self, x: Node, mean: Node, variance: Node, eps: float) -> Node:
        """(x - mean) / sqrt(variance + eps)."""
        return self.mul(self.sub(x, mean), self.pointwise("rsqrt", self.add(variance, eps)))

    def affine(self, x: Node, weight: Node | None, bias: Node | None) -> Node:
        """x * weight + bias."""
        x = x if weight is None else self.mul(x, weight)
        return x if bias is None else self.add(x, bias)

    def channel_affine(self, x: Node, weight: Node | None, bias: Node | None) -> Node:
        """`affine` with (C,) vectors along dim 1."""
        weight, bias = (None if v is None else self.per_channel(v, x) for v in (weight, bias))
        return self.affine(x, weight, bias)

    def layer_norm(
        self, x: Node, rank: int, weight: Node | None, bias: Node | None, eps: float
    ) -> Node:
        """Normalizes over the last `rank` dims."""
        mean, variance = self.moments(x, range(-rank, 0))
        return self.affine(self.normalize(x, mean, variance, eps), weight, bias)

    def rms_norm(self, x: Node, rank: int, weight: Node | None, eps: float) -> Node:
        """x / sqrt(mean(x^2) + eps) * weight, over the last `rank` dims."""
        square = self.mean(self.mul(x, x), range(-rank, 0))
        return self.affine(
            self.mul(x, self.pointwise("rsqrt", self.add(square, eps))), weight, None
        )

    def group_norm(
        self, x: Node, groups: int, weight: Node | None, bias: Node | None, eps: float
    ) -> Node:
        """Normalizes (N, C, ...) over space and each group of C / groups channels."""
        batch, channels, *space = x.shape
        grouped = self.reshape(x, (batch, groups, channels // groups, *space))
        mean, variance = self.moments(grouped, range(2, len(grouped.shape)))
        normalized = self.reshape(self.normalize(grouped, mean, variance, eps), x.shape)
        return self.channel_affine(normalized, weight, bias)

    def batch_norm(
        self,
        x: Node,
        running: tuple[Node, Node] | None,
        weight: Node | None,
        bias: Node | None,
        training: bool,
        momentum: Operand,
        eps: float,
        per_instance: bool = False,
    ) -> tuple[Node, list[Update]]:
        """Batch norm of (N, C, ...), or instance norm, and the updates of `running` (mean, var).

        `training` means that the statistics come from x.
        """
        updates = []
        if training:
            dims = [*([] if per_instance else [0]), *range(2, len(x.shape))]
            mean, variance = self.moments(x, dims)
            if reduced_count(mean) == 1:
                what = "spatial element" if per_instance else "value per channel"
                raise ValueError(
                    f"Expected more than 1 {what} when training, got input size {x.shape}"
                )
            if running is not None and x.numel:
                for old, new in zip(running, (mean, self.var(x, dims)), strict=True):
                    new = self.reshape(self.mean(new, 0) if per_instance else new, old.shape)
                    blend = self.add(self.mul(old, self.sub(1, momentum)), self.mul(new, momentum))
                    updates.append(Update(old, blend))
        elif running is None:
            raise ValueError("a norm that is not training needs running statistics")
        else:
            mean, variance = (self.per_channel(vector, x) for vector in running)
        return self.channel_affine(self.normalize(x, mean, variance, eps), weight, bias), updates


def normalize_dims(dims: Dims, rank: int) -> tuple[int, ...]:
    """Sorted non-negative dims. As in torch, a 0-d tensor takes dim 0 or -1."""
    given = [dims] if isinstance(dims, int) else list(dims)
    bound = max(rank, 1)
    for dim in given:
        if not -bound <= dim < bound:
            raise IndexError(
                f"Dimension out of range (expected to be in range of [{-bound}, {bound - 1}], "
                f"but got {dim})"
            )
    unique = {dim % bound for dim in given}
    if len(unique) != len(given):
        raise RuntimeError(f"a dim appears multiple times in the list of dims {given}")
    return tuple(sorted(unique)) if rank else ()


def reduced_count(node: Node) -> int:
    """How many elements go into each result of a `reduce` node."""
    return math.prod(node.args[0].shape[dim] for dim in node.reduction.dims)


def _is_mish(x: Node, gate: Node) -> bool:
    """Whether x * gate spells out x * tanh(softplus(x)), which as one op is a third of the work."""
    if not (gate.applies("tanh") and gate.args[0].applies("softplus")):
        return False
    source, beta, threshold = gate.args[0].args
    is_plain = beta.op == threshold.op == "constant" and beta.number == 1 and threshold.number >= 20
    return source is x and is_plain


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.inf
