"""Lets a fused module measure its convs undisturbed, and keeps what it chose for the checks."""

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

from bridge import winners
from bridge.fuser.convs import conditions, tuning
from bridge.fuser.convs.autotune import ConvTuner, Outcome
from bridge.fuser.convs.choices import Choice
from bridge.fuser.convs.region import ConvRegion

from .harness import alone


class Tuning:
    """The choices of one module, and the seconds that timing them took, without compilation."""

    def __init__(self) -> None:
        self._choices: dict[Hashable, Choice] = {}
        self.seconds = self._waited = 0.0

    def measure(self, first_call: Callable[[], Any]) -> None:
        """Make the call. It measures anew, whatever the user's cache folder remembers."""
        owner = self

        class TunerAlone(ConvTuner):
            def decide(self) -> Outcome | None:
                def timed() -> Outcome | None:
                    began, outcome = time.perf_counter(), ConvTuner.decide(self)
                    self.seconds = time.perf_counter() - began
                    return outcome

                began = time.perf_counter()
                outcome: Outcome | None = alone(timed)
                owner._waited += time.perf_counter() - began - self.seconds
                return outcome

            def run(self) -> Outcome:
                outcome = super().run()
                had_time = conditions.now() < self._conditions.deadline
                if outcome is None or (had_time and not outcome.is_complete):
                    raise torch.OutOfMemoryError("out of memory while measuring a conv")
                owner._choices[_identity(self.region)] = outcome.choice
                owner.seconds += self.seconds
                return outcome

        with (
            patch.object(tuning, "ConvTuner", TunerAlone),
            # The wait for the other workers is not taken from the budget.
            patch.object(conditions, "_clock", lambda: time.perf_counter() - self._waited),
            patch.multiple(winners, recall=lambda key: None, remember=lambda key, winner: None),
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
