"""CUDA graphs replay, and nothing but the clock can tell. The reference is `graphs=False`."""

import contextlib
import copy
import gc
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from fuse_support import net, randn
from support import much_gpu_memory
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import bridge
import models
from bridge.op import arena, cuda_graph, graphed
from cupy_kernels.runtime.kernel import refresh
from cupy_kernels.runtime.source import override

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:fuse")]
WARM = 3


def network(*more):
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.SiLU(), *more),
        *(nn.Conv2d(8, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8 * 4 * 4, 5)),
    ).cuda()


def images(batch=4, **options):
    return randn(batch, 3, 8, 8, **options)


@pytest.fixture(autouse=True)
def _repeatable():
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


def train(side, x):
    side.zero_grad()
    y = side(x)
    y.sin().sum().backward()
    return [y.detach(), *(p.grad for p in side.parameters())]


def warm(side):
    for _ in range(WARM):
        train(side, images())
    side.zero_grad()


def both(module, program, **tolerance):
    """Runs `program(side)` with and without graphs, and compares all that it gives and leaves."""
    found = []
    for graphs in (True, False):
        side = models.fuse(copy.deepcopy(module), graphs=graphs)
        torch.manual_seed(1)
        found.append([program(side), dict(side.state_dict()), torch.cuda.get_rng_state()])
    torch.testing.assert_close(*found, **(tolerance or {"rtol": 1e-5, "atol": 1e-5}))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("stage_bytes", [2**25, 64])
def test_training_holds_every_result_and_gradient(autocast, stage_bytes, replays, monkeypatch):
    monkeypatch.setattr(cuda_graph, "_STAGE_BYTES", stage_bytes)

    def program(side):
        optimizer, kept = torch.optim.SGD(side.parameters(), 0.01), []
        for _ in range(7):
            x = images(requires_grad=True)
            with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
                y = side(x)
            optimizer.zero_grad()
            y.float().sin().sum().backward()
            optimizer.step()
            kept += [y, x.grad, *(p.grad for p in side.parameters())]
        return kept

    both(network(nn.Dropout(0.3)), program, rtol=0, atol=0)
    assert replays.calls == 5


def test_dropout_does_not_depend_on_when_the_capturing_stream_runs(replays, monkeypatch):
    begin = arena.Capture.next_graph
    monkeypatch.setattr(
        arena.Capture,
        "next_graph",
        lambda capture: (capture.graphs or torch.cuda._sleep(10**9), begin(capture)),
    )

    def program(side):
        found = [train(side, images()) for _ in range(WARM)]
        return found, torch.cuda.current_stream().synchronize() or side_stream.query()

    side_stream = arena._side_stream(0, torch.cuda.current_stream().cuda_stream)[0]
    both(network(nn.Dropout(0.3)), program)
    assert replays.calls == 1


def test_a_replayed_step_follows_the_accuracy_rule(replays):
    module, x = network(), images()
    warm(fused := models.fuse(module))
    eager, exact = copy.deepcopy(module), copy.deepcopy(module).double()
    bridge.check_tensors(train(fused, x), train(exact, x.double()), train(eager, x))
    assert replays.calls == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_over_several_shapes_and_addresses(mode, replays):
    def program(side):
        with mode():
            return [side(images(9)[1 : 1 + batch]) for batch in (4, 7, 1) * 4]

    both(network().eval(), program)
    assert replays.calls == 6


def test_several_forwards_before_a_backward_and_accumulation(replays):
    def program(side):
        warm(side)
        for _ in range(2):
            results = [side(images()) for _ in range(6)]
            side(images())  # Never differentiated.
            sum(y.sin().sum() for y in results[::2]).backward()
            results[1].sum().backward()
        return [*results, *(p.grad for p in side.parameters())]

    both(network(nn.Dropout(0.3)), program)
    assert replays.calls >= 6


@pytest.mark.parametrize("stage_bytes", [2**25, 64])
@pytest.mark.parametrize("kind", ["retained", "penalty", "traced", "moved"])
def test_an_unusual_backward_of_a_replayed_forward(kind, stage_bytes, replays, monkeypatch):
    monkeypatch.setattr(cuda_graph, "_STAGE_BYTES", stage_bytes)

    def program(side):
        for step in range(WARM + 1):
            side.zero_grad()
            loss = side(x := images(requires_grad=True)).sin().sum()
            if step < WARM:
                loss.backward()
        side(images(2))  # The buffers and the generator move on.
        if kind == "retained":
            loss.backward(retain_graph=True)
        if kind == "penalty":
            loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        if kind == "moved":
            side[-1].weight.data = side[-1].weight.data.clone()
        with bridge.trace() if kind == "traced" else contextlib.nullcontext():
            loss.backward()
        return [x.grad, *(p.grad for p in side.parameters()), *train(side, images())]

    module = network(nn.Dropout(0.3))
    nn.utils.parametrizations.spectral_norm(module[0])
    both(module, program, rtol=1e-4, atol=1e-4)
    assert replays.calls >= 2


def test_what_eager_refuses_is_refused():
    warm(fused := models.fuse(network()))
    loss = fused(images()).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    loss = fused(images()).sum()
    with torch.no_grad():
        fused[-1].weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


CHANGES = {
    "data": lambda m: setattr(m[0].weight, "data", torch.randn_like(m[0].weight)),
    "in place": lambda m: m[0].weight.data.mul_(2),
    "to": lambda m: m.to(memory_format=torch.channels_last),
    "to, on the original": lambda m: m[0].cpu().cuda(),
    "load": lambda m: m.load_state_dict(network().state_dict()),
    "assign": lambda m: m.load_state_dict(network().state_dict(), assign=True),
    "eval": lambda m: m.eval(),
    "frozen": lambda m: m[0].weight.requires_grad_(False),
    "tensor hook": lambda m: m[0].weight.register_hook(torch.neg),
    "hook": lambda m: m[2].register_forward_hook(lambda module, args, y: -y),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect_at_once_and_replay_resumes(name, replays):
    def program(side):
        warm(side)
        CHANGES[name](side)
        return [train(side, images()) for _ in range(6)]

    with pytest.warns(match="has a hook") if name == "hook" else contextlib.nullcontext():
        both(network(), program)
    assert replays.calls > 2 or name == "hook"


def test_an_annealed_number_and_a_state_that_is_replaced_replay(replays):
    def forward(m, x):
        m.count += 1
        m.state = (m.layers(x) / m.temperature + m.state).tanh()
        return m.state * 2

    def program(side):
        with torch.no_grad():
            return [
                setattr(side, "temperature", 1 + step / 7) or side(images()) for step in range(16)
            ]

    buffers = {"state": nn.Buffer(torch.zeros(4, 5)), "count": nn.Buffer(torch.zeros(()))}
    both(net(forward, layers=network().eval(), **buffers), program)
    assert replays.calls > 4


def test_returned_features_stay_on_the_graph(replays):
    def forward(m, x):
        features = m.body(x)
        return features, m.head(features), m.other(features)

    def program(side):
        found = []
        for step in range(7):
            side.zero_grad()
            features, logits, other = side(images())
            features.retain_grad()
            (logits.sin().sum() + (other.sum() if step < 5 else 0)).backward()
            found += [features.grad, *(p.grad for p in side.parameters())]
        return found

    both(net(forward, body=network()[:3], head=network()[3:], other=network()[3:]), program)
    assert replays.calls >= 10


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(reentrant):
    def program(side):
        for _ in range(5):
            x = images(requires_grad=True)
            checkpoint(side, x, use_reentrant=reentrant).sin().sum().backward()
        return [x.grad, *(p.grad for p in side.parameters())]

    both(network(nn.Dropout(0.3)), program)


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
