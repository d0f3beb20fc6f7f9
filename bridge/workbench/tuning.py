"""`bridge.tune`: search a kernel's defines and launch shapes for the fastest that is right."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from bridge import tensors
from bridge.autotune import Measured, autotune
from bridge.launch import TorchKernel
from bridge.modes import state
from bridge.rules import Rule
from bridge.templates import Instances, Template
from bridge.workbench.compiling import in_parallel, prepare
from bridge.workbench.harness import Harness
from bridge.workbench.stopwatch import require_gpu
from bridge.workbench.tuned import Candidate, Tuned, by_name, rejections
from cupy_kernels.runtime.arguments import bind
from cupy_kernels.runtime.cache import digest
from cupy_kernels.runtime.device import CPU, get_device
from cupy_kernels.runtime.kernel import Kernel
from cupy_kernels.runtime.nvrtc import CompileError
from cupy_kernels.runtime.source import Define, assemble, without_comments

Space = dict[str, list[Define]]


def tune(
    kernel: Kernel,
    args: Sequence[Any],
    *,
    launch: Callable[..., Any],
    reference: Callable[..., Any],
    defines: Mapping[str, Iterable[Define]] | None = None,
    shapes: Mapping[str, Iterable[Define]] | None = None,
    repeatable: bool = True,
    cold: bool = False,
    remember: bool = True,
    progress: bool = True,
) -> Tuned:
    """Try every combination of `defines` and `shapes`, and return the fastest that is right.

    Candidates work on copies, so the tensors in `args` stay as they were. One that does not
    compile, launch or pass `bridge.check` is rejected. In the emulator nothing can be timed, and
    the first that passes is returned.

    Args:
        kernel: The kernel to vary.
        args: The arguments of a typical launch.
        launch: Returns `(grid, block)` or `(grid, block, shared_mem)`. It names the kernel's
            parameters, defines and shapes that it needs: `lambda rows, BLOCK: (rows, BLOCK)`.
        reference: Returns what the kernel's non-const tensors must hold afterwards, in order or
            as a dict by name. It names the parameters that it reads: `lambda x: x.softmax(-1)`.
            Outputs that it does not read are poisoned before the check.
        defines: The values to try for each macro.
        shapes: The values to try for names that only `launch` uses.
        repeatable: Reject candidates whose results vary between runs.
        cold: Time with a cold L2 cache.
        remember: Keep the winner on disk by source, card and size class (each size rounded up to
            a power of two). A remembered winner is checked again, but not timed.
        progress: Show a progress bar.
    """
    if not isinstance(kernel, Kernel):
        raise TypeError(f"expected a kernel from bridge.kernel or %%cuda, got {kernel!r}")
    if isinstance(kernel, Template):
        kernel = Instances(kernel).for_arguments(args)
    device = _device_of_launch(kernel, args)
    macros, extras = _space(defines), _space(shapes)
    names = [*by_name(kernel, args), *macros, *extras]
    _check_names(kernel, macros, extras, names)
    rule = Rule("launch", launch, names)
    if unused := extras.keys() - set(rule.names):
        raise ValueError(f"shapes has {sorted(unused)}, which the launch function does not take")

    harness = Harness(kernel, args, rule, reference)
    candidates = _candidates(kernel, macros, extras)

    def restore(earlier: dict[str, Any]) -> Tuned | None:
        for candidate in candidates:
            if candidate.config == earlier["config"] and _passes(candidate, harness, repeatable):
                candidate.microseconds = earlier["microseconds"]
                return Tuned([candidate], rule, remembered=True)
        return None

    def search() -> Measured:
        _compile(candidates, device, progress)
        for candidate in _bar(candidates, "checking and timing", len(candidates), progress):
            if _passes(candidate, harness, repeatable):
                candidate.microseconds = _time(candidate, harness, device, cold)
        if all(candidate.rejected for candidate in candidates):
            raise RuntimeError("\n  ".join([f"no {kernel.name} passed:", *rejections(candidates)]))
        best = Tuned(candidates, rule, remembered=False)
        about = {"kernel": kernel.name, "card": get_device(device).name}
        record = about | {"config": best.config, "microseconds": best.microseconds}
        return Measured(best, None if best.microseconds is None else record)

    key = _key(kernel, args, device, macros | extras, cold) if remember else None
    with torch.cuda.device(device):  # Does nothing for the CPU's index.
        tuned: Tuned = autotune(key, restore, search)
    return tuned


def _device_of_launch(kernel: Kernel, args: Sequence[Any]) -> int:
    """Refuse arguments that no candidate could take, and return where they are."""
    _, device, _ = bind(kernel.signature, args, tensors)
    if device in (None, CPU) and not state.emulating:
        require_gpu("bridge.tune")
        raise ValueError("bridge.tune times work on a GPU, but no argument is on one")
    return CPU if device is None else device


def _space(axes: Mapping[str, Iterable[Define]] | None) -> Space:
    space = {}
    for name, values in (axes or {}).items():
        listed = isinstance(values, Iterable) and not isinstance(values, str)
        space[name] = list(values) if listed else []
        if not space[name] or not all(isinstance(value, Define) for value in space[name]):
            raise ValueError(f"{name} needs a list of numbers or strings to try, got {values!r}")
    return space


def _check_names(kernel: Kernel, macros: Space, extras: Space, names: Sequence[str]) -> None:
    """Refuse a search whose candidates would all be the same without saying so."""
    if not macros and not extras:
        raise ValueError("there is nothing to search: give defines, shapes or both")
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ValueError(f"{sorted(repeated)} must be only one of parameter, define and shape")
    program = assemble(kernel.source, kernel.name, {}, kernel.options)
    code = "\n".join(
        [without_comments(program.text), kernel.name, *map(str, kernel.defines.values())]
    )
    for macro in macros:
        name = re.escape(macro)
        if not re.search(rf"\b{name}\b", code):
            raise ValueError(f"the source of {kernel.name} never uses the define {macro}")
        guarded = re.search(rf"(#\s*ifn?def|\bdefined)[\s(]+{name}\b", code)
        if re.search(rf"#\s*define\s+{name}\b", code) and not guarded:
            raise ValueError(f"the source defines {macro} itself: put that under #ifndef {macro}")


def _candidates(kernel: Kernel, macros: Space, extras: Space) -> list[Candidate]:
    candidates = []
    for chosen in _combinations(macros):
        variant = TorchKernel(kernel.source, kernel.name, kernel.defines | chosen, kernel.options)
        candidates += [Candidate(chosen | shape, variant) for shape in _combinations(extras)]
    return candidates


def _combinations(space: Space) -> list[dict[str, Define]]:
    return [dict(zip(space, values, strict=True)) for values in itertools.product(*space.values())]


def _key(kernel: Kernel, args: Sequence[Any], device: int, space: Space, cold: bool) -> str:
    def size_class(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.dtype, [*map(size_class, value.shape)], value.is_contiguous()
        return (value - 1).bit_length() if type(value) is int else type(value).__name__

    program = kernel.program
    sizes = [size_class(value) for value in by_name(kernel, args).values()]
    search = repr((sizes, sorted(space.items()), cold))
    return digest(program.text, program.entry, *program.options, get_device(device).name, search)


def _compile(candidates: Sequence[Candidate], device: int, progress: bool) -> None:
    from cupy_kernels import emulator  # Only here, to keep `import bridge` quick.

    def compile_one(kernel: Kernel) -> str | None:
        try:
            prepare(kernel, device)
            if device == CPU:
                emulator.build(kernel.program)
        except (CompileError, emulator.EmulatorError) as error:
            return _summary(error)
        return None

    kernels = list(dict.fromkeys(candidate.kernel for candidate in candidates))
    outcomes = _bar(in_parallel(compile_one, kernels), "compiling", len(kernels), progress)
    errors = dict(zip(kernels, outcomes, strict=True))
    for candidate in candidates:
        candidate.rejected = errors[candidate.kernel]


def _passes(candidate: Candidate, harness: Harness, repeatable: bool) -> bool:
    if candidate.rejected:
        return False
    try:
        candidate.rejected = harness.problem(candidate, repeatable)
    except (RuntimeError, ValueError, TypeError) as error:
        _require_live_context(candidate)
        candidate.rejected = _summary(error)
    return not candidate.rejected


def _require_live_context(candidate: Candidate) -> None:
    """A refused launch only rejects its candidate, but a fault ends the process's use of CUDA."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        raise RuntimeError(
            f"{candidate.kernel.name} with {candidate.label} faulted: {_summary(error)}. Restart "
            "Python, and tune with small CPU tensors inside `with bridge.emulate():` for the line"
        ) from None


def _time(candidate: Candidate, harness: Harness, device: int, cold: bool) -> float | None:
    return None if device == CPU else harness.microseconds(candidate, cold)


def _summary(error: Exception) -> str:
    lines = str(error).splitlines() or [type(error).__name__]
    return next((line for line in lines if "error" in line), lines[0]).strip()


def _bar(items: Iterable[Any], title: str, total: int, shown: bool) -> Iterable[Any]:
    # The plain bar works in a terminal and in Jupyter alike, and needs no widgets.
    from tqdm import tqdm

    bar: Iterable[Any] = tqdm(items, desc=title, total=total, leave=False, disable=not shown)
    return bar
