"""Losses, as torch defines them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..errors import UnsupportedError
from .composite import Term, apply_formula, composite
from .lazy import LARGEST_INTEGER, Lazy, Role, VaryingInt
from .table import lowers
from .vector_norms import pairwise_distance

Flag = bool | None

# A chain reads every class to pick one. From this many on, torch's gather is faster.
_CLASSES_TO_GATHER = 32


def _mode(size_average: Flag, reduce: Flag, reduction: str) -> str:
    """The two flags are the older spelling, and prevail."""
    if size_average is None and reduce is None:
        return "mean" if reduction == "elementwise_mean" else reduction
    if reduce is not None and not reduce:
        return "none"
    return "mean" if size_average is None or size_average else "sum"


def _reduced(loss: Term, size_average: Flag, reduce: Flag, reduction: str) -> Term:
    mode = _mode(size_average, reduce, reduction)
    if mode == "none":
        return loss
    return (loss.mean() if mode == "mean" else loss.sum()).reshape(())


def _weighted(loss: Term, weight: Term | None) -> Term:
    return loss if weight is None else loss * weight


def _expect(name: str, x: Term, *shapes: tuple[int, ...]) -> None:
    if x.shape not in shapes:
        raise ValueError(f"expected a {name} of shape {shapes[0]}, not {x.shape}")


# Regression


@composite("mse_loss")
def mse_loss(
    input: Term,
    target: Term,
    size_average: Flag = None,
    reduce: Flag = None,
    reduction: str = "mean",
) -> Term:
    return _reduced((input - target).pow(2), size_average, reduce, reduction)


@composite("l1_loss")
def l1_loss(
    input: Term,
    target: Term,
    size_average: Flag = None,
    reduce: Flag = None,
    reduction: str = "mean",
) -> Term:
    return _reduced((input - target).abs(), size_average, reduce, reduction)


@composite("smooth_l1_loss")
def smooth_l1_loss(
    input: Term,
    target: Term,
    size_average: Flag = None,
    reduce: Flag = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Term:
    error = input - target
    loss = error.huber(beta) * (1 / error.number(beta)) if beta else error.abs()
    return _reduced(loss, size_average, reduce, reduction)


@composite("huber_loss")
def huber_loss(input: Term, target: Term, reduction: str = "mean", delta: float = 1.0) -> Term:
    return _reduced((input - target).huber(delta), None, None, reduction)


# Probabilities


@composite("kl_div")
def kl_div(
    input: Term,
    target: Term,
    size_average: Flag = None,
    reduce: Flag = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Term:
    loss = target.exp() * (target - input) if log_target else target.xlogy(target) - target * input
    result = _reduced(loss, size_average, reduce, reduction)
    is_divided = reduction == "batchmean" and input.ndim
    return result / VaryingInt(input.shape[0]) if is_divided else result


@composite("binary_cross_entropy")
def binary_cross_entropy(
    input: Term,
    target: Term,
    weight: Term | None = None,
    size_average: Flag = None,
    reduce: Flag = None,
    reduction: str = "mean",
) -> Term:
    _expect("target", target, input.shape)
    loss = _weighted(input.binary_cross_entropy(target), weight)
    return _reduced(loss, size_average, reduce, reduction)


@composite("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    input: Term,
    target: Term,
    weight: Term | None = None,
    size_average: Flag = None,
    reduce: Flag = None,
    reduction: str = "mean",
    pos_weight: Term | None = None,
) -> Term:
    _expect("target", target, input.shape)
    loss = input.logistic_loss(target, 1 if pos_weight is None else pos_weight)
    return _reduced(_weighted(loss, weight), size_average, reduce, reduction)


# Classes


class _Classes:
    """The class dim of some scores, and the weight of each class along it."""

    def __init__(self, scores: Term, weight: Term | None, ignore_index: int) -> None:
        self.scores, self.ignore_index = scores, ignore_index
        self.dim = min(1, scores.ndim - 1)
        self.count = scores.shape[self.dim]
        if max(self.count, abs(ignore_index)) > LARGEST_INTEGER:
            raise UnsupportedError("its class indices are too large for the kernels")
        if weight is not None:
            _expect("weight", weight, (self.count,))
        self.weight = None if weight is None else weight.along(self.dim, scores.ndim)

    def indices(self, target: Term) -> Term:
        """The checked target, with a class dim of size 1."""
        before, after = self.scores.shape[: self.dim], self.scores.shape[self.dim + 1 :]
        _expect("target", target, (*before, *after), (*before, *after) or (1,))
        return target.reshape((*before, 1, *after)).class_index(self.count, self.ignore_index)

    def pick(self, values: Term, indices: Term) -> Term:
        """A sum, so that it shares its pass with the softmax."""
        return self.scores.position(self.dim).eq(indices).where(values, 0).sum(self.dim)

    def weights(self, indices: Term) -> Term | None:
        return None if self.weight is None else self.pick(self.weight, indices)

    def reduced(self, loss: Term, indices: Term, mode: str) -> Term:
        """A mean is over the weights of the targets that count."""
        counts = indices.ne(self.ignore_index)
        loss = counts.where(loss, 0)
        if mode == "mean":
            return (loss.sum() / _weighted(counts, self.weights(indices)).sum()).reshape(())
        return _reduced(loss.squeeze(self.dim), None, None, mode)


def _nll_loss(
    input: Term,
    target: Term,
    weight: Term | None = None,
    size_average: Flag = None,
    ignore_index: int = -100,
    reduce: Flag = None,
    reduction: str = "mean",
) -> Term:
    classes = _Classes(input, weight, ignore_index)
    indices = classes.indices(target)
    loss = _weighted(-classes.pick(input, indices), classes.weights(indices))
    return classes.reduced(loss, indices, _mode(size_average, reduce, reduction))


@lowers("nll_loss", takes_call=True)
def nll_loss(
    call: Callable[..., Tensor],
    input: Lazy,
    target: Lazy,
    weight: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Lazy:
    result = apply_formula(_nll_loss, call, input, target, weight, *args, **kwargs)
    if input.build is None and input.shape[min(1, input.ndim - 1)] >= _CLASSES_TO_GATHER:
        result.role, result.build = Role.TORCH, None
        result.operands = (input, target) if weight is None else (input, target, weight)
        result.call = lambda x, y, weights=None: call(x, y, weights, *args, **kwargs)
        result.reason = "it reads one element of each row, where a chain would read them all"
    return result


@composite("cross_entropy")
def cross_entropy(
    input: Term,
    target: Term,
    weight: Term | None = None,
    size_average: Flag = None,
    ignore_index: int = -100,
    reduce: Flag = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Term:
    classes, smoothing = _Classes(input, weight, ignore_index), input.number(label_smoothing)
    dim, share = classes.dim, smoothing / classes.count
    scores = _weighted(input.log_softmax(dim), classes.weight)
    if target.shape == input.shape:
        target = target * (1 - smoothing) + share if label_smoothing > 0 else target
        return _reduced(-(scores * target).sum(dim).squeeze(dim), size_average, reduce, reduction)
    indices = classes.indices(target)
    peak, total = (input.reduce("softmax", dim, result) for result in ("peak", "total"))
    loss = _weighted(peak - classes.pick(input, indices) + total.log(), classes.weights(indices))
    if label_smoothing > 0:
        loss = loss * (1 - smoothing) - scores.sum(dim) * share
    return classes.reduced(loss, indices, _mode(size_average, reduce, reduction))


# Margins


@composite("margin_ranking_loss")
def margin_ranking_loss(
    input1: Term,
    input2: Term,
    target: Term,
    margin: float = 0,
    size_average: Flag = None,
    reduce: Flag = None,
    reduction: str = "mean",
) -> Term:
    loss = (margin - target * (input1 - input2)).clamp_min(0)
    return _reduced(loss, size_average, reduce, reduction)


@composite("hinge_embedding_loss")
def hinge_embedding_loss(
    input: Term,
    target: Term,
    margin: float = 1.0,
    size_average: Flag = None,
    reduce: Flag = None,
    reduction: str = "mean",
) -> Term:
    loss = target.ne(1).where((margin - input).clamp_min(0), 0) + target.ne(-1).where(input, 0)
    return _reduced(loss, size_average, reduce, reduction)


@composite("cosine_embedding_loss")
def cosine_embedding_loss(
    input1: Term,
    input2: Term,
    target: Term,
    margin: float = 0,
    size_average: Flag = None,
    reduce: Flag = None,
    reduction: str = "mean",
) -> Term:
    first, second = ((x * x).sum(-1) + 1e-12 for x in (input1, input2))
    cosine = ((input1 * input2).sum(-1) / (first * second).sqrt()).squeeze(-1)
    apart = target.eq(-1).where((cosine - margin).clamp_min(0), 0)
    return _reduced(target.eq(1).where(1 - cosine, apart), size_average, reduce, reduction)


@composite("triplet_margin_loss")
def triplet_margin_loss(
    anchor: Term,
    positive: Term,
    negative: Term,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: Flag = None,
    reduce: Flag = None,
    reduction: str = "mean",
) -> Term:
    near, far = (pairwise_distance(anchor, other, p, eps) for other in (positive, negative))
    if swap:
        far = far.minimum(pairwise_distance(positive, negative, p, eps))
    return _reduced((margin + near - far).clamp_min(0), size_average, reduce, reduction)
