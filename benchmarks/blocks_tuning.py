"""Lets a fused module measure its convs undisturbed, and keeps what it chose for the checks."""

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

from bridge.workbench import winners
from models.fusion.convs import tuning
from models.fusion.convs.choices import Choice
from models.fusion.convs.race import Outcome, Race
from models.fusion.convs.site import Site

from .harness import alone


class Tuning:
    """The choices of one module, and the seconds that timing them took, without compilation."""

    def __init__(self) -> None:
        self._choices: dict[Hashable, Choice] = {}
        self.seconds = 0.0

    def measure(self, first_call: Callable[[], Any]) -> None:
        """Make the call. It measures anew, whatever the user's cache folder remembers."""
        owner = self

        class RaceAlone(Race):
            def decide(self, ways: Any) -> Outcome | None:
                def timed() -> Outcome | None:
                    began, outcome = time.perf_counter(), Race.decide(self, ways)
                    self.seconds = time.perf_counter() - began
                    return outcome

                outcome: Outcome | None = alone(timed)
                return outcome

            def run(self) -> Outcome:
                outcome = super().run()
                if outcome is None or not outcome.is_complete:
                    raise torch.OutOfMemoryError("out of memory while measuring a conv")
                owner._choices[_identity(self.site)] = outcome.choice
                owner.seconds += self.seconds
                return outcome

        with (
            patch.object(tuning, "Race", RaceAlone),
            patch.multiple(winners, recall=lambda key: None, remember=lambda key, winner: None),
        ):
            first_call()

    @contextmanager
    def imposed(self) -> Iterator[None]:
        """Each conv takes its choice at any batch and flags, so that checks see what is timed."""
        with patch.object(tuning, "choose", lambda site, _: self._choices.get(_identity(site))):
            yield

    def __str__(self) -> str:
        return "; ".join(
            f"{way.form}{f' by {way.fold}' * (way.fold > 1)}{', flat' * way.flat}, {finish}"
            for way, finish in self._choices.values()
        )


def _identity(site: Site) -> Hashable:
    return site.conv.geometry, site.conv.shape[1:], site.conv.weight_shape
