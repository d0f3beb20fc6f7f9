"""sbi's estimators, its training loop, and a larger flow of zuko's, with and without `fuse_flow`.

sbi takes seconds to import, so only the workers do.
"""

import copy
import math
import warnings
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

import bridge
import models

from .cold_start import first_call
from .flows_measure import Setup, compiled_side, is_accurate, perturb, require_close, with_gpu_time
from .harness import Compiler, Measure, Row
from .timing import by_clock, warmed

ESTIMATORS = ("maf", "nsf", "zuko_maf", "zuko_nsf")
AUTOREGRESSIVE = ("maf", "zuko_maf", "zuko_nsf")
JOBS = ("training", "log_prob", "sample")
PARAMETERS, OBSERVABLES = 10, 20
BATCH, ROWS = 200, 10_000
TRAINING_SHARE = 0.9  # sbi validates on the rest.


def simulate(rows: int, device: str = "cpu") -> tuple[Tensor, Tensor]:
    """Parameters and what is observed of them."""
    theta = torch.randn(rows, PARAMETERS, device=device)
    noise = torch.randn(rows, OBSERVABLES, device=device)
    return theta, torch.cat([theta, theta.sin()], 1) + noise / 2


def builder(name: str, setup: Setup) -> Callable[[Tensor, Tensor], Any]:
    """sbi's own defaults: 5 transforms, with 50 hidden units."""
    from sbi.neural_nets import posterior_nn

    warnings.filterwarnings("ignore", "Maximum number of epochs")
    torch.distributions.Distribution.set_default_validate_args(False)  # It waits for the GPU.
    return posterior_nn(name, hidden_features=setup.size(50, 12), num_transforms=setup.size(5, 2))


def build_estimator(name: str, setup: Setup) -> Any:
    """An estimator on the device, with parameters such as training might leave."""
    return perturb(builder(name, setup)(*simulate(1000))).to(setup.device)


def wide_nsf(setup: Setup) -> Any:
    """zuko's NSF at dim 64, behind sbi's interface."""
    import zuko
    from sbi.neural_nets.estimators import ZukoFlow

    dim, context, hidden = setup.size(64, 5), 16, setup.size(256, 12)
    flow = zuko.flows.NSF(dim, context, transforms=3, hidden_features=(hidden, hidden))
    estimator = ZukoFlow(flow, nn.Identity(), torch.Size([dim]), torch.Size([context]))
    return perturb(estimator).to(setup.device)


class Loss(nn.Module):
    """An estimator's loss as a module, so that a check compares its parameters' gradients too."""

    def __init__(self, estimator: nn.Module) -> None:
        super().__init__()
        self.estimator: Any = estimator

    def forward(self, theta: Tensor, x: Tensor) -> Tensor:
        return self.estimator.loss(theta, x)


def job_inputs(estimator: Any, job: str, setup: Setup) -> list[Tensor]:
    """Rows of parameters, and a context for each."""
    rows = setup.size(BATCH if job == "training" else ROWS, 16)
    return [
        setup.randn(rows, *shape) for shape in (estimator.input_shape, estimator.condition_shape)
    ]


def job_call(estimator: Any, job: str, theta: Tensor, x: Tensor) -> Callable[[], Tensor]:
    """The public call of a job. Training is the loss and its backward, with no optimiser."""
    parameters, sample_shape = list(estimator.parameters()), torch.Size([len(theta)])
    batched, observed = theta[None], x[:1]

    @torch.enable_grad()
    def training() -> Tensor:
        for parameter in parameters:
            parameter.grad = None
        losses = estimator.loss(theta, x)
        losses.mean().backward()
        return losses.detach()

    @torch.no_grad()
    def log_prob() -> Tensor:
        return estimator.log_prob(batched, x)

    @torch.no_grad()
    def sample() -> Tensor:
        return estimator.sample(sample_shape, observed)

    return {"training": training, "log_prob": log_prob, "sample": sample}[job]


def seeded(call: Callable[[], Tensor]) -> Tensor:
    """The result of a call, with the same random numbers each time."""
    torch.manual_seed(1)
    return call()


def check_job(ours: Any, library: Any, job: str, theta: Tensor, x: Tensor) -> None:
    """The accuracy rule. Samples are judged by the noise that they map back to in float64."""
    if job == "training":
        # Now and then rounding carries a value across a knot or a kink, where gradients jump.
        def case(seed: int) -> list[Any]:
            return [Loss(ours), Loss(library), torch.randn_like(theta), torch.randn_like(x)]

        bridge.check_median(case, seeds=3, grad=True)
        return
    exact = copy.deepcopy(library).double()
    found, eager = (seeded(job_call(side, job, theta, x)) for side in (ours, library))
    if job == "log_prob":
        bridge.check_tensors(found, job_call(exact, job, theta.double(), x.double())(), eager)
        return
    with torch.no_grad():
        found, eager = (
            exact.inverse_transform(samples[:, 0].double(), x[:1].double()).float()
            for samples in (found, eager)
        )
    bridge.check_tensors(found, seeded(partial(torch.randn_like, theta)).double(), eager)


def estimator_case(name: str, job: str, setup: Setup) -> Measure:
    """One job of one estimator, fused and as the library runs it."""
    library = build_estimator(name, setup)
    ours, inputs = models.fuse_flow(copy.deepcopy(library)), job_inputs(library, job, setup)
    estimators = {"ours": ours, "library": library}
    calls = {side: warmed(job_call(each, job, *inputs)) for side, each in estimators.items()}
    accurate = is_accurate(partial(check_job, ours, library, job, *inputs))
    measure = with_gpu_time(calls, "ours", "library")
    return lambda: measure() | {"accurate": accurate}


def compile_job(estimator: Any, job: str, compiler: Callable[[Any], Any]) -> None:
    """Put torch.compile into the estimator.

    Sampling unrolls to 50 passes, which take many minutes to compile as one graph. So there one
    graph holds a layer's passes, and serves all layers; in a CUDA graph, entering it is free.
    """
    if job != "sample":
        method = "loss" if job == "training" else job
        setattr(estimator, method, compiler(getattr(estimator, method)))
    elif hasattr(estimator.net, "_transform"):
        for layer in estimator.net._transform.modules():
            if hasattr(layer, "autoregressive_net") or hasattr(layer, "transform_net"):
                layer.inverse = compiler(layer.inverse)
    else:
        invert = compiler(lambda layer, y, context: layer(context).inv(y))

        def sample(shape: torch.Size, condition: Tensor) -> Tensor:
            context = estimator.embedding_net(condition)
            y = estimator.net.base(context).expand(context.shape[:-1]).rsample(shape)
            for layer in reversed(estimator.net.transform.transforms):
                y = invert(layer, y, context)
            return y

        estimator.sample = sample


def compiled_case(name: str, job: str, setup: Setup, compiler: Compiler) -> Measure:
    """The same job under torch.compile."""
    estimator = build_estimator(name, setup)
    call = job_call(estimator, job, *job_inputs(estimator, job, setup))
    expected = seeded(call)
    # nflows' spline picks out the values within its bounds, whose number differs in every call.
    compile_job(estimator, job, partial(compiler, dynamic=None if name == "nsf" else False))
    compiled = compiler.warmed(call)
    require_close(seeded(compiled), expected)
    return compiled_side(compiled, compiler)


def wide_case(setup: Setup) -> Measure:
    """Sampling beside the density, where the library needs 64 passes through each layer."""
    library = wide_nsf(setup)
    ours, inputs = models.fuse_flow(copy.deepcopy(library)), job_inputs(library, "sample", setup)
    jobs = ("log_prob", "sample")
    calls = {f"ours {job}": warmed(job_call(ours, job, *inputs)) for job in jobs}
    accurate = [is_accurate(partial(check_job, ours, library, job, *inputs)) for job in jobs]
    sides = calls | {"library log_prob": job_call(library, "log_prob", *inputs)}
    return lambda: by_clock(sides) | {"accurate": all(accurate)}


class Training:
    """sbi's `NPE`, which each call trains for one more epoch, with its validation."""

    def __init__(
        self, build: Callable[..., Any], data: tuple[Tensor, Tensor], device: str, threads: int = 1
    ) -> None:
        from sbi.inference import NPE

        unlogged = SimpleNamespace(log_metric=lambda **_: None, flush=lambda: None)
        self.npe = NPE(None, build, device, tracker=unlogged, show_progress_bars=False)
        self.npe.append_simulations(*data, data_device=str(data[0].device))
        self.threads, self.epochs = threads, 0
        self.first_loss = seeded(self)

    def __call__(self) -> Tensor:
        before, self.epochs = torch.get_num_threads(), self.epochs + 1
        torch.set_num_threads(self.threads)
        self.npe.train(BATCH, max_num_epochs=self.epochs, resume_training=self.epochs > 1)
        torch.set_num_threads(before)
        return torch.tensor(self.npe.summary["validation_loss"][-1])


def npe_case(setup: Setup) -> Measure:
    """The whole of ``NPE.train`` with a MAF, for each batch that it trains on."""
    build, batches = builder("maf", setup), setup.size(36, 2)
    data = simulate(math.ceil(batches * BATCH / TRAINING_SHARE))
    moved = data[0].to(setup.device), data[1].to(setup.device)

    def fused(theta: Tensor, x: Tensor) -> Any:
        return models.fuse_flow(build(theta, x))

    sides = {
        "ours": Training(fused, moved, setup.device),
        "ours, data on CPU": Training(fused, data, setup.device),
        "sbi": Training(build, moved, setup.device),
        "sbi, data on CPU": Training(build, data, setup.device),
        "sbi on 1 core": Training(build, data, "cpu"),
        "sbi on 4 cores": Training(build, data, "cpu", threads=setup.size(4, 1)),
    }
    losses = sides["ours"].first_loss, sides["sbi"].first_loss
    accurate = is_accurate(partial(torch.testing.assert_close, *losses, rtol=1e-4, atol=0))

    def measure() -> Row:
        row = {name: epoch / batches for name, epoch in by_clock(sides).items()}
        return row | {"accurate": accurate}

    return measure


_COLD_SETUP = """
import models
from benchmarks.flows_sbi import Setup, build_estimator, job_call, job_inputs
estimator = build_estimator({name!r}, Setup())
inputs = job_inputs(estimator, "training", Setup())
"""


def first_call_case(name: str) -> Measure:
    """`fuse_flow` and the first loss and backward, in a new process with empty caches."""
    call = 'job_call(models.fuse_flow(estimator), "training", *inputs)()'
    seconds = first_call(_COLD_SETUP.format(name=name), call, limit=30)
    return lambda: {"first call s": seconds()}
