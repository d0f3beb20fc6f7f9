import copy
import gc
from types import SimpleNamespace

import pytest
import torch
from fuse_support import net

import bridge
import models
from bridge.op import graphed


@pytest.fixture
def repeatable():
    gc.collect()
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@pytest.fixture
def replays(monkeypatch):
    """Counts them. A mock would keep their graphs alive."""
    count, replay = SimpleNamespace(calls=0), graphed.replay

    def counted(*args):
        count.calls += 1
        return replay(*args)

    monkeypatch.setattr(graphed, "replay", counted)
    return count


@pytest.fixture
def like_eager(device):
    """`scenario(module)` gives the same for a fused module. On a GPU, the last calls replay.

    A scenario runs once in eager torch and once in the kernels.
    """

    def compare(scenario, function, **parts):
        original, sides = net(function, device, **parts), []
        for wrap in (models.fuse, lambda module: module):
            torch.manual_seed(0)
            module, seen = wrap(copy.deepcopy(original)), []
            with bridge.trace() as launches:
                for _ in range(4 if device == "cuda" else 1):
                    module.zero_grad()
                    seen.append([scenario(module), [p.grad for p in module.parameters()]])
            assert bool(launches) == (wrap is models.fuse)
            sides.append(seen)
        torch.testing.assert_close(*sides, equal_nan=True)
        return sides

    return compare
