"""Random modules do what they do in eager torch, as far as their caller can tell."""

import itertools
import warnings
from contextlib import nullcontext

import pytest
import torch
from fuse_support import FUZZ, PLACE, assert_alike
from hypothesis import HealthCheck, Phase, assume, given, note, seed, settings
from hypothesis.errors import UnsatisfiedAssumption
from programs import programs

import bridge
import models


class Run:
    """One call of a module, and all that the caller sees of it."""

    def __init__(self, program, module, call, number, device):
        torch.manual_seed(number)
        self.call, self.module = call, module.train(call.training)
        self.leaves, self.inputs = program.inputs(call.batch, device)
        with (
            torch.set_grad_enabled(call.grad_mode),
            torch.autocast(device, enabled=program.autocast),
        ):
            self.results = module(*self.inputs)
        tensors = [*self.results, *self.inputs, *module.buffers()]
        self.values = [tensor.detach().clone() for tensor in tensors]
        self.facts = {
            "requires_grad": [tensor.requires_grad for tensor in tensors],
            "memory": [_relation(*pair) for pair in itertools.combinations(tensors, 2)],
            "next random number": torch.rand((), device=device).item(),
        }

    def gradients(self):
        """Of the inputs, the results and the parameters, by name."""
        for index in self.call.written:
            tensor = (*self.inputs, *self.results)[index]
            (tensor if self.call.tracked else tensor.detach()).mul_(-0.5)
        named = dict(zip("xy", self.leaves, strict=True)) | dict(self.module.named_parameters())
        # A second derivative goes through what backward keeps, and a chain keeps no result.
        if self.call.backward != "penalty":
            named |= {f"result {index}": result for index, result in enumerate(self.results)}
        named = {name: tensor for name, tensor in named.items() if tensor.requires_grad}
        used = [self.results[index] for index in self.call.used]
        losses = [(y * torch.randn(y.shape).to(y)).sum() for y in used if y.requires_grad]
        if losses and self.call.backward != "each":
            losses = [sum(losses)]
        if losses and self.call.backward == "penalty":
            slopes = _gradients(losses[0], named, create_graph=True)
            losses[0] += sum(g.square().mean() for g in slopes.values() if g is not None)
        return {
            f"{name} in pass {index}": gradient
            for index, loss in enumerate(losses)
            for name, gradient in _gradients(loss, named).items()
        }


def _gradients(loss, named, **options):
    found = torch.autograd.grad(loss, list(named.values()), allow_unused=True, **options)
    return dict(zip(named, found, strict=True))


def _relation(a, b):
    if a.untyped_storage().data_ptr() != b.untyped_storage().data_ptr():
        return None
    return "same" if a is b else a.data_ptr() - b.data_ptr()


def assert_near(ours, eager, epsilon):
    """To half of the digits: these faults are not subtle, and accuracy has tests of its own."""
    peaks = [t.nan_to_num(0, 0, 0).abs().max().item() for t in eager.values() if t is not None]
    atol = epsilon**0.5 * max([1, *peaks])
    missing = [[name for name in side if side[name] is None] for side in (ours, eager)]
    assert missing[0] == missing[1], missing
    torch.testing.assert_close(ours, eager, rtol=0, atol=atol, equal_nan=True)


def check_program(program, device, launches):
    eager, fused = program.module(device), models.fuse(program.module(device))
    # On a GPU, the third call of a kind and those after it replay a CUDA graph.
    repeats = 5 if device == "cuda" else 1
    calls = [call for call in program.calls for _ in range(repeats)]
    coarsest = torch.bfloat16 if program.autocast else program.dtype
    epsilon = max(torch.finfo(coarsest).eps, torch.finfo().eps * ("float()" in program.source))
    for number, call in enumerate(calls):
        try:
            theirs = Run(program, eager, call, number, device)
        except (RuntimeError, ValueError):
            assume(number)
            return
        try:
            expected = theirs.gradients()
        except RuntimeError:  # Many writes are errors to autograd.
            expected = None
        # A call that is traced does not replay.
        with nullcontext([]) if number % repeats else bridge.trace() as traced:
            ours = Run(program, fused, call, number, device)
        launches += traced
        assert_alike(ours.results, theirs.results)
        for name, fact in theirs.facts.items():
            assert ours.facts[name] == fact, name
        assert_near(dict(enumerate(ours.values)), dict(enumerate(theirs.values)), epsilon)
        if expected is not None:
            assert_near(ours.gradients(), expected, epsilon)


def check_programs(count, device, batch):
    """Returns how many of the programs launched a kernel."""
    passed, failed = {}, []

    @seed(f"{FUZZ} {batch}")
    @settings(
        max_examples=count,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate, Phase.shrink] if FUZZ else [Phase.generate],
    )
    @given(programs())
    def check(program):
        assume(failed or program.source not in passed)  # Hypothesis often varies only the calls.
        note(program.source)
        launches = []
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                check_program(program, device, launches)
            except UnsatisfiedAssumption:
                raise
            except Exception:
                failed.append(program)  # From here on it shrinks, and may try anything again.
                raise
        passed[program.source] = bool(launches)

    check()
    assert len(passed) == count
    return sum(passed.values())


@pytest.mark.long
@pytest.mark.parametrize("batch", range(12 if FUZZ else 2))
def test_random_programs_in_kernels(batch, device):
    count = 100 if FUZZ else 10
    assert check_programs(count, device, f"kernels {batch}") > count / 2


@pytest.mark.parametrize("batch", range(36 if FUZZ else 2))
def test_random_programs(batch, planning_only):
    check_programs(250 if FUZZ else 30, PLACE, batch)
