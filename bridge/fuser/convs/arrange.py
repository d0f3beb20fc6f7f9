"""Give each conv of a plan without gradients its pose."""

import itertools
from collections.abc import Sequence

from ..steps import Step
from . import tuning
from .choices import chosen_steps, usual_choice
from .conv import Conv
from .region import region_at, replaced


def arrange_convs(steps: Sequence[Step], conditions: tuning.Conditions | None) -> list[Step]:
    """The steps, with each conv as is fastest under `conditions`, or without them as usual."""
    result = list(steps)
    lowest = min((register for step in steps for register in step.written), default=0)
    registers = itertools.count(min(lowest, 0) - 1, -1)
    for conv in [step for step in steps if isinstance(step.function, Conv)]:
        region = region_at(result, next(i for i, step in enumerate(result) if step is conv))
        choice = conditions and tuning.choose(region, conditions)
        result = replaced(
            result, region, chosen_steps(region, choice or usual_choice(region), registers)
        )
    return result
