import gc
from types import SimpleNamespace

import pytest
import torch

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
