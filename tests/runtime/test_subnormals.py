"""``--ftz=false`` holds although CuPy appends ``-ftz=true``, and its machine code is cached."""

from unittest import mock

import pytest
import torch

import bridge
from cupy_kernels import Kernel
from cupy_kernels.runtime import build, nvrtc
from cupy_kernels.runtime.binary import Binary
from cupy_kernels.runtime.device import CARDS

SOURCE = "template <class T> __global__ void halve(T* x, T by) { *x *= by; }"
KEEP = ("--ftz=false",)


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.setenv("CUPY_KERNELS_CACHE_DIR", str(tmp_path))
    return Kernel(SOURCE, "halve<float>", options=KEEP).program


@pytest.mark.parametrize(("options", "expected"), [((), 0), (KEEP, 2.0**-127)])
def test_subnormals_flush_unless_the_kernel_keeps_them(device, options, expected):
    halve = bridge.kernel(SOURCE, "halve<float>", options=options)
    x = torch.tensor([2.0**-126], device=device)
    halve(1, 1, (x, 0.5))
    assert x.item() == expected
    assert ("mul.ftz" in halve.ptx) == (not options)


def test_one_compilation_gives_the_signature_and_the_code(program, monkeypatch):
    monkeypatch.setattr(build, "describe_gpu", lambda index: CARDS["A100"])
    with mock.patch.object(nvrtc, "_compiled", wraps=nvrtc._compiled) as compiled:
        signature = build.Build(program, gpu=0).signature
        code = Binary(program, 80).file().read_bytes()
    assert compiled.call_count == 1
    assert code.startswith(b"\x7fELF") and signature.symbol.encode() in code


def test_a_damaged_binary_is_compiled_again(program):
    path = Binary(program, 80).file()
    size = path.stat().st_size
    for damaged in (path.read_bytes()[: size // 2], b""):
        path.write_bytes(damaged)
        assert Binary(program, 80).file().stat().st_size == size


def test_a_binary_that_cannot_be_saved_is_still_used(program, tmp_path):
    (tmp_path / "binaries").write_text("not a folder")
    with pytest.warns(UserWarning, match="binaries.*CUPY_KERNELS_CACHE_DIR"):
        assert Binary(program, 80).file().read_bytes().startswith(b"\x7fELF")


def test_a_card_that_is_newer_than_the_compiler_gets_ptx(program):
    assert b".target sm_" in Binary(program, 990).file().read_bytes()
