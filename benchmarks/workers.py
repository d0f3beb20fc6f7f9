"""Runs jobs in worker processes, which compile side by side and are timed one at a time.

Most of a job's time goes to torch.compile. While one job is timed, the other workers are stopped,
with their compilers, so that it has the GPU and the processors to itself.
"""

import functools
import gc
import math
import multiprocessing
import os
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from . import harness
from .harness import Row, patiently
from .jobs import Job, TooSlow

_READY, _GO, _DONE = "ready", "go", "done"
# The GPU is idle once so many launches in a row are each over in this time.
_PROMPT_LAUNCHES, _IDLE_SECONDS = 5, 3e-4
_MOST_TURNS, _BETWEEN_TURNS = 10, 0.3
# A turn that lasts this much longer than its job should take to prepare has hung.
_LONGEST_TURN = 120


class Worker:
    """A process that leads a process group, so that one signal reaches its compilers too."""

    def __init__(self, turns: Any) -> None:
        # The server imports these once for all workers, and never starts CUDA.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._inductor.compile_fx", "models"])
        self.pipe, theirs = context.Pipe()
        context.Process(target=_serve, args=(theirs, turns)).start()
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
        if self.pipe.poll(max(limit, 0)):
            self.receive()
        else:
            self.signal(signal.SIGKILL)


def run_jobs(
    jobs: Sequence[Job], workers: int, deadline: float = math.inf
) -> Generator[tuple[Job, Row], None, None]:
    """Yield each job's row as it comes, until `deadline` by `time.monotonic`.

    A job that raised has the single column ``error``.
    """
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Asking for a GPU must not start CUDA.
    waiting, turns = deque(jobs), multiprocessing.RawValue("d")
    busy: dict[Worker, Job] = {}

    def employ(worker: Worker) -> None:
        busy[worker] = waiting.popleft()
        with suppress(ConnectionError):
            worker.pipe.send(busy[worker])

    def left(at_most: float) -> float:
        return min(at_most, deadline - time.monotonic())

    try:
        while (waiting or busy) and left(1) > 0:
            while waiting and len(busy) < workers:
                employ(Worker(turns))
            heard = wait([worker.pipe for worker in busy], left(1))
            messages = {worker: worker.receive() for worker in busy if worker.pipe in heard}
            for worker, row in messages.items():
                if isinstance(row, dict):
                    job = busy.pop(worker)
                    # A fault ends a CUDA context for good.
                    if waiting and waiting[0].may_follow(job) and "error" not in row:
                        employ(worker)
                    else:
                        worker.signal(signal.SIGKILL)
                    yield job, row
            for worker in [worker for worker in messages if messages[worker] == _READY]:
                with _stopped([other for other in busy if other is not worker], turns):
                    worker.time(left(_LONGEST_TURN + busy[worker].seconds))
    finally:
        for worker in busy:
            worker.signal(signal.SIGKILL)


@contextmanager
def _stopped(workers: Sequence[Worker], turns: Any) -> Iterator[None]:
    began = time.perf_counter()
    try:
        for worker in workers:
            worker.signal(signal.SIGSTOP)
        yield
    finally:
        turns.value += time.perf_counter() - began
        for worker in workers:
            worker.signal(signal.SIGCONT)


def _serve(pipe: Connection, turns: Any) -> None:
    os.setsid()
    pipe.send(os.getpid())
    torch.set_num_threads(1)
    gc.freeze()  # Else each collection would walk through all of torch's modules.
    harness.take_turn, harness.turns = functools.partial(_in_turn, pipe), turns
    try:
        while True:
            pipe.send(_run(pipe, pipe.recv()))
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
    except EOFError:
        return
    except (Exception, TooSlow):
        pipe.send({"error": traceback.format_exc()})


def _run(pipe: Connection, job: Job) -> Row:
    torch.manual_seed(0)
    measure = job.prepare()
    row: Row = patiently(lambda: _in_turn(pipe, measure))
    return row


def _in_turn(pipe: Connection, measure: Callable[[], Any]) -> Any:
    """A turn in which the GPU stays busy is given back, so that the others can finish that work."""
    for _ in range(_MOST_TURNS):
        pipe.send(_READY)
        pipe.recv()
        try:
            if _gpu_becomes_idle():
                return measure()
        finally:
            torch.cuda.empty_cache()
            pipe.send(_DONE)
        time.sleep(_BETWEEN_TURNS)
    raise RuntimeError(f"other work kept the GPU busy in {_MOST_TURNS} turns, so nothing was timed")


def _gpu_becomes_idle() -> bool:
    """A stopped worker's queued kernels still run, and a launch of ours then waits for its turn."""
    if not torch.cuda.is_initialized():
        return True
    probe, prompt, deadline = torch.empty(1, device="cuda"), 0, time.monotonic() + 2
    while prompt < _PROMPT_LAUNCHES and time.monotonic() < deadline:
        time.sleep(1e-3)
        began = time.perf_counter()
        probe.zero_()
        torch.cuda.synchronize()
        prompt = prompt + 1 if time.perf_counter() - began < _IDLE_SECONDS else 0
    return prompt == _PROMPT_LAUNCHES
