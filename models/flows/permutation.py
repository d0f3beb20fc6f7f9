"""A fixed reordering of features."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .validation import check_count, check_floating


class Permutation(nn.Module):
    """``y[..., i] = z[..., order[i]]``, with log-det 0.

    In a :class:`Flow`, the layers beside it apply it in their own kernel.

    Args:
        order: Each of ``0 .. D - 1`` once. It is part of the ``state_dict``.
        event_dim: The features are the first of this many trailing axes: 3 for image channels.
    """

    order: Tensor
    forward_destination: Tensor
    inverse_destination: Tensor

    def __init__(self, order: Tensor | Sequence[int], event_dim: int = 1) -> None:
        super().__init__()
        check_count("event_dim", event_dim)
        order = torch.as_tensor(order)
        check_order(order)
        self.features, self.event_dim = len(order), event_dim
        self.register_buffer("order", order.to(torch.int64, copy=True))
        self._derive_tables()

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return the reordered values and a log-det of zeros."""
        return self._select(z, self.inverse_destination)

    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values in their first order and a log-det of zeros."""
        return self._select(y, self.forward_destination)

    def extra_repr(self) -> str:
        return f"features={self.features}, event_dim={self.event_dim}"

    def _select(self, x: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
        check_floating(input=x)
        axis = x.dim() - self.event_dim
        if axis < 0 or x.shape[axis] != self.features:
            raise ValueError(
                f"expected {self.features} features on axis {-self.event_dim}, "
                f"got shape {tuple(x.shape)}"
            )
        return x.index_select(axis, source), x.new_zeros(x.shape[:axis])

    def _derive_tables(self) -> None:
        self.register_buffer("forward_destination", self.order.argsort().int(), persistent=False)
        self.register_buffer("inverse_destination", self.order.int(), persistent=False)

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        # Kernels use the tables as addresses, so a damaged order must not get in.
        if prefix + "order" in state:
            check_order(state[prefix + "order"])
        super()._load_from_state_dict(state, prefix, *args)
        if prefix + "order" in state:
            refresh_tables(self)


def refresh_tables(module: Any) -> None:
    """Derive the tables anew, in place where they can be: a CUDA graph holds their address."""
    before = dict(module.named_buffers(recurse=False))
    module._derive_tables()
    for name, new in list(module.named_buffers(recurse=False)):
        old = before.get(name)
        if old is not None and old is not new and old.device == new.device:
            setattr(module, name, old.copy_(new))


def check_order(order: Tensor) -> None:
    """Refuse anything but a permutation."""
    whole = not order.is_floating_point() and order.dtype != torch.bool and order.dim() == 1
    if not whole or sorted(order.tolist()) != list(range(len(order))):
        raise ValueError(f"order must hold each of the integers 0 to D - 1 once, got {order}")
