"""Decide which values of a segment are stored, in which layout, and by which chain."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from bridge.ops.chain_launch import gradient_strides
from cupy_kernels.reductions.ir.nodes import Node, Output, Shape

from ..lower.layout import channels_last, dense_like, same_layout, suggests_channels_last
from ..lower.lazy import INTEGERS, ChainBuilder, Lazy, Role, dtype_name, owner_of
from ..lower.views import Piece
from ..steps import A_VIEW, Step, donate_conv_outputs, executor_of
from .forms import IN_TORCH, Form, Forms, any_layout
from .growing import share_cats

# A pointwise value of up to this many ops is computed again rather than stored.
_RECOMPUTED_OPS = 4
# Each slice that is not stored yet takes a recursion to fetch, so this bounds its depth.
_MOST_NESTED_SLICES = 16


def _ancestors(roots: Iterable[Lazy], stop: Callable[[Lazy], bool]) -> list[Lazy]:
    """The roots and their operands in program order, down to where `stop` holds."""
    found, pending = set(), list(roots)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += () if stop(value) else value.operands
    return sorted(found, key=lambda value: value.serial)


def _pooled(stored: Sequence[tuple[Lazy, Form]], work: Sequence[Lazy]) -> list[tuple[Lazy, Form]]:
    """Those to store before a pool, whose own kernel would otherwise compute them again.

    With gradients they stay in its chain, whose backward then saves a pass.
    """
    if torch.is_grad_enabled() or not stored:
        return []
    read = {value.operands[0] for value in work if value.pools}
    return [(value, form) for value, form in stored if value in read and form.dtype == value.dtype]


class Placement:
    """The steps that give each of `results` eager's layout and aliasing.

    Args:
        given: the register of each value that exists already. New registers are negative.
        results: the values that the rest of the graph reads.
        forced: values to compute for their effects.
        counters: 0-d integers to raise by one, which some chain does in passing.
    """

    def __init__(
        self,
        given: Mapping[Lazy, int],
        results: Sequence[Lazy],
        forced: Sequence[Lazy],
        counters: Sequence[Lazy],
    ) -> None:
        self.steps: list[Step] = []
        self._registers = itertools.count(-1, -1)
        self._stored: dict[Lazy, dict[Form, int]] = defaultdict(dict)
        self._replayed: dict[Lazy, int] = {}
        self._splits: dict[tuple[object, int], int] = {}
        for value, register in given.items():
            self._stored[value][Form(value.dtype, value.strides)] = register
        self._counters = list(counters)
        values = _ancestors([*results, *forced], stop=lambda _: False)
        self._exact = dict.fromkeys(map(owner_of, results))
        shared = share_cats(values, self._exact)
        self._forms = Forms(values, self._exact)
        self._unfinished = dict.fromkeys(value for value in forced if value.build)

        depth: dict[Lazy, int] = {}
        for value in values:
            is_slice = value.role is Role.VIEW and value.build is None
            depth[value] = is_slice + max(map(depth.__getitem__, value.operands), default=0)
            if value.role in IN_TORCH:
                self._call(value, self._forms.written(value))
            elif value in shared:
                self._call(value, Form(value.dtype, shared[value]))
            elif value.joins is not None:
                self._fetch(value, self._form_of_cat(value))
            elif depth[value] == _MOST_NESTED_SLICES and is_slice:
                self._fetch(value, any_layout(value))
            else:
                continue
            depth[value] = 0
        self._finish()
        self.registers = {value: self._as_in_eager(value) for value in results}
        for counter in self._counters:
            reads = (self._fetch(counter, any_layout(counter)),)
            self._emit(lambda count: count.add_(1), reads, "add_", "it counts batches")
        if torch.is_grad_enabled():
            self.steps = donate_conv_outputs(self.steps, set(self.registers.values()))

    def _emit(self, function: Any, reads: Sequence[int], label: str, reason: str) -> int:
        register = next(self._registers)
        self.steps.append(Step(function, tuple(reads), register, label, reason))
        return register

    def _call(self, value: Lazy, written: Form) -> None:
        reads = [self._fetch(x, self._forms.read(value, x)) for x in value.operands]
        register = self._emit(value.call, reads, value.label, value.reason)
        self._stored[value][written] = register

    def _form_of_cat(self, cat: Lazy) -> Form:
        """A cat is always stored, so it may as well be in a form that is wanted."""
        forms = [self._forms.read(user, cat) for user in self._forms.users[cat]]
        forms += [Form(cat.dtype, cat.strides)] * (cat in self._exact)
        return min(forms, key=lambda form: form.strides is None)

    def _finish(self) -> None:
        """Compute the results. Those that share work share a chain, and so a pass over it."""
        groups: list[tuple[set[Lazy], list[Lazy]]] = []
        for value in filter(self._is_pending, self._exact):
            cone = {v for v in _ancestors([value], self._is_source) if v.numel >= value.numel > 0}
            members = [value]
            for group in [group for group in groups if group[0] & cone]:
                groups.remove(group)
                cone, members = cone | group[0], group[1] + members
            groups.append((cone, members))
        for _, members in groups:
            self._chain([(value, Form(value.dtype, value.strides)) for value in members])
        while self._unfinished:
            value = next(reversed(self._unfinished))
            self._chain([(value, any_layout(value))])

    def _as_in_eager(self, value: Lazy) -> int:
        """A view is taken again of its stored owner, so that it aliases as it does in eager."""
        views = []
        while value.role is Role.VIEW and value not in self._replayed:
            views.append(value)
            value = value.operands[0]
        is_view = value.role is Role.VIEW
        register = (
            self._replayed[value]
            if is_view
            else self._fetch(value, Form(value.dtype, value.strides))
        )
        for view in reversed(views):
            register = self._replayed[view] = self._emit_view(view, register)
        return register

    def _emit_view(self, view: Lazy, source: int) -> int:
        """The pieces of a split come from one call, whose backward is then a single cat."""
        if not isinstance(view.call, Piece):
            return self._emit(view.call, [source], view.label, A_VIEW)
        split, number = view.call.split, view.call.number
        if (split, source) not in self._splits:
            self._splits[split, source] = self._emit(split, [source], view.label, A_VIEW)
        return self._emit(operator.itemgetter(number), [self._splits[split, source]], "", "")

    def _as_stored(self, value: Lazy) -> Form:
        """The form in which a chain reads a source."""
        return Form(self._forms.stored_dtype(value), None)

    def _find(self, value: Lazy, wanted: Form) -> int | None:
        for (dtype, strides), register in self._stored[value].items():
            if dtype == wanted.dtype and (
                wanted.strides is None
                or (strides is not None and self._serves(value, strides, wanted.strides))
            ):
                return register
        return None

    def _serves(self, value: Lazy, stored: Shape, wanted: Shape) -> bool:
        """For a result, the strides of dims of size 1 count too: torch picks layouts by them."""
        if not same_layout(value.shape, stored, wanted):
            return False
        is_result = value in self._exact and wanted == value.strides
        return not is_result or suggests_channels_last(value, stored) == suggests_channels_last(
            value
        )

    def _is_pending(self, value: Lazy) -> bool:
        return value.build is not None and self._find(value, self._as_stored(value)) is None

    def _is_source(self, value: Lazy) -> bool:
        return not self._is_pending(value)

    def _fetch(self, value: Lazy, wanted: Form) -> int:
        """The register of `value` in this form, after the steps that make it."""
        if value.role is Role.VIEW and self._find(value, wanted) is None:
            self._take_view(value, wanted)
        if self._find(value, wanted) is None:
            self._chain([(value, wanted)])
        register = self._find(value, wanted)
        assert register is not None
        return register

    def _take_view(self, view: Lazy, wanted: Form) -> None:
        """Let torch take the view, if that costs nothing or if no chain could give it."""
        owner, eager = owner_of(view), Form(view.dtype, view.strides)
        is_free = self._find(owner, Form(owner.dtype, owner.strides)) is not None
        has_gaps = view.strides != dense_like(view)
        fits = wanted == eager or wanted.strides is None
        if (fits and is_free) or (wanted == eager and has_gaps) or view.dtype in INTEGERS:
            self._stored[view][eager] = self._as_in_eager(view)
        elif view.build is None and self._find(view, any_layout(view)) is None:
            source = self._fetch(view.operands[0], any_layout(view.operands[0]))
            self._stored[view][any_layout(view)] = self._emit_view(view, source)

    def _is_cheap(self, value: Lazy) -> bool:
        """Whether computing `value` again costs no more than reading it back."""
        cone = _ancestors([value], self._is_source)
        roles = [v.role for v in cone if self._is_pending(v)]
        large = [v for v in cone if self._is_source(v) and 4 * v.numel > value.numel]
        return (
            Role.STAGE not in roles
            and roles.count(Role.POINTWISE) <= _RECOMPUTED_OPS
            and len(large) <= 1
        )

    def _chain(self, targets: list[tuple[Lazy, Form]]) -> None:
        """One chain that stores the targets, and whatever else of its work is needed later."""
        roots = [value for value, _ in targets]
        while missing := [
            value
            for value in _ancestors(roots, self._is_source)
            if self._is_source(value) and self._find(value, self._as_stored(value)) is None
        ]:
            self._fetch(missing[0], any_layout(missing[0]))
        targets = [(value, form) for value, form in targets if self._find(value, form) is None]
        if not targets:
            return
        cone = _ancestors([value for value, _ in targets], self._is_source)
        work = [value for value in cone if self._is_pending(value)]
        later = self._needed_later(work)
        if first := _pooled(later, work):
            self._chain(first)
            self._chain(targets)
            return
        wanted = targets + later

        builder = ChainBuilder()
        nodes: dict[Lazy, Node] = {}
        sources = [value for value in cone if self._is_source(value)]
        counters = self._take_counters(work)
        for value in (*sources, *counters):
            nodes[value] = builder.input(value.shape, dtype_name(self._as_stored(value).dtype))
        reads = tuple(self._fetch(value, self._as_stored(value)) for value in (*sources, *counters))
        for value in work:
            assert value.build is not None
            assert not value.forced or value in self._unfinished, "an effect would happen twice"
            self._unfinished.pop(value, None)
            nodes[value] = value.build(builder, *(nodes[operand] for operand in value.operands))

        outputs, writes = [], []
        natural = {value: self._natural_strides(value, sources) for value, _ in wanted}
        for value, form in sorted(wanted, key=lambda pair: pair[1].strides is None):
            if self._find(value, form) is None:
                strides = natural[value] if form.strides is None else form.strides
                outputs.append(Output(nodes[value], dtype_name(form.dtype), strides))
                writes.append(next(self._registers))
                self._stored[value][Form(form.dtype, strides)] = writes[-1]
        chain = builder.finish(outputs, builder.updates, [nodes[counter] for counter in counters])
        label = " > ".join(value.label for value in work if value.label) or "change of layout"
        forms = {r: form for value in nodes for form, r in self._stored[value].items()}
        layouts = tuple(forms[read].strides for read in reads)
        exposed = tuple(place for place, value in enumerate(sources) if self._is_exposed(value))
        self.steps.append(
            Step(executor_of(chain, exposed=exposed), reads, tuple(writes), label, layouts=layouts)
        )

    def _is_exposed(self, value: Lazy) -> bool:
        """Whether something else may change a chain's source before its backward pass."""
        owner = owner_of(value)
        is_seen = owner.role is Role.GIVEN or owner in self._exact
        return torch.is_grad_enabled() and is_seen and owner.exposed

    def _take_counters(self, work: Sequence[Lazy]) -> list[Lazy]:
        """One counter for each norm of `work` that updates its running statistics."""
        norms = [value for value in work if value.writes]
        taken = [c for c in self._counters if norms and c.device == norms[0].device][: len(norms)]
        self._counters = [counter for counter in self._counters if counter not in taken]
        return taken

    def _needed_later(self, work: Sequence[Lazy]) -> list[tuple[Lazy, Form]]:
        """The values of `work` that something outside it reads, unless they are cheap."""
        inside = set(work)
        wanted = []
        for value in work:
            outside = [user for user in self._forms.users[value] if user not in inside]
            forms = [self._forms.read(user, value) for user in outside]
            if value in self._exact:
                forms.append(Form(value.dtype, value.strides))
            if forms and not self._is_cheap(value):
                wanted += [(value, form) for form in forms]
        return wanted

    def _natural_strides(self, value: Lazy, sources: Sequence[Lazy]) -> Shape:
        """Where any layout will do: that of the largest source, so that nothing is transposed."""
        if value.dtype in INTEGERS:  # No chain could copy or reshape it later.
            return dense_like(value)
        largest = max(sources, key=lambda source: source.numel)
        strides = next(iter(self._stored[largest])).strides
        strides = strides and gradient_strides(largest.shape, strides)  # Without its gaps.
        if largest.ndim == value.ndim >= 3 and strides in (None, channels_last(largest.shape)):
            return channels_last(value.shape)
        return dense_like(value)
