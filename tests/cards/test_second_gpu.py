"""A process that works on GPU 1 makes no context on GPU 0. A stand-in plays the two GPUs."""

import textwrap

from tests.support import run_python

# As in CUDA 12, setDevice makes a context, and a new thread is on GPU 0 without one.
STAND_IN = """
    import contextlib, pathlib, threading
    from types import SimpleNamespace
    from cupy_kernels import Kernel
    from cupy_kernels.runtime import background
    from cupy_kernels.runtime.device import get_device
    from cupy_kernels.runtime.installation import load_cupy

    cupy, thread, contexts, loaded = load_cupy(), threading.local(), set(), []
    runtime = cupy.cuda.runtime

    def set_device(index):
        thread.device = index
        contexts.add(index)

    @contextlib.contextmanager
    def device(index):
        before = runtime.getDevice()
        set_device(index)
        yield
        set_device(before)

    def raw_kernel(*_):
        contexts.add(runtime.getDevice())
        loaded.append(runtime.getDevice())
        return SimpleNamespace(kernel=SimpleNamespace(ptr=1), max_dynamic_shared_size_bytes=0)

    def raw_module(path=None, **_):
        assert path is None or pathlib.Path(path).read_bytes().startswith(b"\\x7fELF")
        return SimpleNamespace(get_function=raw_kernel)

    runtime.getDevice = lambda: getattr(thread, "device", 0)
    runtime.setDevice = set_device
    runtime.getDeviceProperties = lambda index: dict(
        name=b"stand-in", major=8, minor=9, multiProcessorCount=1, l2CacheSize=1,
        sharedMemPerBlockOptin=2**16,
    )
    cupy.cuda.driver.ctxGetCurrent = lambda: int(hasattr(thread, "device"))
    cupy.cuda.Device, cupy.RawKernel, cupy.RawModule = device, raw_kernel, raw_module

    source = 'extern "C" __global__ void plain() {} __global__ void mangled() {}'
    kernels = [Kernel(source, "plain"), Kernel(source, "mangled")]
    kernels.append(Kernel(source, "mangled", options=["--ftz=false"]))
"""


def with_two_gpus(code):
    return run_python(textwrap.dedent(STAND_IN) + textwrap.dedent(code))


def test_compiling_in_the_background_or_in_a_new_thread():
    printed = with_two_gpus("""
        background.start_compiling(kernels, get_device(1))
        background.finish_all()
        Kernel(source, "plain").raw(1)
        print(contexts, loaded)
    """)
    assert printed == "{1} [1, 1, 1, 1]\n"


def test_a_thread_that_works_on_a_gpu_goes_back_to_it():
    printed = with_two_gpus("""
        runtime.setDevice(0)
        kernels[0].raw(1)
        print(runtime.getDevice(), loaded)
    """)
    assert printed == "0 [1]\n"
