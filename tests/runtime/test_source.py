import numpy as np
import pytest
import torch

import bridge
from cupy_kernels import CompileError, Kernel, strided
from cupy_kernels.runtime import cache
from cupy_kernels.runtime.kernel import refresh
from cupy_kernels.runtime.source import override

FILL = '#include "value.cuh"\nextern "C" __global__ void fill(int* out) { *out = VALUE; }\n'


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "fill.cu").write_text(FILL)
    (tmp_path / "value.cuh").write_text("#pragma once\nconstexpr int VALUE = 1;\n")
    return tmp_path


def result(kernel, device):
    out = torch.zeros(1, dtype=torch.int32, device=device)
    kernel(1, 1, (out,))
    return out.item()


def test_an_edited_header_takes_effect(folder, device):
    old = bridge.kernel(folder / "fill.cu", "fill")
    assert result(old, device) == 1
    (folder / "value.cuh").write_text("constexpr int VALUE = 2;\n")
    assert result(bridge.kernel(str(folder / "fill.cu"), "fill"), device) == 2
    assert old in refresh()
    assert result(old, device) == 2


def test_an_override_stands_in_for_a_file_until_reverted(folder):
    kernel, header = Kernel(folder / "fill.cu", "fill"), str(folder / "value.cuh")
    override(header, "constexpr int VALUE = 3;")
    assert "VALUE = 3" in kernel.program.text
    override(header, None)
    assert "VALUE = 1" in kernel.program.text


@pytest.mark.parametrize(
    "file, text, line",
    [
        ("value.cuh", "#pragma once\n\nconstexpr int VALUE = oops;\n", 3),
        ("fill.cu", FILL + "/* two\nlines */\nconstexpr int x = oops;\n", 5),
        (
            "fill.cu",
            '#if 0\n#include "value.cuh"\n#else\nconstexpr int x = oops;\n#endif\n' + FILL,
            4,
        ),
        ("fill.cu", '\ufeff#include "warp.cuh"\r\n#include "oops.cuh"\r\n', 2),
    ],
)
def test_a_compile_error_names_the_real_file_and_line(folder, file, text, line):
    (folder / file).write_bytes(text.encode())
    with pytest.raises(CompileError, match=rf"{file}\({line}\).*oops"):
        bridge.kernel(folder / "fill.cu", "fill", defines={"WARP": 1, "N": 2})


@pytest.mark.parametrize("condition", [0, 1])
def test_a_header_counts_once_whichever_branch_is_taken(folder, condition):
    source = f'#if {condition}\n#include "value.cuh"\n#endif\n// #include "absent.cuh"\n' + FILL
    assert bridge.kernel(source, "fill", options=[f"-I{folder}"]).signature.symbol == "fill"


def test_defines_reach_the_source_and_spare_our_headers(device):
    source = '#include "pack.cuh"\n__global__ void fill(T* out) { *out = N + FLAG + TWICE(10); }'
    defines = {"T": "int", "N": 4, "FLAG": True, "TWICE(x)": "(2 * (x))"}
    assert result(bridge.kernel(source, "fill", defines=defines), device) == 25


def test_an_unknown_kernel_or_file_is_named(folder):
    with pytest.raises(CompileError, match=r"'fil'.*Its kernels: fill"):
        bridge.kernel(folder / "fill.cu", "fil")
    with pytest.raises(FileNotFoundError, match=r"absent\.cu"):
        bridge.kernel("absent.cu", "fill")


def test_the_signature_comes_from_the_compiler():
    source = """
        #include "view.cuh"
        typedef unsigned short Count;
        enum class Mode : char { A };
        namespace ops {
        template <class T, int N> __global__ void __launch_bounds__(32 * (N + 1))
        k(const T* __restrict__ x /* in, out */, ck::View<T, N> y, Count n, Mode mode,
          T rows[], long) {}
        }
    """
    assert str(Kernel(source, "ops::k<double, 2>").signature) == (
        "ops::k<double, 2>(const double* x, ck::View<double, 2> y, unsigned short n, "
        "signed char mode, double* rows, long long arg5)"
    )


def test_a_damaged_or_unusable_cache_only_costs_time(folder, monkeypatch):
    monkeypatch.setenv("CUPY_KERNELS_CACHE_DIR", str(folder / "cache"))
    expected = Kernel(folder / "fill.cu", "fill").signature
    (entry,) = (folder / "cache" / "signatures").iterdir()
    for damage in (b"", b"7", entry.read_bytes().replace(b"Ly", b"Ly1")):
        entry.write_bytes(damage)
        assert Kernel(folder / "fill.cu", "fill").signature == expected
    monkeypatch.setenv("CUPY_KERNELS_CACHE_DIR", str(folder / "fill.cu" / "cache"))
    with pytest.warns(UserWarning, match="CUPY_KERNELS_CACHE_DIR"):
        assert cache.cache_dir().is_dir()


def test_numpy_arrays_run_in_the_emulator():
    source = """#include "view.cuh"
        __global__ void copy(ck::View<const int, 1> x, int* out) {
          out[threadIdx.x] = x(threadIdx.x);
        }"""
    x, out = np.arange(8, dtype="int32"), np.zeros(4, "int32")
    Kernel(source, "copy")(1, 4, (strided(x[::-2]), out))
    assert out.tolist() == [7, 5, 3, 1]
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        Kernel(source, "copy")(1, 4, (strided(x), out))
