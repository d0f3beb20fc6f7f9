"""CUDA graphs beside the rest: obstacles, failures, memory, threads, streams and edits."""

import copy
import gc
import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from fuse_support import net, randn
from graph_support import WARM, both, images, network, train
from support import much_gpu_memory
from torch import nn
from torch.utils.data import DataLoader

import bridge
import models
from bridge.op import arena, cuda_graph
from cupy_kernels.runtime.kernel import refresh
from cupy_kernels.runtime.source import override

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("error:fuse"),
    pytest.mark.usefixtures("repeatable"),
]


OBSTACLES = {
    "wait for the GPU": lambda m, x: m.layers(x) * x.max().item(),
    "index makes the host wait": lambda m, x: (y := m.layers(x))[y > 0].sum(),
    "from the CPU": lambda m, x: m.layers(x) + torch.rand(5).cuda(),
    "write to an argument": lambda m, x: m.layers(x.relu_()),
    "shares its memory": lambda m, x: (m.layers(x), x[0]),
    "too few": lambda m, x: x.tanh(),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_cannot_replay_runs_as_usual_and_explain_says_why(reason, replays):
    def program(side):
        with torch.no_grad():
            text = models.explain(side, images())
            assert reason in text or "graphs=False" in text, text
            return [(side(x := images()), x) for _ in range(5)]

    both(net(OBSTACLES[reason], layers=network().eval()), program)
    assert not replays.calls


def test_explain_says_what_replays_and_large_passes_do_not():
    assert "the steps above replay as a CUDA graph" in models.explain(network(), images())
    block = nn.Sequential(nn.Conv2d(8, 64, 1), nn.Tanh()).cuda()
    with much_gpu_memory():
        assert "the GPU sets the pace" in models.explain(block, randn(64, 8, 256, 256))


@pytest.mark.parametrize(
    "fault", [lambda: torch.empty(2**50, device="cuda"), torch.cuda.synchronize]
)
def test_a_capture_that_fails_leaves_everything_working(fault, replays, monkeypatch):
    copier = cuda_graph.Copier.__init__

    def program(side):
        with monkeypatch.context() as patch:
            patch.setattr(cuda_graph.Copier, "__init__", lambda *args: (fault(), copier(*args))[1])
            found = [train(side, images()) for _ in range(5)]
        text = models.explain(side, images())
        assert "their capture failed" in text or "graphs=False" in text
        return found

    both(network(nn.Dropout(0.3)), program)
    assert not replays.calls
    both(network(nn.Dropout(0.3)), lambda side: [train(side, images()) for _ in range(5)])
    assert replays.calls


def reserved():
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


@torch.no_grad()
def test_memory_is_shared_bounded_and_freed(replays, monkeypatch):
    def wide():
        layers = [
            nn.Conv2d(3, 64, 1),
            *(m for _ in range(8) for m in (nn.Tanh(), nn.Conv2d(64, 64, 1))),
        ]
        return models.fuse(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1)).cuda(), tune=False)

    def run(side, batch):
        for _ in range(WARM):
            side(randn(batch, 3, 64, 64))

    small, first, second = models.fuse(network().eval()), wide(), wide()
    for _ in range(WARM):
        small(images())
    before = reserved()
    run(first, 24)
    one = reserved() - before
    for side, batch in ((first, 20), (first, 12), (second, 24)):
        run(side, batch)
    assert replays.calls == 5 and one > 2**25 and reserved() - before < 1.3 * one
    del first, second, side
    assert reserved() <= before
    small(images())
    assert replays.calls == 6

    monkeypatch.setattr(arena, "_SHARE_OF_CARD", 1e-4)
    run(large := wide(), 24)
    assert reserved() - before < one / 4
    assert "a third of the GPU's memory" in models.explain(large, randn(24, 3, 64, 64))


def test_other_threads_draw_wait_and_pin_during_captures(replays):
    stop, errors = threading.Event(), []

    def busy():
        try:
            while not stop.is_set():
                with torch.cuda.stream(torch.cuda.Stream()):
                    assert torch.rand(99, device="cuda").max().item() < 1
                assert torch.ones(9).cuda().sum().item() == 9
                torch.cuda.synchronize()
        except Exception as error:
            errors.append(error)

    module, batches = network(), torch.randn(64, 3, 8, 8)
    fused, plain = models.fuse(module), models.fuse(copy.deepcopy(module), graphs=False)
    train(fused, batches[:4].cuda()), train(plain, batches[:4].cuda())
    (thread := threading.Thread(target=busy)).start()
    try:
        for size in (4, 8):
            for x in DataLoader(batches, size, pin_memory=True, num_workers=1):
                x = x.cuda(non_blocking=True)
                torch.testing.assert_close(train(fused, x), train(plain, x))
    finally:
        stop.set()
        thread.join()
    assert not errors and replays.calls >= 20


@torch.no_grad()
def test_streams_and_the_users_own_capture(replays):
    module, x = network().eval(), images()
    fused, graph = models.fuse(module), torch.cuda.CUDAGraph()
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        with torch.cuda.stream(stream):
            for _ in range(WARM + 1):
                late = torch.full_like(x, torch.nan)
                torch.cuda._sleep(2_000_000)
                torch.testing.assert_close(fused(late.copy_(x)), module(x))
    with torch.cuda.graph(graph, stream=stream):
        y = fused(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, module(x))
    assert replays.calls == 4


def test_gradients_leave_while_earlier_layers_still_wait_for_theirs(replays):
    layers = [m for _ in range(8) for m in (nn.Linear(64, 64), nn.Tanh())]
    fused, events = models.fuse(nn.Sequential(*layers).cuda()), []
    layers[-2].weight.register_post_accumulate_grad_hook(lambda _: events.append("gradient"))
    replay = torch.cuda.CUDAGraph.replay
    with (
        mock.patch.object(cuda_graph, "dist"),
        mock.patch.object(
            torch.cuda.CUDAGraph, "replay", lambda g: events.append("graph") or replay(g)
        ),
    ):
        for _ in range(WARM + 1):
            events.clear()
            train(fused, randn(4, 64))
    assert events[:3] == ["graph", "graph", "gradient"] and events.count("graph") >= 4


@torch.no_grad()
def test_traces_and_edits_reach_a_replayed_module(replays):
    fused, x = models.fuse(network().eval()), images()
    before = [fused(x) for _ in range(WARM)][-1]
    with bridge.trace() as launches, bridge.debug():
        fused(x)
    source = next(launch.kernel.source for launch in launches if "tanh" in launch.name)
    try:
        override(source.name, source.text.replace("op::Tanh", "op::Sigmoid"))
        refresh()
        edited = [fused(x) for _ in range(WARM)]
    finally:
        override(source.name, None)
        refresh()
    assert edited[0].equal(edited[-1]) and not edited[0].equal(before) and fused(x).equal(before)
    assert replays.calls == 2


def test_flows_and_attention_replay_inside_a_network(replays):
    def forward(m, x):
        z, log_det = m.flow(m.layers(x))
        tokens = z.repeat(1, 16).view(4, 2, 5, 8)
        return F.scaled_dot_product_attention(tokens, tokens, tokens, dropout_p=0.2).sum() + log_det

    both(
        net(forward, layers=network(), flow=models.PlanarFlow(5, 2)),
        lambda side: [train(side, images()) for _ in range(5)],
        rtol=1e-4,
        atol=1e-4,
    )
    assert replays.calls == 3
