"""The child process of `python -m bridge grade`: loads both files, checks and times."""

import ast
import os
import secrets
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from bridge.inline.loading import patch_load_inline
from bridge.modes import emulate, trace
from bridge.workbench.benching import bench
from bridge.workbench.checking import Expectation
from bridge.workbench.grading import CORRECT, WRONG, Grade, Task
from bridge.workbench.profiling import kernels_outside_torch
from cupy_kernels.emulator import EmulatorError
from cupy_kernels.runtime.cache import write_atomically

# With more, one call takes the emulator many seconds, and a grade takes several calls.
_MOST_ELEMENTS, _MOST_FLOPS = 1 << 21, 10**8


class Refusal(Exception):
    """The task cannot be graded. `args` are the finding's kind and its text."""


class Examination:
    """Fills `grade`, and saves it at each stage, since the process may end at any."""

    def __init__(self, task: Task, save: Callable[[Grade], None]) -> None:
        self.task, self.save, self.grade = task, save, Grade()
        self.has_gpu = torch.cuda.is_available()
        self.grade.device = torch.cuda.get_device_name() if self.has_gpu else "the emulator"

    def run(self) -> Grade:
        """Grade the task. No fault of either file is raised."""
        findings = self.grade.findings
        try:
            with ExitStack() as stack:
                stack.enter_context(patch_load_inline())
                stack.enter_context(torch.no_grad())
                if not self.has_gpu:
                    stack.enter_context(emulate())
                    stack.enter_context(_CpuAsCuda(self.task.reference, self.task.candidate))
                self._examine()
            self.grade.verdict = WRONG if findings else CORRECT
        except Refusal as refusal:
            findings[refusal.args[0]] = refusal.args[1]
        except Exception as error:
            if isinstance(error, EmulatorError) and "in thread" in str(error):
                if "does not support" not in str(error):
                    self.grade.verdict = WRONG
                findings["fault"] = str(error)
            else:
                text = "".join(traceback.format_exception_only(error)).strip()
                findings["error"] = f"while {self.grade.stage}: {text}"
        self._enter("done")
        return self.grade

    def _examine(self) -> None:
        self._enter("loading the reference")
        self.problem = _load(self.task.reference, "Model", "get_inputs", "get_init_inputs")
        if unknown := self.task.settings.keys() - vars(self.problem).keys():
            raise Refusal("error", f"{self.task.reference} has no global {min(unknown)}")
        vars(self.problem).update(self.task.settings)
        if not self.has_gpu:
            _refuse_if_large(self.problem)
        self._enter("building the candidate")
        solution = _load(self.task.candidate, "ModelNew")
        seed = self._fresh_seed()
        self.reference = self._model(self.problem.Model, seed)
        self.candidate = self._model(solution.ModelNew, seed)

        self._enter("checking")
        if not self._agrees(self._call, self._inputs()):
            return
        inputs = self._inputs()
        if self.has_gpu:
            self._enter("timing")
            self._time(inputs)
        # After the timings, which a candidate may have taken for the end of the checks.
        self._enter("checking again")
        self._probe(inputs)
        for _ in range(self.task.seeds - 1):
            if not self.grade.findings.keys() & {"mismatch", "cached"}:
                self._agrees(self._call, self._inputs())

    def _call(self, *inputs: Any) -> Any:
        """As a function, since its parameters and buffers may have any names."""
        result = self.candidate(*inputs)
        if self.has_gpu:
            torch.cuda.synchronize()  # Work on another stream is a finding of its own.
        return result

    def _agrees(self, function: Callable[..., Any], inputs: list[Any]) -> bool:
        with _without_tf32():
            report = Expectation(self.reference, inputs, False).judge(function, repeatable=False)
        problems = [
            f"{each.name}: {each.problem}"
            for each in report.comparisons
            if each.problem and (each.fault or not max(each.l2, each.worst) < self.task.tolerance)
        ]
        errors = [each.l2 for each in report.comparisons if not each.fault]
        if errors and not problems:
            self.grade.l2_error = max(self.grade.l2_error or 0.0, *errors)
        if problems:
            self.grade.findings["mismatch"] = "\n".join(problems)
        return not problems

    def _time(self, inputs: list[Any]) -> None:
        sides = {"reference": self.reference, "candidate": self.candidate}
        theirs, ours = bench(sides, *_copied(inputs), bytes_moved=0, seconds=0.2).values()
        self.grade.reference_us, self.grade.candidate_us = theirs.median, ours.median
        self.grade.speedup = theirs.median / ours.median
        if ours.other_stream:
            self.grade.findings["other stream"] = (
                "it returns with work pending on a stream that the caller's does not wait for"
            )

    def _probe(self, inputs: list[Any]) -> None:
        """Call it twice on the same tensors, and again once they hold other values."""
        held, findings = _copied(inputs), self.grade.findings
        self.grade.kernels = self._kernels(held)
        _overwrite(held, inputs)
        if not self.grade.kernels and not self._kernels(self._inputs()):
            findings["no kernel"] = "it launches no kernel of its own"
        elif not self.grade.kernels or not self._kernels(held):
            findings["cached"] = "it launches no kernel for inputs that it has seen"
        with _without_tf32():
            _overwrite(held, inputs)
            before = _copied(self._call(*held))
            _overwrite(held, fresh := self._inputs())
            with torch.random.fork_rng(range(torch.cuda.device_count())):
                after = _copied(self._call(*held))
        pairs = zip(_tensors(before), _tensors(after), strict=False)
        if all(torch.equal(*pair) for pair in pairs) and not self._agrees(lambda *_: after, fresh):
            del findings["mismatch"]
            findings.pop("no kernel", None)  # It may have launched one the first time.
            findings["cached"] = "it returns its earlier result, though its inputs have new values"

    def _kernels(self, inputs: list[Any]) -> list[str]:
        """Name the kernels of one call: those of `bridge`, or else any that are not torch's."""
        with trace() as launches:
            self._call(*inputs)
        names = [launch.name for launch in launches]
        if not names and self.has_gpu:
            names = kernels_outside_torch(lambda: self._call(*inputs))
        return list(dict.fromkeys(names))

    def _model(self, kind: Any, seed: int) -> Any:
        """Both are made from one seed, which is how KernelBench gives them the same weights."""
        torch.manual_seed(seed)
        arguments = self._placed(self.problem.get_init_inputs())
        torch.manual_seed(seed)
        return kind(*arguments).to("cuda" if self.has_gpu else "cpu")

    def _inputs(self) -> list[Any]:
        torch.manual_seed(self._fresh_seed())
        return self._placed(self.problem.get_inputs())

    def _placed(self, values: Any) -> list[Any]:
        return list(tree_map_only(Tensor, Tensor.cuda, values) if self.has_gpu else values)

    def _fresh_seed(self) -> int:
        self.grade.seeds.append(secrets.randbits(31))
        return self.grade.seeds[-1]

    def _enter(self, stage: str) -> None:
        self.grade.stage = stage
        self.save(self.grade)


class _CpuAsCuda(TorchFunctionMode):
    """With no GPU, the two files' Python sees the CPU as one, as their C++ does."""

    def __init__(self, *files: str) -> None:
        super().__init__()
        self.files = files

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.cuda:
            return args[0]
        if func == Tensor.is_cuda.__get__:  # type: ignore[attr-defined]
            frame: Any = sys._getframe(1)
            while "__torch_" in frame.f_code.co_name:  # Those of other modes.
                frame = frame.f_back
            return frame.f_code.co_filename in self.files
        if func is Tensor.to or "device" in (kwargs or ()):
            args, kwargs = tree_map(_on_cpu, (args, kwargs))
        return func(*args, **(kwargs or {}))


def _on_cpu(value: Any) -> Any:
    names_gpu = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return "cpu" if names_gpu else value


def _load(path: str, *names: str) -> ModuleType:
    module = ModuleType(f"graded_{names[0]}")
    module.__file__, sys.modules[module.__name__] = path, module
    sys.path.insert(0, os.path.dirname(os.path.abspath(path)))
    exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))
    if missing := [name for name in names if not hasattr(module, name)]:
        raise Refusal("error", f"{path} does not define {' or '.join(missing)}")
    return module


def _refuse_if_large(problem: Any) -> None:
    """Size the task on meta tensors, which take no memory and no time."""

    def refuse(amount: int, most: int, unit: str) -> None:
        if amount > most:
            raise Refusal(
                "too large",
                f"there is no GPU, and the task has {amount:.2g} {unit} where the emulator takes "
                f"{most:.2g}. Shrink it, as with --set batch_size=2",
            )

    try:
        with torch.device("meta"):
            inputs = problem.get_inputs()
            refuse(sum(map(Tensor.numel, _tensors(inputs))), _MOST_ELEMENTS, "input elements")
            model = problem.Model(*problem.get_init_inputs())
            with FlopCounterMode(display=False) as counter:
                outputs = model(*inputs)
    except (RuntimeError, TypeError):
        return  # It reads its values. The time limit still holds.
    refuse(sum(map(Tensor.numel, _tensors(outputs))), _MOST_ELEMENTS, "output elements")
    refuse(counter.get_total_flops(), _MOST_FLOPS, "operations")


def _without_tf32() -> Any:
    """TF32 would widen the limits, which follow the reference's own error."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _copied(values: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, values)


def _overwrite(targets: Any, sources: Any) -> None:
    """Through `data`, so that neither the address nor the version tells of the change."""
    for target, source in zip(_tensors(targets), _tensors(sources), strict=True):
        if target.shape == source.shape:
            target.data.copy_(source)
        else:
            target.data = source.clone()


if __name__ == "__main__":
    _, described, notes = sys.argv
    Examination(
        Task(**ast.literal_eval(described)),
        lambda grade: write_atomically(Path(notes), grade.to_json().encode()),
    ).run()
