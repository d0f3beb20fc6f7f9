"""Runs cases in worker processes, which compile side by side and are timed one at a time.

Most of a case's time goes to torch.compile. While one case is timed, the other workers are stopped,
with their compilers, so that it has the GPU and the processors to itself.
"""

import functools
import gc
import multiprocessing
import os
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from . import harness
from .harness import Row, load_section, patiently

# A section and the name of one of its cases.
Job = tuple[str, str]

_READY, _GO, _DONE = "ready", "go", "done"
_IDLE_SECONDS = 3e-4


class Worker:
    """A process that leads a process group, so that one signal reaches its compilers too."""

    def __init__(self) -> None:
        # The server imports these once for all workers, and never starts CUDA.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._inductor.compile_fx", "models"])
        self.pipe, theirs = context.Pipe()
        context.Process(target=_serve, args=(theirs,)).start()
        theirs.close()
        self.group: int = self.pipe.recv()

    def signal(self, number: int) -> None:
        """Signal the worker and its children, if they are alive."""
        with suppress(ProcessLookupError):
            os.killpg(self.group, number)

    def receive(self) -> Row | str:
        """Return the next message."""
        try:
            message: Row | str = self.pipe.recv()
        except (EOFError, ConnectionError):
            return {"error": "the worker process died"}
        return message

    def time(self, limit: float) -> None:
        """Let a worker that is ready time its case. One that hangs is ended."""
        with suppress(ConnectionError):
            self.pipe.send(_GO)
        if self.pipe.poll(limit):
            self.receive()
        else:
            self.signal(signal.SIGKILL)


def run_jobs(
    jobs: Sequence[Job], workers: int, longest_turn: float = 1800
) -> Iterator[tuple[Job, Row]]:
    """Yield each job's row as it comes. A case that raised has the single column ``error``."""
    # One compiler thread each, since the workers already fill the cores.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Asking for a GPU must not start CUDA.
    waiting = deque(jobs)
    busy: dict[Worker, Job] = {}

    def employ(worker: Worker) -> None:
        busy[worker] = waiting.popleft()
        worker.pipe.send(busy[worker])

    try:
        while waiting or busy:
            while waiting and len(busy) < workers:
                employ(Worker())
            heard = wait([worker.pipe for worker in busy])
            messages = {worker: worker.receive() for worker in busy if worker.pipe in heard}
            for worker in [worker for worker in messages if messages[worker] == _READY]:
                with _stopped([other for other in busy if other is not worker]):
                    worker.time(longest_turn)
            for worker, row in messages.items():
                if isinstance(row, dict):
                    job = busy.pop(worker)
                    # A fault ends a CUDA context for good. A section leaves traces too: cuDNN
                    # keeps its choice of algorithms, and the profiler slows later launches.
                    if waiting and waiting[0][0] == job[0] and "error" not in row:
                        employ(worker)
                    else:
                        worker.pipe.close()
                    yield job, row
    finally:
        for worker in busy:
            worker.signal(signal.SIGKILL)


@contextmanager
def _stopped(workers: Sequence[Worker]) -> Iterator[None]:
    try:
        for worker in workers:
            worker.signal(signal.SIGSTOP)
        yield
    finally:
        for worker in workers:
            worker.signal(signal.SIGCONT)


def _serve(pipe: Connection) -> None:
    os.setsid()
    pipe.send(os.getpid())
    torch.set_num_threads(1)
    harness.take_turn = functools.partial(_in_turn, pipe)
    try:
        while True:
            pipe.send(_run(pipe, *pipe.recv()))
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
    except EOFError:
        return
    except Exception:
        pipe.send({"error": traceback.format_exc()})


def _run(pipe: Connection, section: str, name: str) -> Row:
    torch.manual_seed(0)
    measure = patiently(load_section(section).CASES[name])
    row: Row = patiently(lambda: _in_turn(pipe, measure))
    return row


def _in_turn(pipe: Connection, measure: Callable[[], Any]) -> Any:
    pipe.send(_READY)
    pipe.recv()
    try:
        _await_idle_gpu()
        return measure()
    finally:
        torch.cuda.empty_cache()
        pipe.send(_DONE)


def _await_idle_gpu() -> None:
    """A stopped worker's queued kernels still run, and a launch of ours then waits for its turn."""
    if not torch.cuda.is_initialized():
        return
    probe, prompt, deadline = torch.empty(1, device="cuda"), 0, time.monotonic() + 2
    while prompt < 5 and time.monotonic() < deadline:
        time.sleep(1e-3)
        began = time.perf_counter()
        probe.zero_()
        torch.cuda.synchronize()
        prompt = prompt + 1 if time.perf_counter() - began < _IDLE_SECONDS else 0
