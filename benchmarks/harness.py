"""Runs a section's cases: compiled side by side in worker processes, then timed one at a time.

A section is a module of this package with

- ``CASES``, a dict of ``Case``: called in a worker, a case builds and compiles all that it needs,
  and returns a function that checks and then times, which runs with the GPU to itself;
- ``summarize(rows)``, which turns the rows, by case name, into ``Figure``s;
- ``WORKERS``, optionally: how many prepared cases fit in the GPU's memory together.
"""

import gc
import importlib
import multiprocessing
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

Row = dict[str, Any]
Case = Callable[[], Callable[[], Row]]


class Figure(NamedTuple):
    """A headline result beside its target, which is a floor unless ``at_most``."""

    name: str
    value: float
    target: float | None = None
    unit: str = "x"
    at_most: bool = False

    @property
    def met(self) -> bool:
        """Whether the value reaches the target."""
        if self.target is None:
            return True
        return self.value <= self.target if self.at_most else self.value >= self.target


def load_section(name: str) -> Any:
    """Import the section ``name``."""
    return importlib.import_module(f"benchmarks.{name}")


class Workers:
    """Processes that hold one prepared case each."""

    def __init__(self, count: int) -> None:
        # One compiler thread each, since the workers already fill the cores.
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Asking for a GPU must not start CUDA.
        self.pipes = [_start_worker() for _ in range(count)]

    def run(self, section: str, names: Sequence[str]) -> Iterator[tuple[str, Row]]:
        """Yield each case's row. A case that failed has the single column ``error``."""
        width = min(len(self.pipes), getattr(load_section(section), "WORKERS", len(self.pipes)))
        for start in range(0, len(names), width):
            wave = list(enumerate(names[start : start + width]))
            for worker, name in wave:
                self.pipes[worker].send((section, name))
            failures = [self._answer(worker) for worker, _ in wave]
            for (worker, name), failure in zip(wave, failures, strict=True):
                if not failure:
                    self.pipes[worker].send("measure")
                yield name, failure or self._answer(worker)

    def close(self) -> None:
        """End the workers."""
        for pipe in self.pipes:
            pipe.close()

    def _answer(self, worker: int) -> Row:
        try:
            row: Row = self.pipes[worker].recv()
        except (EOFError, ConnectionError):
            row = {"error": "the worker process died"}
        if "error" in row:  # A fault ends a CUDA context for good.
            self.pipes[worker].close()
            self.pipes[worker] = _start_worker()
        return row


def _start_worker() -> Connection:
    # The server imports these once for all workers, and never starts CUDA.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._inductor.compile_fx", "models"])
    ours, theirs = context.Pipe()
    context.Process(target=_serve, args=(theirs,)).start()
    theirs.close()
    return ours


def _serve(pipe: Connection) -> None:
    torch.set_num_threads(1)
    try:
        while True:
            section, name = pipe.recv()
            torch.manual_seed(0)
            measure = load_section(section).CASES[name]()
            _settle()
            pipe.send({})
            pipe.recv()
            row = measure()
            del measure
            torch.compiler.reset()
            _settle()
            pipe.send(row)
    except EOFError:
        return
    except Exception:
        pipe.send({"error": traceback.format_exc()})


def _settle() -> None:
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
