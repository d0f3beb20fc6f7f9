"""Eight networks from timm, torchvision and transformers, with random weights."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Network(NamedTuple):
    """How to make it, the shape of its input, and roughly what compiling its training takes."""

    make: Callable[[], nn.Module]
    shape: tuple[int, ...]
    compile_seconds: int


def _timm(name: str) -> nn.Module:
    import timm

    return timm.create_model(name)


def _deeplab() -> nn.Module:
    from torchvision.models.segmentation import deeplabv3_resnet50

    return deeplabv3_resnet50(weights=None, weights_backbone=None)


def _hifigan() -> nn.Module:
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    return SpeechT5HifiGan(SpeechT5HifiGanConfig())


def _images(name: str, batch: int, seconds: int) -> tuple[str, Network]:
    return name, Network(functools.partial(_timm, name), (batch, 3, 224, 224), seconds)


NETWORKS = dict(
    [
        _images("densenet121", 64, 280),
        _images("efficientnet_b0", 128, 120),
        _images("mobilenetv3_large_100", 128, 110),
        _images("nfnet_l0", 64, 100),
        _images("resnet50", 128, 70),
        _images("convnext_tiny", 64, 80),
        ("deeplabv3_resnet50", Network(_deeplab, (8, 3, 512, 512), 75)),
        ("hifigan", Network(_hifigan, (16, 64, 80), 60)),
    ]
)


def load(name: str, training: bool, batch: int | None = None) -> tuple[nn.Module, Tensor]:
    """The network and an input, in channels_last: float32 for training, and else bfloat16."""
    make, shape, _ = NETWORKS[name]
    torch.manual_seed(0)
    with torch.device("cuda"):
        network, x = make().train(training), torch.randn(batch or shape[0], *shape[1:])
    layout: Any = torch.channels_last if x.ndim == 4 else torch.preserve_format
    dtype = torch.float32 if training else torch.bfloat16
    return network.to(dtype=dtype, memory_format=layout), x.to(dtype, memory_format=layout)  # type: ignore[call-overload]


def step(side: Callable[..., Any], network: nn.Module, x: Tensor) -> Callable[[], Tensor]:
    """Inference; or if the network is training, forward and backward under autocast."""

    def output() -> Tensor:
        result = side(x)
        return result["out"] if isinstance(result, dict) else result

    def train() -> Tensor:
        for parameter in parameters:
            parameter.grad = None
        with torch.enable_grad():
            with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
                y = output()
            y.float().square().mean().backward()
        return y.detach()

    parameters = list(network.parameters())
    return train if network.training else torch.no_grad()(output)
