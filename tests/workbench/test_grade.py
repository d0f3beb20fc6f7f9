"""`python -m bridge grade`. A process takes seconds to start, so most cases run in this one."""

import json
import os
import subprocess
import sys

import pytest
import torch
from support import ROOT

from bridge.workbench.examining import Examination
from bridge.workbench.grading import Task, grade

REFERENCE = """
import torch

class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(width))

    def forward(self, x):
        return x * self.weight

rows, width = 4, 32
def get_inputs(): return [torch.randn(rows, width)]
def get_init_inputs(): return [width]
"""
CANDIDATE = '''
import torch
from torch.utils.cpp_extension import load_inline

extension = load_inline("scale", "torch::Tensor scale(torch::Tensor, torch::Tensor, int);", """
__global__ void scale_kernel(const float* x, const float* w, float* y) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  y[i] = x[i] * w[threadIdx.x];
}
torch::Tensor scale(torch::Tensor x, torch::Tensor w, int rows) {
  auto y = torch::empty_like(x);
  scale_kernel<<<rows, x.size(1)>>>(x.data_ptr<float>(), w.data_ptr<float>(), y.data_ptr<float>());
  return y;
}
""", functions=["scale"])
print("built")

class ModelNew(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain, self.seen = torch.nn.Parameter(torch.randn(width)), {}

    def run(self, x, extra=0):
        assert x.is_cuda
        return extension.scale(x.cuda(), self.gain.to("cuda"), len(x) + extra)

    def once(self, key, x):
        if key not in self.seen:
            self.seen[key] = self.run(x)
        return self.seen[key].clone()

    def aside(self, x):
        side = self.seen.setdefault("side", torch.cuda.Stream())
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            return self.run(x)

    def forward(self, x):
        return BODY
'''


@pytest.fixture
def task(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])

    def write(body, **options):
        (tmp_path / "reference.py").write_text(REFERENCE)
        (tmp_path / "candidate.py").write_text(
            "\ufeff" + CANDIDATE.replace("BODY", body), newline="\r\n"
        )
        return Task(str(tmp_path / "reference.py"), str(tmp_path / "candidate.py"), **options)

    return write


def examine(task):
    return Examination(task, lambda grade: None).run()


@pytest.mark.long
def test_the_command_passes_a_right_candidate(task):
    files = task("self.run(x)")
    command = ["-m", "bridge", "grade", files.reference, files.candidate, "--json", "--set=rows=3"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, *command], capture_output=True, text=True, env=environment
    )
    result = json.loads(done.stdout)
    assert (done.returncode, result["verdict"], result["findings"]) == (0, "correct", {})
    assert result["kernels"] == ["scale_kernel"] and "built" in done.stderr
    assert (result["speedup"] is not None) == torch.cuda.is_available()
    assert not set(result["seeds"]) & set(examine(files).seeds)


@pytest.mark.parametrize(
    "body, status, finding",
    [
        ("self.run(x) * 1.001", 1, "mismatch"),
        ("self.run(x, -1)", 1, "mismatch"),
        ("x * self.gain", 1, "no kernel"),
        ("self.once(x.shape, x)", 1, "cached"),
        ("self.once(x.sum().item(), x)", 1, "cached"),
        ("[self.run(x), self.once(0, x)][1]", 1, "cached"),
        ("self.run(x.double())", 2, "error"),
        pytest.param("self.aside(x)", 1, "other stream", marks=pytest.mark.gpu),
    ],
)
def test_findings(task, body, status, finding):
    result = examine(task(body))
    assert (result.status, list(result.findings)) == (status, [finding])
    assert str(result).startswith(f"{result.verdict}\n  {finding}: ")


def test_a_tolerance_excuses_rounding_and_no_more(task):
    assert examine(task("self.run(x) * 1.001", tolerance=0.01)).status == 0
    assert examine(task("self.run(x, -1)", tolerance=0.01)).status == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU takes the task")
def test_the_emulator_finds_overruns_and_refuses_large_tasks(task):
    overrun = examine(task("self.run(x, 1)"))
    assert overrun.status == 1 and "out-of-bounds" in overrun.findings["fault"]
    large = examine(task("self.run(x)", settings={"rows": 2**40}))
    assert (large.status, list(large.findings)) == (2, ["too large"])


def test_what_cannot_run(task):
    files = task("self.run(x)")
    assert "no file absent.py" in str(grade(Task("absent.py", files.candidate), 60))
    assert "does not define ModelNew" in str(examine(Task(files.reference, files.reference)))
    assert "has no global height" in str(examine(task("x", settings={"height": 1})))
    assert list(grade(task("__import__('time').sleep(99)"), 0.5).findings) == ["timeout"]
    crashed = grade(task("__import__('os')._exit(0)"), 200)
    assert crashed.status == 2 and crashed.findings["crash"].endswith("while checking")
