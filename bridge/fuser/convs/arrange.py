"""Give each conv of a plan its pose."""

from collections.abc import Collection, Sequence

from ..steps import Step, fresh_registers
from . import tuning
from .choices import Choice, chosen_steps, usual_choice
from .conditions import Conditions
from .epilogue import splits_of, with_splits
from .fused import with_shared_work
from .gradients import trained_steps
from .region import ConvRegion, region_at, regions_of, replaced
from .stretches import with_layouts

# With this many convs, a plan is a network's.
_NETWORK = 6


def arrange_convs(
    steps: Sequence[Step],
    trained: Collection[int] | None,
    conditions: Conditions | None,
    budget: tuning.Budget,
) -> list[Step]:
    """The steps, with each conv as is fastest under `conditions`, or without them as usual.

    `trained` has the registers that need gradients, and is None while these are turned off.
    """
    registers = fresh_registers(steps)
    splits = splits_of(steps, registers) if conditions and trained is None else []
    regions = regions_of(with_splits(steps, splits))
    found: list[Choice | None] = [None] * len(regions)
    if conditions and regions:
        conditions = conditions._replace(in_network=len(regions) >= _NETWORK)
        requests = [(each, conditions._replace(needs=_needs(each, trained))) for each in regions]
        found = tuning.choose_all(requests, budget)
    found = with_layouts(regions, found, trained is not None)
    choices = {id(region.step): choice for region, choice in zip(regions, found, strict=True)}

    def is_fused(conv: Step) -> bool:
        return (choices[id(conv)] or Choice()).variant.fused

    result = with_splits(steps, [split for split in splits if all(map(is_fused, split.convs))])
    for conv in [region.step for region in regions]:
        region = region_at(result, next(i for i, step in enumerate(result) if step is conv))
        if trained is None:
            new = chosen_steps(region, choices[id(conv)] or usual_choice(region), registers)
        else:
            new = trained_steps(region, choices[id(conv)] or Choice(), registers)
        result = replaced(result, region, new)
    return with_shared_work(result)


def _needs(region: ConvRegion, trained: Collection[int] | None) -> tuple[bool, bool] | None:
    x, weight = region.step.reads
    return None if trained is None else (x in trained, weight in trained)
