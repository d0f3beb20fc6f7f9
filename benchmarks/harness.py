"""What a section of the benchmark is: a module of this package with

- ``CASES``, a dict of `Case`;
- ``summarize(rows)``, which turns the rows, by case name, into figures;
- optionally ``TABLES``, for the manual;
- optionally ``OWN_WORKERS = True``, if it leaves traces in a process that would distort others.

A row names a time "<side> ms" or "<side> <job> ms", where the side is ours, eager, library or
compile. Leads and the cases that we lose are worked out from these names.
"""

import importlib
import random
import sys
import time
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

SECTIONS = (
    *("zoo", "flows", "inline", "workbench", "blocks", "blocks_bfloat16", "blocks_cudnn"),
    *("training", "passes", "level1", "planar", "stacks", "splines", "reductions", "scaling"),
)

Row = dict[str, Any]
Call = Callable[[], Any]
Measure = Callable[[], Row]

# The modes of torch.compile that are worth trying. On large inputs, its CUDA graphs only add a
# copy of them; and a call can be captured by hand only if it has no graphs of its own.
SMALL_CALL = ("default", "reduce-overhead", "max-autotune")
LARGE_CALL = ("default", "max-autotune-no-cudagraphs")
EVERY_MODE = (*SMALL_CALL, "max-autotune-no-cudagraphs")

_ATTEMPTS = 30
# How torch, cuBLAS and cuDNN say it. torch.compile wraps these in errors of its own.
_NO_MEMORY = ("out of memory", "ALLOC_FAILED", "unable to find an engine")


@dataclass(frozen=True)
class Compiler:
    """torch.compile in one mode."""

    mode: str

    @property
    def has_graphs(self) -> bool:
        """Whether it replays CUDA graphs of its own."""
        return self.mode not in LARGE_CALL

    def __call__(self, function: Any, dynamic: bool | None = False, **options: Any) -> Any:
        return torch.compile(function, mode=self.mode, dynamic=dynamic, **options)

    def warmed(self, call: Call) -> Call:
        """A whole step that uses what was compiled, as this mode wants it called, ready to time."""
        if not self.has_graphs:
            patiently(call)
            return call

        def step() -> Any:
            # Else torch guesses where a step begins, and may overwrite a result within one.
            torch.compiler.cudagraph_mark_step_begin()
            return call()

        for _ in range(3):  # It compiles, records, and replays.
            patiently(step)
        return step


class Case(NamedTuple):
    """`ours` and `peer` build, compile and check all that they need, and return what times them.

    That runs with the machine to itself. Our side, and the peer in each mode, are separate jobs
    with Dynamo reset between them: they compile side by side, and each fails alone.

    Attributes:
        ours: Our side, with the peers that need no compiling.
        peer: The same work under torch.compile. Its columns start with "compile".
        modes: Those that can help the peer.
        seconds: Roughly the processor time to prepare it. The longest cases start first.
    """

    ours: Callable[[], Measure]
    peer: Callable[[Compiler], Measure] | None = None
    modes: tuple[str, ...] = LARGE_CALL
    seconds: float = 3

    def modes_among(self, wanted: Collection[str]) -> list[str]:
        """The peer's. "max-autotune" stands for that mode with and without CUDA graphs."""
        modes = self.modes if self.peer else ()
        return [mode for mode in modes if mode.removesuffix("-no-cudagraphs") in wanted]


def load_section(name: str) -> Any:
    """Import the section ``name``."""
    return importlib.import_module(f"benchmarks.{name}")


# Set by a worker. The first runs a call while the other workers are stopped, and the second holds
# the seconds that all such turns have taken.
take_turn: Callable[[Call], Any] | None = None
turns: Any = None


def alone(call: Call) -> Any:
    """While a case builds: call with the machine to ourselves, as what picks by time must."""
    return take_turn(call) if take_turn else call()


def running_clock() -> float:
    """Seconds by a clock that stands still while the worker is stopped."""
    return time.perf_counter() - (0 if turns is None else turns.value)


def patiently(call: Call) -> Any:
    """Call, waiting if the other workers hold the GPU's memory, and then give ours back."""
    for _ in range(_ATTEMPTS):
        try:
            return call()
        except Exception as error:
            if not any(words in str(error) for words in _NO_MEMORY):
                raise
            cause = traceback.format_exc()
        finally:
            torch.cuda.empty_cache()
        torch.cuda.empty_cache()  # The traceback held tensors until now.
        time.sleep(random.uniform(0.2, 1.5))
    print(cause, file=sys.stderr)
    raise MemoryError(f"the GPU had no room in {_ATTEMPTS} tries")  # No outer call tries again.
