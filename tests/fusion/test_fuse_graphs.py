"""CUDA graphs replay, and nothing but the clock can tell."""

import contextlib
import copy

import pytest
import torch
from fuse_support import net
from graph_support import WARM, both, images, network, train, warm
from torch import nn
from torch.utils.checkpoint import checkpoint

import bridge
import models
from bridge.op import arena, cuda_graph

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("error:fuse"),
    pytest.mark.usefixtures("repeatable"),
]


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
    begin = arena.GraphCapture.next_graph
    monkeypatch.setattr(
        arena.GraphCapture,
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


def test_a_backward_that_keeps_nothing_may_run_twice():
    def program(side):
        for _ in range(WARM + 2):
            loss = side(x := images(requires_grad=True)).sum()
            loss.backward(), loss.backward()
        return x.grad

    both(net(lambda m, x: -x.flip(0).flip(1).roll(1, 2).flip(3)), program)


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
