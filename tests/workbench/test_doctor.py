"""`python -m bridge doctor` finds each mismatch and prints its fix."""

import dataclasses
import subprocess
import sys

import pytest
from support import ROOT, run_python

from bridge.workbench import doctor
from bridge.workbench.environment import Environment

HEALTHY = Environment(
    driver=(13, 0),
    torch_cuda=(13, 0),
    cupy_wheels={"cupy-cuda13x": (14, 2, 0)},
    cupy_cuda=13,
    cupy_error=None,
    nvrtc=(13, 0),
    packages={"cuda-bindings": (13, 0, 3), "ml_dtypes": (0, 5), "nvidia-cuda-nvrtc": (13, 0)},
)
CUDA_12 = {"cupy_wheels": {"cupy-cuda12x": (14, 3)}, "cupy_cuda": 12}


def test_this_machine_is_healthy():
    command = [sys.executable, "-m", "bridge", "doctor"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    lines = dict(line.split(maxsplit=1) for line in done.stdout.splitlines() if line)
    assert {"driver", "torch", "CuPy", "NVRTC"} <= lines.keys()
    assert lines["kernel"].startswith("ran correctly")


def test_without_cupy_it_prints_the_command_and_nothing_optional_is_imported():
    printed = run_python(
        """
        import sys
        sys.modules["cupy"] = None
        from bridge.workbench.doctor import doctor
        assert not {"IPython", "matplotlib", "torch._dynamo"} & sys.modules.keys()
        assert doctor() == 1
        """
    )
    assert "PROBLEM: CuPy fails to import" in printed
    assert "pip install cupy-cuda1" in printed


def test_a_matching_set_has_no_findings():
    assert HEALTHY.findings() == []


@pytest.mark.parametrize(
    ("changes", "cause", "fix"),
    [
        ({"driver": (12, 4)}, "driver supports only 12.4", "whl/cu126"),
        ({"driver": (11, 8)}, "older than CUDA 12", "driver 525"),
        ({"driver": (12, 8)}, "driver supports only 12.8", "pip install cupy-cuda12x"),
        ({"driver": None, "has_card": True}, "no driver for it", "driver 525"),
        ({"cuda_error": "error 803"}, "cannot start CUDA (error 803)", "nvidia-smi"),
        ({"cuda_error": "no GPU", "visible_devices": ""}, "CUDA_VISIBLE_DEVICES=", "unset"),
        ({"torch_cuda": None}, "torch is built without CUDA", "whl/cu130"),
        ({"cupy_wheels": {}, "cupy_cuda": None}, "CuPy is not installed", "pip install cupy-cuda"),
        ({"cupy_wheels": {"a": (14,), "b": (14,)}}, "both installed", "pip uninstall"),
        (CUDA_12, "CuPy is built for CUDA 12, but torch for CUDA 13", "pip install cupy-cuda"),
        ({"nvrtc": None}, "cannot load NVRTC", "cuda-toolkit[nvrtc,cudart]"),
        (CUDA_12 | {"torch_cuda": (12, 8)}, "NVRTC 13.0", "pip uninstall -y nvidia-cuda-nvrtc &&"),
        ({"packages": {"cuda-bindings": (12, 9)}}, "cuda-bindings is 12.9", "bindings==13.*"),
        ({"cupy_wheels": {"cupy-cuda13x": (13, 6)}}, "refuses bfloat16", "cupy-cuda13x>=14.2"),
        ({"cupy_wheels": {"cupy-cuda13x": (14, 1)}}, "templates again", "cupy-cuda13x>=14.2"),
        ({"packages": {}}, "needs ml_dtypes", "pip install ml_dtypes"),
    ],
)
def test_each_mismatch_has_a_fix(changes, cause, fix, monkeypatch, capsys):
    environment = dataclasses.replace(HEALTHY, **changes)
    finding = environment.findings()[0]
    assert cause in finding.cause
    assert fix in finding.fix

    monkeypatch.setattr(Environment, "detect", lambda: environment)
    assert doctor.doctor() == (0 if finding.minor else 1)
    assert f"{finding.cause}\n    {finding.fix}" in capsys.readouterr().out
