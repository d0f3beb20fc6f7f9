"""Checks one module fused, and times it beside eager torch."""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import bridge
import models

from .harness import Call, Row
from .timing import by_events

CHECKED_BATCH = 2
# At full size both sides run their conv in TF32, each with the algorithm for its layout.
TF32_AGREEMENT = 5e-3


def randomize(module: nn.Module) -> nn.Module:
    """Perturb the parameters that start as constants, since an identity hides a dropped op."""
    with torch.no_grad():
        for parameter in module.parameters():
            if (parameter == parameter.flatten()[0]).all():
                parameter.add_(torch.randn_like(parameter), alpha=0.3)
    return module


def freeze_cancelled(module: nn.Module, inputs: Sequence[Any]) -> None:
    """Freeze the parameters whose gradient is exactly zero, such as a bias before a batch norm.

    What either side computes for it is all rounding, so a relative error says nothing.
    """
    exact = copy.deepcopy(module).double()
    results = exact(*pytree.tree_map_only(Tensor, _promoted, list(inputs)))
    roots = [r for r in pytree.tree_leaves(results) if torch.is_tensor(r) and r.requires_grad]
    torch.autograd.backward(roots, [torch.randn_like(root) for root in roots])
    for parameter, twin in zip(module.parameters(), exact.parameters(), strict=True):
        if twin.grad is not None and twin.grad.abs().max() < 1e-9:
            parameter.requires_grad_(False)


def _promoted(tensor: Tensor) -> Tensor:
    return tensor.detach().double().requires_grad_() if tensor.is_floating_point() else tensor


@contextmanager
def exact_convs() -> Iterator[None]:
    """Turn TF32 off, as the accuracy rule asks."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def check(module: nn.Module, inputs: Sequence[Any], grad: bool) -> None:
    """The accuracy rule on the first samples, since float64 at full size takes too long.

    One seed is noisy even for correct code: among millions of values, the conv's rounding may carry
    one across the kink of a ReLU. So after a miss, the median over 16 inputs decides. The
    first is the one that missed, so that a fault other than rounding still fails.
    """
    module = copy.deepcopy(module)
    for layer in module.modules():
        if "Dropout" in type(layer).__name__:  # Its mask in float64 is another one.
            layer.eval()
    batch = len(inputs[0])
    few = [
        x[:CHECKED_BATCH] if torch.is_tensor(x) and x.shape[:1] == (batch,) else x for x in inputs
    ]
    if grad:
        freeze_cancelled(module, few)
    fused = models.fuse(module)

    def case(seed: int) -> list[Any]:
        return [fused, module, *(pytree.tree_map_only(Tensor, _shuffled, few) if seed else few)]

    with exact_convs():
        try:
            bridge.check(fused, module, *few, grad=grad, repeatable=False)
        except AssertionError:
            bridge.check_median(case, grad=grad, repeatable=False)


def _shuffled(x: Tensor) -> Tensor:
    """The same values in another order, so that they stay in the range that the module expects."""
    order = torch.randperm(x.numel(), device=x.device)
    return x.flatten()[order].view(x.shape) if x.is_floating_point() else x


def is_accurate(module: nn.Module, inputs: Sequence[Any], grad: bool) -> bool:
    """Whether `check` passes. Its report is printed if not."""
    try:
        check(module, inputs, grad)
    except AssertionError as report:
        print(f"{module}\n{report}", file=sys.stderr)
        return False
    return True


@torch.no_grad()
def check_at_full_size(fused: nn.Module, module: nn.Module, inputs: Sequence[Any]) -> None:
    """Compare with eager torch in float32, with the same random numbers.

    In half precision, we may be three times as far from it as eager is, as in the accuracy rule.
    """

    def result(side: nn.Module, given: Sequence[Any]) -> Tensor:
        torch.manual_seed(0)
        return side(*given).float()

    def distance(side: nn.Module) -> float:
        return float(torch.dist(result(side, inputs), expected) / expected.norm().clamp(min=1e-30))

    is_half = [torch.is_tensor(x) and x.dtype == torch.bfloat16 for x in inputs]
    promoted = [x.float() if half else x for x, half in zip(inputs, is_half, strict=True)]
    expected = result(copy.deepcopy(module).float(), promoted)
    bound = max(TF32_AGREEMENT, 3 * distance(module)) if any(is_half) else TF32_AGREEMENT
    assert (found := distance(fused)) < bound, f"at full size we are {found} from float32 eager"


def is_strict(module: nn.Module, inputs: Sequence[Any]) -> bool:
    """Whether nothing but convs, views and dropout stays in torch."""
    try:
        with torch.no_grad():
            models.fuse(module, strict=True, tune=False)(*inputs)
    except models.FusionError:
        return False
    return True


def peak_bytes(call: Callable[[], Any]) -> int:
    """The most that torch has allocated during the call: inputs too, but no graph's pool."""
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated()


def compare(calls: Mapping[str, Call]) -> Row:
    """The times of the calls, and the peak memory of "ours" over that of "eager"."""
    times = by_events(calls)
    return times | {"memory / eager": peak_bytes(calls["ours"]) / peak_bytes(calls["eager"])}
