"""Fused modules under the rest of torch: autocast, compile, graphs, checkpoints and torch.func."""

import copy

import pytest
import torch
from fuse_support import PLACE, Net, assert_alike, assert_same, conv, randn
from torch import nn
from torch.utils.checkpoint import checkpoint

import bridge
import models


def make(device):
    """One block for all tests here, so that they share its kernels."""
    parts = {"conv": conv(8, bias=False), "norm": nn.BatchNorm2d(8), "gain": 2.0}
    return Net(lambda m, x: m.norm(m.conv(x)).relu_() * m.gain, **parts).to(device)


def step(side, x):
    """The output, every gradient and the buffers."""
    y = side(x)
    upstream = torch.arange(y.numel(), device=y.device).sin().view(y.shape)
    return [y, *torch.autograd.grad(y, list(side.parameters()), upstream), *side.buffers()]


def assert_steps_alike(side, module, x):
    """`side` runs `module` in our kernels, by the accuracy rule."""
    eager, exact = copy.deepcopy(module), copy.deepcopy(module).double()
    with bridge.trace() as launches:
        ours = step(side, x)
    bridge.check_tensors(ours, step(exact, x.double()), step(eager, x))
    assert launches


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_gives_eagers_dtypes_and_accuracy(dtype):
    module = nn.Sequential(
        *(conv(8), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 4, 1), nn.Softmax(1), nn.Tanh())
    ).to(PLACE)

    class Autocast(nn.Sequential):
        def forward(self, x):
            with torch.autocast(PLACE, dtype):
                return super().forward(x)

    fused, eager = Autocast(models.fuse(module, strict=True)), Autocast(module)
    bridge.check_median(
        lambda _: (fused, eager, randn(2, 3, 9, 9)), seeds=5, grad=True, repeatable=False
    )
    x = randn(2, 3, 9, 9)
    assert_alike(fused(x), eager(x))


def test_grad_scaler_sees_an_overflow(device):
    module = nn.Sequential(conv(8), nn.ReLU()).to(device)
    fused, optimizer = models.fuse(module), torch.optim.SGD(module.parameters(), lr=0.1)
    before, x = copy.deepcopy(module.state_dict()), randn(2, 3, 6, 6, device=device)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**30)
    with torch.autocast(device, torch.float16):
        loss = fused(x).float().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**29
    assert all(value.equal(before[key]) for key, value in module.state_dict().items())


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_compile_with_fullgraph(backend, device):
    module = make(device)
    compiled = torch.compile(models.fuse(module), fullgraph=True, backend=backend)
    assert_steps_alike(compiled, module, randn(2, 3, 6, 6, device=device))


def test_a_compiled_module_follows_changes():
    module = make(PLACE)
    fused = models.fuse(module)
    compiled = torch.compile(lambda x: fused(x) + 0, fullgraph=True, backend="eager")
    changes = [module.train, lambda: setattr(module, "gain", 5.0), module.eval, module.eval]
    for change, batch in zip(changes, (2, 2, 2, 3), strict=True):
        change()
        x = randn(batch, 3, 6, 6)
        assert_same(compiled(x), copy.deepcopy(module)(x))


def test_many_modules_compile_with_nested_results():
    x = randn(2, 3)
    for _ in range(torch._dynamo.config.recompile_limit + 1):
        module = Net(lambda m, x, gain: {"both": (x * gain, [x.exp()])})
        compiled = torch.compile(models.fuse(module), fullgraph=True, backend="eager")
        assert_same(compiled(x, gain=2.0), module(x, gain=2.0))


def test_the_backend_fuses_what_fx_cannot_trace(device):
    module = make(device)
    module.function = lambda m, x: (
        m.norm(m.conv(x)).relu_() * m.gain if x.sum() > 0 else m.norm(m.conv(-x)).relu_() * m.gain
    )
    compiled = torch.compile(module, backend=models.fuse_backend)
    for batch, sign in ((2, 1), (2, -1), (3, 1)):
        assert_steps_alike(compiled, module, randn(batch, 3, 6, 6, device=device) + sign)


def test_the_backend_keeps_writes_and_contexts():
    def function(x, total):
        total += x.amax(0)
        with torch.no_grad():
            frozen = x.tanh()
        with torch.autocast(PLACE, torch.bfloat16):
            product = (x * 2) @ x.T
        return x * frozen / x.shape[0], frozen, product, x.max(1).indices

    compiled = torch.compile(function, backend=models.fuse_backend, dynamic=True)
    for rows in (3, 5):
        x, totals = randn(rows, 4, requires_grad=True), [torch.zeros(4, device=PLACE) for _ in "ab"]
        ours, eager = compiled(x, totals[0]), function(x, totals[1])
        assert_same([ours, totals[0]], [eager, totals[1]])
        assert [y.requires_grad for y in ours] == [y.requires_grad for y in eager]


@pytest.mark.gpu
def test_cuda_graphs_replay_a_training_step():
    module, x = make("cuda"), randn(2, 3, 6, 6)
    fused, graph = models.fuse(module), torch.cuda.CUDAGraph()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        step(fused, x)
    with torch.cuda.graph(graph, stream=side):
        results = step(fused, x)
    x.normal_()
    eager, exact = copy.deepcopy(module), copy.deepcopy(module).double()
    graph.replay()
    bridge.check_tensors(results, step(exact, x.double()), step(eager, x))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_activation_checkpointing(reentrant, inside, device):
    module = make(device)
    eager, x = copy.deepcopy(module), randn(2, 3, 6, 6, device=device, requires_grad=True)

    def checkpointed(block):
        return Net(lambda m, x: checkpoint(m.block, x, use_reentrant=reentrant), block=block)

    sides = [checkpointed(module if inside else models.fuse(module)), checkpointed(eager)]
    if inside:
        sides[0] = models.fuse(sides[0])
    for side in sides:
        side(x).sin().sum().backward()
    assert_same(*([m.norm.weight.grad, *m.buffers()] for m in (module, eager)))


def test_inference_mode_and_then_training(device):
    module, x = make(device), randn(2, 3, 6, 6, device=device)
    fused = models.fuse(module)
    with torch.inference_mode():
        assert_same(fused(x.clone()), copy.deepcopy(module)(x))
    assert_steps_alike(fused, module, x)


def test_second_derivatives(device):
    module = nn.Sequential(conv(2), nn.Tanh(), nn.Softmax(1)).to(device).double()
    x = randn(1, 3, 3, 4, device=device, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(models.fuse(module), x, fast_mode=True, nondet_tol=1e-12)


def test_torch_func_gives_the_right_answer(device):
    module, x = make(device).eval(), randn(2, 3, 6, 6, device=device)
    weights = {name: value.detach() * 2 for name, value in module.named_parameters()}
    transforms = [
        lambda side: torch.func.grad(lambda x: side(x).sum())(x),
        lambda side: torch.func.vmap(side)(x[:, None]),
        lambda side: torch.func.jvp(side, (x,), (x,)),
        lambda side: torch.func.functional_call(side, weights, x),
    ]
    for transform in transforms:
        assert_same(transform(models.fuse(module)), transform(module))
    with pytest.raises(models.FusionError, match=r"under torch\.func"):
        transforms[0](models.fuse(module, strict=True))
