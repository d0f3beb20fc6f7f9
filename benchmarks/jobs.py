"""The jobs of a run: our side of each case, and its compiled peer in each mode."""

import signal
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from .harness import Case, Compiler, Measure, load_section, patiently
from .results import OURS

# How many times as long as the default mode max-autotune compiles.
_AUTOTUNING = 4
# The workers fill the cores with one compiler thread each. A job this long would outlast the rest.
_LONG_SECONDS, _THREADS_IF_LONG = 150, 4


class Job(NamedTuple):
    """A section, the name of one of its cases, and "ours" or a mode."""

    section: str
    name: str
    side: str = OURS

    def __str__(self) -> str:
        return f"{self.section}, {self.name}" + ("" if self.side == OURS else f", {self.side}")

    @property
    def case(self) -> Case:
        """The case that it is part of."""
        case: Case = load_section(self.section).CASES[self.name]
        return case

    @property
    def seconds(self) -> float:
        """Roughly how long it takes to prepare. Our side counts as its peer, to run beside it."""
        return self.case.seconds * (_AUTOTUNING if "autotune" in self.side else 1)

    @property
    def repeats_kernels(self) -> bool:
        """Whether the mode without graphs tunes the same kernels, and leaves them cached."""
        return self.side == "max-autotune" and f"{self.side}-no-cudagraphs" in self.case.modes

    def may_follow(self, other: "Job") -> bool:
        """Whether it may run in the process in which the other has run."""
        if "autotune" in other.side:  # Inductor keeps gigabytes of the GPU's memory after that.
            return False
        sections = {self.section, other.section}
        is_apart = any(getattr(load_section(name), "OWN_WORKERS", False) for name in sections)
        return len(sections) == 1 or not is_apart

    def prepare(self) -> Measure:
        """Build, compile and check, and return what times."""
        from torch._functorch import config as autograd_config
        from torch._inductor import config as inductor_config

        if self.side == OURS or self.case.peer is None:
            return patiently(self.case.ours)
        threads = {"compile_threads": _THREADS_IF_LONG} if self.seconds >= _LONG_SECONDS else {}
        compiler = Compiler(self.side)
        with (
            _within(300 + 5 * self.seconds),
            inductor_config.patch(threads),
            # Else a worker would hold its activations for as long as the backward pass compiles.
            # With CUDA graphs, compiling that before the forward pass has run can fail.
            autograd_config.patch(force_non_lazy_backward_lowering=not compiler.has_graphs),
        ):
            return patiently(partial(self.case.peer, compiler))


def plan(sections: Iterable[str], modes: Collection[str]) -> list[Job]:
    """The longest first."""
    jobs = [
        Job(section, name, side)
        for section in sections
        for name, case in load_section(section).CASES.items()
        for side in (OURS, *case.modes_among(modes))
    ]
    return sorted(jobs, key=lambda job: (job.repeats_kernels, -job.seconds))


class TooSlow(BaseException):
    """No `Exception`, which torch.compile would take for a failure of its own and go on."""


@contextmanager
def _within(seconds: float) -> Iterator[None]:
    """Of processor time, which does not pass while a worker is stopped."""

    def give_up(*_: object) -> None:
        raise TooSlow(f"it compiles for over {seconds:.0f} s")

    before = signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
