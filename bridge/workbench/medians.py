"""The accuracy rule over several seeds: medians decide, unless one seed is grossly wrong."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from dataclasses import replace

from bridge.workbench.accuracy import L2_FACTOR, RESIDUE
from bridge.workbench.report import Comparison

# An L2 error is gross when it is this large, and this many times what rounding explains. A gradient
# jumps where rounding carries a value across a kink, so it gets more room.
_GROSS, _GROSS_GRADIENT, _GROSS_FACTOR = 0.03, 0.1, 10.0


def median_comparison(samples: Mapping[int, Comparison], gradient: bool) -> Comparison:
    """Merge one tensor's comparisons, by seed. A fault or a gross error on any seed stays."""
    for seed, sample in samples.items():
        if sample.fault:
            return replace(sample, fault=f"with seed {seed}, {sample.fault}")
    rests = {seed: sample.rest for seed, sample in samples.items() if sample.rest}
    every = list(samples.values())
    if gross := _find_gross(samples, gradient) or _find_gross(rests, gradient):
        return Comparison(every[0].name, fault=gross)
    ranked = sorted(every, key=lambda sample: sample.rest.excess if sample.rest else 0.0)
    return Comparison(
        every[0].name,
        l2=statistics.median(sample.l2 for sample in every),
        l2_limit=statistics.median(sample.l2_limit for sample in every),
        worst=statistics.median(sample.worst for sample in every),
        worst_limit=statistics.median(sample.worst_limit for sample in every),
        rest=ranked[(len(ranked) - 1) // 2].rest,
        noisy=statistics.median_low(sample.noisy for sample in every),
    )


def _find_gross(samples: Mapping[int, Comparison], gradient: bool) -> str | None:
    if not samples:
        return None
    # On one seed eager may be lucky, or the result near zero: the other seeds show what is usual.
    usual = statistics.median(sample.l2_limit * sample.norm for sample in samples.values())
    # Where eager's errors vary widely, as in a chaotic map, ours do so on other seeds.
    widest = L2_FACTOR * max(sample.l2_limit for sample in samples.values())
    for seed, sample in samples.items():
        explained = max(sample.l2_limit, usual / (sample.norm or 1.0))
        limit = max(_GROSS_GRADIENT if gradient else _GROSS, _GROSS_FACTOR * explained, widest)
        # Beside a result that cancels to zero there is nothing to be relative to.
        if 0 < sample.norm <= RESIDUE:
            limit = max(limit, _GROSS / sample.norm)
        if sample.l2 > limit:
            return f"with seed {seed}, {replace(sample, l2_limit=limit).problem}"
    return None
