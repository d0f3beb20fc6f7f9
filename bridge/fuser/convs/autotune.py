"""Race the choices for a region, on random tensors of its shapes."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cupy_kernels.reductions.ir.nodes import Shape, dense_strides
from cupy_kernels.runtime.background import finish_all

from ..lower.layout import channels_last
from ..steps import Step, compile_ahead, fresh_registers
from .choices import FINISHES, Choice, LayoutTimes, finished
from .conditions import Conditions
from .conv import Conv, gradients
from .fused import FusedConv
from .gradients import CELLS, GRAD, RESULT, WEIGHT, Passes, X, can_read_posed, trained_repeats
from .race import Race, is_out_of_memory
from .region import ConvRegion, chain_of, reads_channels_last
from .slicing import exceeds_eager
from .upsampled import Upsampled
from .variants import EAGER, UPSAMPLING, Variant, promising_variants

# A pose must gain the first share of the time. A finish that saves memory may cost the second.
_POSE_MARGIN, _MEMORY_MARGIN = 0.02, 0.01
_SAVES_MEMORY = ("in place", "halves")

Entrants = dict[Any, list[Step]]
Times = Mapping[Any, float]
Form = tuple[Shape, Shape, torch.dtype]


class Outcome(NamedTuple):
    """The winner, its time and that of the usual variant, and whether every choice could run."""

    choice: Choice
    microseconds: float
    usual: float
    is_complete: bool


class ConvTuner:
    """Measures on the current device and stream. It touches no tensor of the caller's.

    The entrants' kernels start compiling as soon as it is made.
    """

    def __init__(self, region: ConvRegion, conditions: Conditions) -> None:
        self.region, self._conditions = region, conditions
        conv, matmul = region.conv, conditions.allows_matmul(region.conv.dtype)
        self._title = f"{region.step.label} of {conv.shape} with {conv.weight_shape}"
        self._registers = fresh_registers(region.steps)
        self._is_complete = True
        if conditions.needs is None:
            self._entrants = {"": self._choices(map(Choice, promising_variants(region, matmul)))}
            return
        self._passes = passes = Passes(conv)
        self._entrants = {
            name: self._started({v: passes.steps(name, v) for v in passes.variants(name, matmul)})
            for name in ("forward", *itertools.compress(("data", "weight"), conditions.needs))
        }

    def run(self) -> Outcome | None:
        """None if there is not even the memory for the usual variant."""
        finish_all()
        try:
            with torch.no_grad():
                return self.decide()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return None

    def decide(self) -> Outcome | None:
        is_trained = self._conditions.needs is not None
        outcome = self._decide_passes() if is_trained else self._decide_region()
        if outcome and not self.region.conv.eager_last and (is_trained or not self._is_alone()):
            outcome = outcome._replace(choice=outcome.choice._replace(times=self._layouts(outcome)))
        return outcome and outcome._replace(is_complete=self._is_complete)

    def _is_alone(self) -> bool:
        """Whether the region starts and ends in eager's layout, so that its race has it all."""
        before, step, after, _ = self.region
        is_first = before is not None and not reads_channels_last(before)
        return is_first and min((after or step).written) >= 0

    def _decide_region(self) -> Outcome | None:
        """Times the variants, and then the finishes of the fastest."""
        region, inputs = self.region, _random(_region_forms(self.region), self.region.conv)
        results = (region.after or region.step).written
        race = self._race("", inputs, region.step.reads[1:], results)
        self._enter(race, self._entrants[""])
        if Choice() not in race.times:
            return None
        # In a network, the peak of memory is seldom at one conv, and each finish takes compiling.
        if not self._conditions.in_network or exceeds_eager(region):
            variant = _best(race.times).variant
            finishes = self._choices(Choice(variant, finish) for finish in FINISHES[1:])
            finish_all()
            self._enter(race, finishes)
        best = _best(race.times)
        return Outcome(best, race.times[best], race.times[Choice()], True)

    def _decide_passes(self) -> Outcome | None:
        """Each pass has a race of its own."""
        inputs = _random(_pass_forms(self.region.conv, channels_last), self.region.conv)
        winners, times = dict.fromkeys(("data", "weight"), Variant()), {}
        for name, entrants in self._entrants.items():
            race = self._race(name, inputs, (X, GRAD) if name == "weight" else (WEIGHT,), (RESULT,))
            self._enter(race, entrants, timed=self._timed(name))
            if Variant() not in race.times:
                return None
            winners[name] = _best({Choice(v): time for v, time in race.times.items()}).variant
            times[name] = race.times
        usual = sum(each[Variant()] for each in times.values())
        best = sum(each[winners[name]] for name, each in times.items())
        if times.keys() >= {"data", "weight"}:
            apart = sum(times[name][winners[name]] for name in ("data", "weight"))
            for time, data, weight in self._sharing(inputs, times["data"], times["weight"], apart):
                if time < apart:
                    best, apart = best - apart + time, time
                    winners |= {"data": data, "weight": weight}
        if (repeats := trained_repeats(self.region)) and (time := self._upsampled(repeats)) < best:
            return Outcome(Choice(UPSAMPLING), time, usual, True)
        choice = Choice(winners["forward"], data=winners["data"], weight=winners["weight"])
        return Outcome(choice, best, usual, True)

    def _timed(self, name: str) -> int | None:
        """How many of a pass's steps count. A chain reads the output where a pose leaves it."""
        return 1 if name == "forward" and can_read_posed(self.region) else None

    def _sharing(
        self, inputs: Mapping[int, Tensor], of_data: Times, of_weight: Times, apart: float
    ) -> Iterator[tuple[float, Variant, Variant]]:
        """The time of both gradients, for variants that share their copy and might beat `apart`."""
        for data, time in of_data.items():
            if not (sharing := self._passes.sharing(data)):
                continue
            weight, copy = sharing
            if max(time, of_weight.get(weight, math.inf)) < apart:
                race = self._race("shared", inputs, (), (CELLS,))
                self._enter(race, {data: [copy]}, checked=False)
                yield time + of_weight[weight] - race.times.get(data, 0.0), data, weight

    def _upsampled(self, repeats: Shape) -> float:
        """The time of all passes with the upsampling folded in; infinite if one cannot be had."""
        passes = Passes(self.region.conv)
        conv, upsampled = passes.conv, Upsampled(passes.conv, repeats)
        folded = self._started(passes.with_upsampling(upsampled))
        plain: dict[str, Any] = {
            "forward": lambda grad, x, weight: conv(upsampled.repeated(x), weight),
            "data": lambda grad, x, w: upsampled.plain_gradients(grad, x, w, (True, False))[0],
            "weight": lambda grad, x, w: upsampled.plain_gradients(grad, x, w, (False, True))[1],
        }
        sizes = (size // count for size, count in zip(conv.shape[2:], repeats, strict=True))
        shape = (*conv.shape[:2], *sizes)
        forms = _pass_forms(conv, channels_last) | {X: (shape, channels_last(shape), conv.dtype)}
        inputs, total = _random(forms, conv), 0.0
        for name in self._entrants:
            race = self._race(name, inputs, (X,) if name == "weight" else (WEIGHT,), (RESULT,))
            reference = [Step(plain[name], (GRAD, X, WEIGHT), RESULT)]
            entrants = {"repeated pixels": reference, UPSAMPLING: folded[name]}
            self._enter(race, entrants, timed=self._timed(name))
            total += race.times.get(UPSAMPLING, math.inf)
        return total

    def _layouts(self, outcome: Outcome) -> LayoutTimes | None:
        """What the layout of a stretch is chosen by, where eager torch has the contiguous one."""
        conv, needs = self.region.conv, self._conditions.needs
        geometry, contiguous = conv.numeric_geometry, dataclasses.replace(conv, contiguous=True)
        entrants = {"contiguous": [Step(contiguous, (X, WEIGHT), RESULT)]}
        if needs and geometry and any(needs):
            backward = Step(
                functools.partial(gradients, geometry, needs=needs), (GRAD, X, WEIGHT), -1
            )
            entrants["contiguous"].append(backward)
        eager = self._unchecked(dense_strides, entrants | {"copy": [Step(torch.neg, (X,), RESULT)]})
        last = outcome.microseconds
        if needs is None:
            alone = self._unchecked(channels_last, {"alone": [Step(conv, (X, WEIGHT), RESULT)]})
            is_last = outcome.choice.variant not in (EAGER, Variant("contiguous"))
            last = alone.get("alone", math.nan) - (outcome.usual - last) * is_last
        if len(eager) < 2 or math.isnan(last):
            return None
        size = math.prod(conv.shape) * conv.dtype.itemsize
        return LayoutTimes(last, eager["contiguous"], eager["copy"] / size)

    def _unchecked(self, strides_of: Any, entrants: Entrants) -> dict[Hashable, float]:
        forms = _pass_forms(self.region.conv, strides_of)
        if self._conditions.needs is None:
            del forms[GRAD]
        race = self._race("layout", _random(forms, self.region.conv), (), (RESULT,))
        self._enter(race, entrants, checked=False)
        return race.times

    def _race(self, name: str, inputs: Mapping[int, Tensor], operands: Any, results: Any) -> Race:
        title, dtype = f"{self._title} {name}".strip(), self.region.conv.dtype
        return Race(title, inputs, operands, results, dtype, self._conditions)

    def _enter(
        self, race: Race, entrants: Entrants, checked: bool = True, timed: int | None = None
    ) -> None:
        race.enter(entrants, checked, timed)
        self._is_complete &= race.is_complete

    def _choices(self, choices: Iterable[Choice]) -> Entrants:
        """The steps of those that apply."""
        found = {choice: finished(self.region, choice, self._registers) for choice in choices}
        entrants = {choice: steps for choice, steps in found.items() if steps}
        for steps in entrants.values() if self._conditions.in_network else ():
            # There a residual will come with notes that spare the search for NaNs. Any will do.
            if isinstance(steps[-1].function, FusedConv):
                _, _, _, _, notes, *added = reads = steps[-1].reads
                steps[-1] = steps[-1]._replace(reads=(*reads, notes) if added else reads)
        return self._started(entrants)

    def _started(self, entrants: Entrants) -> Entrants:
        given = {X: torch.empty(0, device=self.region.conv.device)}
        for steps in entrants.values():
            compile_ahead(steps, given)
        return entrants


def _best(times: Times) -> Choice:
    def score(choice: Choice) -> float:
        plain = EAGER if Choice(EAGER) in times else Variant()
        margin = _POSE_MARGIN * (choice.variant != plain)
        return times[choice] * (1 + margin - _MEMORY_MARGIN * (choice.finish in _SAVES_MEMORY))

    best: Choice = min(times, key=score)
    return best


def _pass_forms(conv: Conv, strides_of: Any) -> dict[int, Form]:
    shapes = {X: conv.shape, WEIGHT: conv.weight_shape, GRAD: conv.output_shape}
    return {register: (shape, strides_of(shape), conv.dtype) for register, shape in shapes.items()}


def _region_forms(region: ConvRegion) -> dict[int, Form]:
    """For each register that the region reads from outside."""
    conv, forms = region.conv, {}
    forms[region.step.reads[0]] = conv.shape, channels_last(conv.shape), conv.dtype
    forms[region.step.reads[1]] = conv.weight_shape, conv.weight_strides, conv.weight_dtype
    for step in filter(None, (region.before, region.after)):
        for read, node, strides in zip(
            step.reads, chain_of(step).inputs, step.layouts, strict=True
        ):
            dtype = getattr(torch, node.dtype)
            forms[read] = node.shape, strides or dense_strides(node.shape), dtype
    written = {register for step in region.steps for register in step.written}
    return {register: form for register, form in forms.items() if register not in written}


def _random(forms: Mapping[int, Form], conv: Conv) -> dict[int, Tensor]:
    """Zeros can run faster than data does, and what is not finite runs slower."""
    generator, inputs = torch.Generator(conv.device), {}
    for register, (shape, strides, dtype) in forms.items():
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        memory = torch.zeros(span, dtype=dtype, device=conv.device)
        bound = math.prod(shape[1:]) ** -0.5 if shape == conv.weight_shape else 1.0
        is_vector = sum(size > 1 for size in shape) <= 1  # It may be a variance.
        if dtype.is_floating_point:
            memory.uniform_(bound / 2 if is_vector else -bound, bound, generator=generator)
        inputs[register] = memory.as_strided(shape, strides)
    return inputs
