"""Vector norms, and the distances and directions that are made of them."""

import math
from typing import Any

from cupy_kernels.reductions.ir.builder import normalize_dims

from ..errors import UnsupportedError
from .composite import Term, composite
from .reductions import reduced_dims


@composite("vector_norm")
def vector_norm(
    x: Term, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Term:
    dims, x = reduced_dims(dim, x.ndim), x.cast(dtype)
    if not isinstance(ord, (int, float)) or -math.inf < ord < 1:
        raise UnsupportedError(f"a norm of order {ord} has no kernel")
    if math.isinf(ord):
        result = x.abs().reduce("amax" if ord > 0 else "amin", dims)
    elif ord == 1:
        result = x.abs().sum(dims)
    elif ord == 2:
        # relu leaves the sum alone, and makes the gradient at 0 not infinite but 0, as in torch.
        result = (x * x).sum(dims).relu().sqrt()
    else:
        result = x.abs().pow(ord).sum(dims).relu().pow(1 / x.number(ord))
    return result if keepdim else result.squeeze(dims)


@composite("norm")
def norm(
    input: Term, p: Any = "fro", dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Term:
    return vector_norm(input, 2 if p in ("fro", None) else p, dim, keepdim, dtype=dtype)


@composite("matrix_norm")
def matrix_norm(
    A: Term, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, *, dtype: Any = None
) -> Term:
    if ord != "fro":
        raise UnsupportedError(f"a matrix norm of order {ord} has no kernel")
    return vector_norm(A, 2, dim, keepdim, dtype=dtype)


@composite("linalg_norm")
def linalg_norm(
    A: Term, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Term:
    count = A.ndim if dim is None else len(normalize_dims(dim, A.ndim))
    if ord is not None and count == 2:
        return matrix_norm(A, ord, dim, keepdim, dtype=dtype)
    return vector_norm(A, 2 if ord is None else ord, dim, keepdim, dtype=dtype)


@composite("normalize")
def normalize(input: Term, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Term:
    return input / vector_norm(input, p, dim, keepdim=True).clamp_min(eps)


@composite("pairwise_distance")
def pairwise_distance(
    x1: Term, x2: Term, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Term:
    return vector_norm(x1 - x2 + eps, p, -1, keepdim)


@composite("cosine_similarity")
def cosine_similarity(x1: Term, x2: Term, dim: int = 1, eps: float = 1e-8) -> Term:
    product = x1 * x2
    result = product.sum(dim)
    for x in (x1, x2):
        x = x.reshape((1,) * (product.ndim - x.ndim) + x.shape)
        length = vector_norm(x, 2, dim, keepdim=True)
        if x.ndim and x.shape[dim] != product.shape[dim]:
            length = length * math.sqrt(product.shape[dim])
        # torch's gradient takes no notice of the bound.
        result = result / (length + (length.clamp_min(eps) - length).detach())
    return result.squeeze(dim)
