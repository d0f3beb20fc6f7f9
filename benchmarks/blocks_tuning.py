"""Lets a fused module measure its convs undisturbed, and keeps what it chose for the checks."""

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

from bridge import winners
from bridge.fuser.convs import conditions, race, tuning
from bridge.fuser.convs.autotune import ConvTuner, Outcome
from bridge.fuser.convs.choices import Choice
from bridge.fuser.convs.region import ConvRegion

from .harness import alone


class Tuning:
    """The choices of one module, and the seconds that it had the machine to time them."""

    def __init__(self) -> None:
        self._choices: dict[Hashable, Choice] = {}
        self._records: dict[str, Any] = {}
        self.seconds = 0.0

    def measure(self, first_call: Callable[[], Any]) -> None:
        """Make the call. It measures anew, whatever the user's cache folder remembers.

        If memory runs out, another try goes on with the convs that are left.
        """
        owner = self

        class TunerAlone(ConvTuner):
            def decide(self) -> Outcome | None:
                if self._conditions.in_network and not self._conditions.benchmark:
                    self.rehearse()
                outcome: Outcome | None = alone(self.timed)
                return outcome

            def rehearse(self) -> None:
                """A small conv's race is mostly the loading of kernels, which needs no turn."""
                with patch.object(race, "device_microseconds", lambda *_, **__: 1.0):
                    super().decide()
                self._is_complete = True

            def timed(self) -> Outcome | None:
                began, outcome = time.perf_counter(), super().decide()
                owner.seconds += time.perf_counter() - began
                return outcome

            def run(self) -> Outcome:
                outcome = super().run()
                if outcome is None or not outcome.is_complete:
                    raise torch.OutOfMemoryError("out of memory while measuring a conv")
                owner._choices[_identity(self.region)] = outcome.choice
                return outcome

        with (
            patch.object(tuning, "ConvTuner", TunerAlone),
            # Only our turns are taken from the budget: the rest depends on the other workers.
            patch.object(conditions, "_clock", lambda: self.seconds),
            patch.multiple(winners, recall=self._records.get, remember=self._records.__setitem__),
        ):
            first_call()

    @contextmanager
    def imposed(self) -> Iterator[None]:
        """Each conv takes its choice at any batch and flags, so that checks see what is timed."""
        with patch.object(tuning, "choose", lambda region, _: self._choices.get(_identity(region))):
            yield

    def __str__(self) -> str:
        return "; ".join(map(str, self._choices.values()))


def _identity(region: ConvRegion) -> Hashable:
    return region.conv.geometry, region.conv.shape[1:], region.conv.weight_shape
