"""Choose by measuring how large convs run, once for each size class and card."""

import logging
import math
import threading
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from tqdm import tqdm

from bridge import winners
from bridge.autotune import Measured, autotune
from cupy_kernels.runtime.cache import digest
from cupy_kernels.runtime.device import CPU, get_device

from ..steps import Step
from .autotune import ConvTuner
from .choices import FINISHES, Choice, LayoutTimes
from .conditions import Conditions, is_capturing, now
from .gradients import Passes, trained_repeats
from .region import ConvRegion, chain_of
from .variants import FOLDS, FORMS, SIMPLE_FORMS, Variant

# Below both of these, the host's time for a call would decide, and a pose only adds to that.
LARGE_BYTES, LARGE_PRODUCTS = 2**26, 2**33
# A network hides the host's time, so convs that are this many times smaller count too.
_SMALLER_IN_A_NETWORK = 8
# No entrant starts later than this into a call's measuring, so that the last ends within 30 s.
BUDGET_SECONDS = 25.0
# So many convs are measured before it is known how long their kernels take to compile.
_FIRST_BATCH = 3
# A card does about this many multiplications in the time that it moves a byte.
_PRODUCTS_PER_BYTE = 100
# How much more there is to gain from a conv that suits the tensor cores badly.
_AWKWARD = 4

_log = logging.getLogger("cupy_kernels")
_measuring = threading.Lock()

Request = tuple[ConvRegion, Conditions]


class Budget:
    """The time that one call of a fused module has left to measure, over all of its plans."""

    def __init__(self) -> None:
        self.seconds = BUDGET_SECONDS
        self._planned: set[Hashable] = set()

    def plan(self, place: Hashable) -> None:
        """Note that a place in a graph is being planned. If it is again, another call has begun."""
        if place in self._planned:
            self.seconds, self._planned = BUDGET_SECONDS, set()
        self._planned.add(place)


def choose_all(requests: Sequence[Request], budget: Budget) -> list[Choice | None]:
    """Each conv's choice. Those that promise most are measured first, and equal ones once."""
    keys = [_key(*request) if _is_measured(*request) else None for request in requests]
    by_key = {key: request for key, request in zip(keys, requests, strict=True) if key}
    counts, chosen = Counter(keys), {}
    with _measuring:
        unknown = [key for key in by_key if not _is_remembered(key)]
        unknown.sort(key=lambda key: -counts[key] * _promise(by_key[key][0]))
        if unknown and budget.seconds > 0 and not is_capturing():
            measured = _measure([by_key[key] for key in unknown], budget)
            chosen = dict(zip(unknown, measured, strict=False))
        for key in by_key.keys() - unknown:
            chosen[key] = choose(*by_key[key])
    return [
        chosen.get(key) if key else choose(*request)
        for key, request in zip(keys, requests, strict=True)
    ]


def _measure(requests: Sequence[Request], budget: Budget) -> list[Choice | None]:
    """The choices for as many as there is time for."""
    began, deadline = now(), now() + budget.seconds
    chosen: list[Choice | None] = []
    with tqdm(total=len(requests), desc="fuse: measuring convs", unit="conv", leave=False) as bar:
        while len(chosen) < len(requests) and now() < deadline:
            batch = requests[len(chosen) :][: _batch_size(len(chosen), began, deadline)]
            # Their kernels compile side by side, and are still planned when each conv's turn comes.
            ahead = [ConvTuner(*request) for request in batch if now() < deadline]
            for region, conditions in batch[: len(ahead)]:
                if now() >= deadline:
                    break
                chosen.append(choose(region, conditions._replace(deadline=deadline)))
                bar.update()
    torch.cuda.empty_cache()  # The losers' tensors are of sizes that nothing else needs.
    budget.seconds = deadline - now()
    if len(chosen) < len(requests):
        _log.info("no time was left to measure %d convs", len(requests) - len(chosen))
    return chosen


def _batch_size(done: int, began: float, deadline: float) -> int:
    """Timing waits for a batch's kernels, so it gets half of what is left at the pace so far."""
    if not done:
        return _FIRST_BATCH
    seconds_each = max(now() - began, 1e-3) / done
    return max(int((deadline - now()) / 2 / seconds_each), 1)


def choose(region: ConvRegion, conditions: Conditions) -> Choice | None:
    """The fastest choice, remembered or measured now. None leaves the conv as usual."""
    if not _is_measured(region, conditions):
        return None
    with torch.cuda.device(_index(region)):
        choice: Choice | None = autotune(
            _key(region, conditions), _restore, lambda: _search(region, conditions)
        )
    return choice


def has_a_clock(device: torch.device) -> bool:
    return device.type == "cuda"


def _is_measured(region: ConvRegion, conditions: Conditions) -> bool:
    conv = region.conv
    if not has_a_clock(conv.device) or (conditions.needs and not Passes.exist_for(conv)):
        return False
    size, products = _work(region)
    factor = _SMALLER_IN_A_NETWORK if conditions.in_network else 1
    return size * factor >= LARGE_BYTES or products * factor >= LARGE_PRODUCTS


def _is_remembered(key: str) -> bool:
    record = winners.recall(key)
    return record is not None and _restore(record) is not None


def _search(region: ConvRegion, conditions: Conditions) -> Measured:
    began = now()
    outcome = None if is_capturing() else ConvTuner(region, conditions).run()
    seconds = now() - began
    if outcome is None:
        return Measured(None, None)
    choice, microseconds, usual, is_complete = outcome
    message = "measured %s for %.2f s: %s takes %.0f us, and the usual pose %.0f us"
    _log.info(message, region.step.label, seconds, choice, microseconds, usual)
    config = {**choice.variant._asdict(), "finish": choice.finish}
    if conditions.needs:
        config |= {"data": choice.data._asdict(), "weight": choice.weight._asdict()}
    record = {"config": config, "microseconds": microseconds, "usual": usual, "seconds": seconds}
    if choice.times:
        record["layouts"] = choice.times._asdict()
    return Measured(choice, record if is_complete else None)  # Otherwise another may yet win.


def _size_class(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The channels as they are, and every other size rounded up to a power of two."""
    return tuple(n if dim == 1 else 1 << (n - 1).bit_length() for dim, n in enumerate(shape))


def _work(region: ConvRegion) -> tuple[int, int]:
    """The bytes of the input and the output, and the multiplications, at the top of the class."""
    conv = region.conv
    x, y = (math.prod(_size_class(shape)) for shape in (conv.shape, conv.output_shape))
    products = (x if conv.geometry.transposed else y) * math.prod(conv.weight_shape[1:])
    return (x + y) * conv.dtype.itemsize, products


def _promise(region: ConvRegion) -> float:
    """Roughly in proportion to the time that measuring can save."""
    (size, products), conv = _work(region), region.conv
    is_awkward = conv.geometry.transposed or min(conv.weight_shape[:2]) < 32
    return (size + products / _PRODUCTS_PER_BYTE) * (_AWKWARD if is_awkward else 1)


def _index(region: ConvRegion) -> int:
    return region.conv.device.index if region.conv.device.type == "cuda" else CPU


def _key(region: ConvRegion, conditions: Conditions) -> str:
    conv = region.conv
    # Whether a fold divides the width decides whether it needs a copy.
    sizes = _size_class(conv.shape), math.gcd(conv.shape[-1], FOLDS[-1]), conv.weight_shape
    around: Any = [step and _outline(step) for step in (region.before, region.after)]
    if conditions.needs:  # The passes are measured without the chains.
        around = conditions.needs, conv.eager_last, trained_repeats(region)
    flags: tuple[Any, ...] = conditions.precision, conditions.benchmark
    if conv.dtype == torch.float32 and conditions.matmul_precision == "tf32":
        flags += (conditions.matmul_precision,)
    versions = torch.__version__, torch.backends.cudnn.version()
    described = conv.geometry, sizes, conv.dtype, around, flags, versions
    return digest("conv", get_device(_index(region)).name, repr(described))


def _outline(step: Step) -> list[Any]:
    """A chain's operations, and the dtype and fastest dim of each result, whatever the sizes."""
    outputs = chain_of(step).outputs
    return [step.label, *((out.dtype, (out.strides or ())[1:2] == (1,)) for out in outputs)]


def _restore(record: dict[str, Any]) -> Choice | None:
    """None if it is damaged, or from a later release. An earlier one's lacks the later fields."""
    config, layouts = record["config"], record.get("layouts")
    variant = _variant(config)
    data, weight = (_variant(config.get(name, {})) for name in ("data", "weight"))
    if not (variant and data and weight) or config.get("finish") not in FINISHES:
        return None
    numbers = list(map(layouts.get, LayoutTimes._fields)) if isinstance(layouts, dict) else [None]
    times = LayoutTimes(*numbers) if all(type(n) is float for n in numbers) else None
    return Choice(variant, config["finish"], data, weight, times)


def _variant(config: Any) -> Variant | None:
    if not isinstance(config, dict):
        return None
    usual = Variant()
    variant = usual._replace(**{name: config[name] for name in usual._fields if name in config})
    if list(map(type, variant)) != list(map(type, usual)):
        return None
    is_known = variant.form in (*SIMPLE_FORMS, *FORMS) and variant.merge > 0
    return variant if is_known and {variant.fold, variant.rows} <= set(FOLDS) else None
