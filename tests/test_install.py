"""Set-up follows the driver, and what a machine cannot do is said in a sentence."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from support import ROOT, run_python

from bridge.workbench import environment
from cupy_kernels.runtime import driver, gcc
from examples import demo

BANNER = "| NVIDIA-SMI 550.54.15    Driver Version: 550.54.15    CUDA Version: {}    |"


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Put a program that prints a given text first on the PATH."""
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def install(name, text):
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{text}'\n")
        (tmp_path / name).chmod(0o755)

    return install


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(
    ("cuda", "build"), [("12.4", "cu126"), ("12.8", "cu128"), ("12.10", "cu128"), ("13.0", None)]
)
def test_make_takes_the_torch_that_the_driver_can_run(cuda, build, program, tmp_path):
    program("nvidia-smi", BANNER.format(cuda))
    command = ["make", "--dry-run", "setup", f"VENV={tmp_path}/venv"]
    lines = subprocess.check_output(command, cwd=ROOT, text=True, env={"PATH": os.environ["PATH"]})
    first = next(line for line in lines.splitlines() if "pip install" in line)
    assert first.rstrip().endswith(f"/whl/{build}" if build else " torch")


def test_the_library_answers_where_nvidia_smi_fails(program, monkeypatch):
    program("nvidia-smi", "Failed to initialize NVML: Driver/library version mismatch")
    monkeypatch.setattr(driver, "_ask_library", lambda: (12, 2))
    assert driver.supported_cuda() == (12, 2)


@pytest.mark.parametrize(("kind", "is_card"), [("0x030200", True), ("0x020000", False)])
def test_a_card_is_seen_without_its_driver(kind, is_card, tmp_path, monkeypatch):
    (tmp_path / "slot").mkdir()
    (tmp_path / "slot" / "vendor").write_text("0x10de\n")
    (tmp_path / "slot" / "class").write_text(f"{kind}\n")
    monkeypatch.setattr(driver, "_PCI_DEVICES", tmp_path)
    assert driver.has_card() == is_card


def test_the_demo_says_why_it_cannot_use_the_gpu(program, monkeypatch, capsys):
    program("nvidia-smi", BANNER.format("12.4"))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(environment, "_cuda_error", lambda: "the driver is too old")
    assert demo.choose_device() == "cpu"
    printed = capsys.readouterr().out
    assert "The GPU cannot be used: torch is built for CUDA 13" in printed
    assert "whl/cu126" in printed
    assert "No GPU" not in printed


def test_the_demo_says_what_it_skips(program, monkeypatch, capsys):
    for name in ("g++", "c++"):
        program(name, "g++ (GCC) 9.4.0\nCopyright (C) 2019 Free Software Foundation, Inc.")
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(gcc, "compiler", gcc.compiler.__wrapped__)
    monkeypatch.setitem(sys.modules, "zuko", None)
    demo.library_flow("cpu")
    demo.inline_source("cpu")
    printed = capsys.readouterr().out
    assert "Skipped, since zuko is not installed" in printed
    assert "version 11 or later" in printed


def test_off_linux_everything_imports_and_the_rest_is_refused_in_a_sentence(tmp_path):
    code = """
        import importlib, os, pkgutil, signal, sys
        import filelock, torch._dynamo, tqdm

        del os.register_at_fork, os.killpg, signal.SIGKILL
        import bridge, cupy_kernels, models
        for package in (bridge, cupy_kernels, models):
            for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
                if not module.name.endswith("magics"):
                    importlib.import_module(module.name)
        from bridge.workbench.grading import Task, grade

        def refusal(system, call):
            sys.platform = system
            try:
                with bridge.emulate():
                    call()
            except (ImportError, RuntimeError) as error:
                print(error)

        def flow():
            return models.PlanarFlow(2, 3)(torch.ones(5, 2))

        refusal("darwin", flow)
        print(flow()[1].shape, grade(Task("a.py", "b.py"), 1).findings["error"])
        refusal("linux", lambda: cupy_kernels.runtime.installation.load_cupy())
        refusal("win32", flow)
        refusal("win32", lambda: bridge.load_inline("one", "int f() { return 1; }", functions="f"))
        sys.platform = "linux"
    """
    # A cached signature would spare the first call CuPy.
    printed = run_python(code, CUPY_KERNELS_CACHE_DIR=str(tmp_path))
    assert printed.splitlines() == [
        "CUDA kernels need CuPy, even in the emulator, and it has no build for darwin",
        "torch.Size([5]) grading needs Linux, and this system is darwin",
        *["the emulator and load_inline need Linux, and this system is win32"] * 2,
    ]
