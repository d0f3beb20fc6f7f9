"""What a section of the benchmark is: a module of this package with

- ``CASES``, a dict of ``Case``: called in a worker, a case builds, compiles and checks all that it
  needs, and returns a function that times, which runs with the machine to itself;
- ``summarize(rows)``, which turns the rows, by case name, into ``Figure``s.
"""

import importlib
import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

import bridge

Row = dict[str, Any]
Case = Callable[[], Callable[[], Row]]

# How the name of a case ends that times only torch.compile, for another case to be compared with.
COMPILED = ", compiled"

_ROUNDS = 5
_ATTEMPTS = 20
# How torch, cuBLAS and cuDNN say it. torch.compile wraps these in errors of its own.
_NO_MEMORY = ("out of memory", "ALLOC_FAILED", "unable to find an engine")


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


def microseconds(
    sides: Mapping[str, Callable[..., Any]], *inputs: Any, small: bool
) -> dict[str, float]:
    """Each side's time per call: between CUDA events, or if ``small`` by the wall clock.

    The host's speed drifts, so small calls are timed in turns, over several rounds.
    """
    if not small:
        return {name: t.device for name, t in bridge.bench(sides, *inputs, warmup=1).items()}
    rounds = [bridge.bench(sides, *inputs, warmup=2, seconds=0.04) for _ in range(_ROUNDS)]
    return {name: statistics.median(times[name].wall for times in rounds) for name in sides}


# Set by a worker: it runs a call while the other workers are stopped.
take_turn: Callable[[Callable[[], Any]], Any] | None = None


def alone(call: Callable[[], Any]) -> Any:
    """While a case builds: call with the machine to ourselves, as what picks by time must."""
    return take_turn(call) if take_turn else call()


def patiently(call: Callable[[], Any]) -> Any:
    """Call, waiting if the other workers hold the GPU's memory, and then give ours back."""
    for _ in range(_ATTEMPTS - 1):
        try:
            return call()
        except Exception as error:
            if not any(words in str(error) for words in _NO_MEMORY):
                raise
        finally:
            torch.cuda.empty_cache()
        torch.cuda.empty_cache()  # The traceback held tensors until now.
        time.sleep(random.uniform(0.2, 1.5))
    return call()
