"""`bridge.profile`, and line information for Nsight."""

import pytest
import torch

import bridge
from bridge.workbench.profiling import Entry, Profile, kernels_outside_torch

SOURCE = "__global__ void bump(float* x) {\n  x[threadIdx.x] += 1;\n}"


def test_kernels_and_operators_are_counted_for_one_call(device):
    bump, x = bridge.kernel(SOURCE, "bump"), torch.zeros(32, device=device)

    def call(x):
        for _ in range(3):
            bump(1, 32, (x,))
        return x.sin()

    found = bridge.profile(call, x)
    assert [entry.calls for entry in found.kernels if entry.name.startswith("bump")] == [3]
    assert [entry.calls for entry in found.operators if entry.name == "aten::sin"] == [1]
    assert (found.busy > 0) == (device == "cuda")
    assert "bump" in str(found) and "aten::sin" in found._repr_html_()
    if device == "cuda":
        assert ["bump" in name for name in kernels_outside_torch(lambda: call(x))] == [True] * 3


def test_the_verdict_and_the_tables():
    kernels = tuple(Entry(f"k<{i}>", 1, 6) for i in range(15))
    busy, idle = Profile(100, 90, kernels, ()), Profile(900, 90, kernels, ())
    assert (busy.limit, idle.limit) == ("GPU", "host")
    assert "busy for 10% of it: the host is the limit" in str(idle)
    assert str(busy).splitlines()[-1].split()[:3] == ["3", "others", "3"]
    assert "k&lt;0&gt;" in busy._repr_html_()


def test_misuse_is_named():
    with pytest.raises(TypeError, match="takes a callable"):
        bridge.profile(torch.ones(3))
    with torch.profiler.profile(), pytest.raises(RuntimeError, match="does not nest"):
        bridge.profile(print)


def test_kernels_carry_their_lines_on_request(monkeypatch, tmp_path):
    assert ".loc\t" not in bridge.kernel(SOURCE, "bump").ptx
    monkeypatch.setenv("CUPY_KERNELS_LINEINFO", "1")
    monkeypatch.setenv("CUPY_KERNELS_CACHE_DIR", str(tmp_path))
    kernel = bridge.kernel(SOURCE + "\n", "bump")
    assert ".loc\t1 2 " in kernel.ptx and f'{kernel.source.name}"' in kernel.ptx
    assert (tmp_path / "sources" / kernel.source.name).read_text() == SOURCE + "\n"
