"""Caches that are cold and shared, damaged, or read-only cost time and nothing else."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cupy_kernels import Kernel
from cupy_kernels.emulator import toolchain
from cupy_kernels.emulator.translate import translate
from tests.support import run_python

# Not even root can write there.
READ_ONLY = "/proc"
PROCESSES = 4

# Each process waits for the others, so that all compile the same kernels at the same moment.
TRAIN = """
    import os, pathlib, time, torch
    from tests.stress.families import FAMILIES, step

    torch.zeros(1, device="cuda")
    meeting, deadline = pathlib.Path(os.environ["MEETING"]), time.monotonic() + 120
    (meeting / str(os.getpid())).touch()
    while len(list(meeting.iterdir())) < int(os.environ["PROCESSES"]):
        assert time.monotonic() < deadline, "another process did not start"
        time.sleep(0.01)
    for family in (FAMILIES["planar"], FAMILIES["batch norm"]):
        torch.manual_seed(0)
        print([t.tolist() for t in step(family.module("cuda"), family.inputs(3, "cuda"))])
"""

# Without torch, a process starts in a second. A template and a plain kernel are cached differently.
FILL = """
    import warnings
    from cupy_kernels import Kernel
    from cupy_kernels.runtime.installation import load_cupy

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        out = load_cupy().empty(2, "int32")
        Kernel("template <class T> __global__ void a(T* x) { x[0] = 7; }", "a<int>")(1, 1, (out,))
        Kernel('extern "C" __global__ void b(int* x) { x[1] = 8; }', "b")(1, 1, (out,))
    print(out.tolist(), *(warning.message for warning in caught), sep="\\n")
"""

# What CuPy does around a compilation, which needs no GPU.
SAVE_AND_LOAD = """
    import os, warnings
    from cupy_kernels.runtime.installation import load_cupy

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        backend = load_cupy().cuda.compiler._kernel_cache_backend
        assert backend.load("self") is None
        backend.save("self", b"code", "source")
    print(os.environ["CUPY_CACHE_DIR"], *(warning.message for warning in caught), sep="\\n")
"""


def folders(root):
    return {"CUPY_CACHE_DIR": f"{root}/cupy", "CUPY_KERNELS_CACHE_DIR": f"{root}/ours"}


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@pytest.mark.gpu
def test_processes_share_a_cold_cache(tmp_path):
    (meeting := tmp_path / "meeting").mkdir()
    shared = {"MEETING": str(meeting), "PROCESSES": str(PROCESSES), **folders(tmp_path / "cache")}
    with ThreadPoolExecutor(PROCESSES) as pool:
        printed = set(pool.map(lambda _: run_python(TRAIN, **shared), range(PROCESSES)))
    assert len(printed) == 1 and "nan" not in printed.pop()
    # No half-written file is left beside the entries.
    assert {path.suffix for path in files_in(tmp_path / "cache")} == {".cubin", ".json"}


@pytest.mark.gpu
def test_damaged_entries_are_replaced_or_passed_over(tmp_path):
    assert run_python(FILL, **folders(tmp_path)).startswith("[7, 8]")
    entries = {path: path.read_bytes() for path in files_in(tmp_path)}
    assert {path.suffix for path in entries} == {".cubin", ".json"}

    for path, data in entries.items():
        path.write_bytes(data[: len(data) // 2])
    assert run_python(FILL, **folders(tmp_path)).startswith("[7, 8]")
    assert all(len(path.read_bytes()) > len(data) // 2 for path, data in entries.items())

    for path in entries:
        path.unlink()
        path.mkdir()
    printed = run_python(FILL, **folders(tmp_path))
    assert printed.startswith("[7, 8]") and all(name in printed for name in folders(tmp_path))


@pytest.mark.gpu
@pytest.mark.parametrize("folder", [READ_ONLY, f"{READ_ONLY}/absent"])
def test_kernels_run_with_read_only_caches(folder):
    variables = dict.fromkeys(folders(""), folder)
    printed = run_python(FILL, **variables)
    assert printed.startswith("[7, 8]")
    assert [printed.count(name) for name in variables] == [1, 1]


@pytest.mark.parametrize("folder", [READ_ONLY, f"{READ_ONLY}/absent"])
def test_cupy_loads_and_saves_without_a_usable_folder(folder):
    printed = run_python(SAVE_AND_LOAD, CUPY_CACHE_DIR=folder)
    assert printed.startswith(f"{folder}\n") and printed.count("set CUPY_CACHE_DIR") == 1


def test_a_signature_that_cannot_be_saved_is_still_used(tmp_path, monkeypatch):
    monkeypatch.setenv("CUPY_KERNELS_CACHE_DIR", str(tmp_path))
    (tmp_path / "signatures").write_text("not a folder")
    with pytest.warns(UserWarning, match="signatures.*CUPY_KERNELS_CACHE_DIR"):
        assert str(Kernel("__global__ void k(int n) {}", "k").signature) == "k(int n)"


def test_a_damaged_emulator_build_is_built_again():
    kernel = Kernel("__global__ void damaged(int* x) { *x = 7; }", "damaged")
    source = translate(kernel.program.text, kernel.name, ())
    library = toolchain.kernel_library(source, kernel.name, "c++17", ())
    half = library.stat().st_size // 2
    library.write_bytes(library.read_bytes()[:half])
    kernel(1, 1, (out := np.zeros(1, "int32"),))
    assert out[0] == 7 and library.stat().st_size > half
