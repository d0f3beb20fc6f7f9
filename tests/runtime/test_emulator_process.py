"""The emulator as a guest in a process: output, threads, signals, the cache and the compiler."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import run_python

from cupy_kernels.emulator import EmulatorError, build, toolchain
from cupy_kernels.runtime import gcc
from cupy_kernels.runtime.kernel import Kernel
from cupy_kernels.runtime.source import Program

REVERSE = """
template <class T> __global__ void k(T* x) {
  __shared__ T tile[SIZE];
  tile[threadIdx.x] = __shfl_xor_sync(~0u, x[threadIdx.x], 31);
  __syncthreads();
  x[threadIdx.x] = tile[threadIdx.x ^ (SIZE - 32)];
}"""


def launch(text, blocks=1, threads=1, options=()):
    build(Program(text, "k", options, ())).launch((blocks, 1, 1), (threads, 1, 1), 0, 0, [])


def test_printf_arrives_in_thread_order_before_the_launch_returns(capsys):
    text = '__global__ void k() { if (threadIdx.x % 32 == 0) printf("%d ", threadIdx.x); }'
    launch(text, blocks=2, threads=96)
    assert capsys.readouterr().out == "0 32 64 0 32 64 "


def test_printf_survives_a_fault(capsys):
    with pytest.raises(EmulatorError, match="__trap"):
        launch('__global__ void k() { printf("%s %.1f", "last words", 0.5f); __trap(); }')
    assert capsys.readouterr().out == "last words 0.5"


def test_threads_launch_builds_of_one_template_side_by_side():
    kernels = {size: Kernel(REVERSE, "k<int>", {"SIZE": size}) for size in (64, 128)}

    def reverse_many_times(size):
        x = np.arange(size, dtype=np.int32)
        for _ in range(51):
            kernels[size](1, size, (x,))
        return x.tolist() == list(reversed(range(size)))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(reverse_many_times, [64, 128] * 4))


def test_the_host_keeps_its_subnormals_after_a_fault():
    with pytest.raises(EmulatorError, match="__trap"):
        launch("__global__ void k() { __trap(); }")
    assert (np.float32(1e-30) * np.float32(1e-10)).view(np.int32) != 0


def test_a_second_build_comes_from_the_cache(monkeypatch):
    program = Program('__global__ void k() { printf("cached"); }', "k", (), ())
    build(program)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: pytest.fail("compiled again"))
    build(program)


def test_an_edited_header_in_an_include_folder_takes_effect(tmp_path, capsys):
    text = "#ifdef CK_EMULATOR\n#include <word.h>\n#endif\n__global__ void k() { printf(WORD); }"
    for word in ("old", "new"):
        (tmp_path / "word.h").write_text(f'#define WORD "{word}"\n')
        launch(text, options=(f"-I{tmp_path}",))
        assert capsys.readouterr().out == word


ENDLESS = {
    "empty": ";",
    "reading": "*x;",
    "local array": "local[n & 3] = local[n + 1 & 3];",
    "library call": "y = powf(y, 1.5f) + fmodf(1e30f, y + 0.3f);",
}


@pytest.mark.parametrize("receiver", ["main_thread", "current_thread"])
@pytest.mark.parametrize("loop", ENDLESS)
def test_ctrl_c_ends_an_endless_kernel(loop, receiver):
    body = f"volatile int local[4] = {{}}; *x = 1; while (n) {ENDLESS[loop]} *x = y;"
    printed = run_python(
        f"""
        import os, signal, threading, time
        import numpy as np
        from cupy_kernels.runtime.kernel import Kernel

        kernel = Kernel("__global__ void k(volatile int* x, int n, float y) {{ {body} }}", "k")
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def interrupt_once_started(started, ended):
            while not started[0]:
                time.sleep(0.01)
            signal.pthread_kill(threading.{receiver}().ident, signal.SIGINT)
            if not ended.wait(30):
                os._exit(1)

        for n in (1, 1, 1, 1, 0):
            started, ended = np.zeros(1, np.int32), threading.Event()
            if n:
                threading.Thread(target=interrupt_once_started, args=(started, ended)).start()
            try:
                kernel(1, 1, (started, n, 0.5))
                print("finished")
            except KeyboardInterrupt:
                print("interrupted")
            ended.set()
        """
    )
    assert printed.split() == ["interrupted"] * 4 + ["finished"]


def test_processes_share_a_cold_cache_with_the_portable_context_switch(tmp_path):
    code = f"""
        import numpy as np
        from cupy_kernels.emulator import EmulatorError
        from cupy_kernels.runtime.kernel import Kernel

        kernel = Kernel({REVERSE!r}, "k<int>", dict(SIZE=64))
        x = np.arange(64, dtype=np.int32)
        try:
            kernel(1, 64, (x[:9],))
        except EmulatorError as error:
            print("out-of-bounds" in str(error))
        kernel(1, 64, (x,))
        print(x[0], x[-1])
    """
    compiler = f"{os.environ.get('CXX', 'g++')} -DCK_PORTABLE_CONTEXT"
    environment = {"CUPY_KERNELS_CACHE_DIR": str(tmp_path), "CXX": compiler}
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(run_python, code, **environment) for _ in range(2)]
    assert [run.result().split() for run in runs] == [["True", "63", "0"]] * 2


def test_a_missing_compiler_is_reported_with_the_fix(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(gcc, "compiler", gcc.compiler.__wrapped__)
    monkeypatch.setattr(toolchain, "_version", toolchain._version.__wrapped__)
    with pytest.raises(EmulatorError, match=r"apt install g\+\+"):
        toolchain.scheduler_library()
