"""What Dynamo would trace, although its graph would not then do what the Python does."""

import dis
import functools
import re
from collections.abc import Container, Iterable, Sequence
from types import CodeType

from torch import fx, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from bridge.internals import hook_tables

# These only compute a weight from parameters.
_REPARAMETRIZATIONS = (WeightNorm, SpectralNorm, BasePruningMethod)
# An op that passed on fake tensors raises none of these on real ones.
_FORESEEN = frozenset(
    {"TypeError", "AttributeError", "KeyError", "NameError", "StopIteration", "ImportError"}
    | {"ModuleNotFoundError", "GeneratorExit", "KeyboardInterrupt"}
)
_FRAME = re.compile(r'File "(.*)", line (\d+), in (\S+)')


def has_hook(module: nn.Module) -> bool:
    """A hook must run as Python, on real tensors: it may keep them, print or communicate."""
    hooks = (hook for table in hook_tables(module) for hook in table.values())
    return not all(isinstance(hook, _REPARAMETRIZATIONS) for hook in hooks)


def hook_in(module: nn.Module, itself: bool) -> str:
    """Says which of the module's descendants, or the module `itself`, has a hook, if any has."""
    for path, member in module.named_modules():
        if (path or itself) and has_hook(member):
            return f"its submodule {path} has a hook" if path else "it has a hook"
    return ""


def obstacle_in(graph: fx.GraphModule, traced: Sequence[CodeType], cached: Container[str]) -> str:
    """Why the graph cannot stand for the code that was traced; empty if it can."""
    if any(isinstance(child, fx.GraphModule) for child in graph.children()):
        return "it uses checkpointing, an autograd.Function or the like"
    guarded = {(code.co_filename, line) for code in set(traced) for line in _guarded_lines(code)}
    if any(line is None for _, line in guarded):
        return "it uses a context manager that catches errors"
    calls = [node for node in graph.graph.nodes if node.op.startswith("call")]
    for stack in dict.fromkeys(node.stack_trace or "" for node in calls):
        for file, line, function in _FRAME.findall(stack):
            if (file, int(line)) in guarded:
                return f"a `try` guards torch operations ({file.rpartition('/')[2]}:{line})"
            if function in cached:
                return f"it takes a tensor from the cache of {function}"
    return ""


@functools.lru_cache(maxsize=4096)
def _guarded_lines(code: CodeType) -> frozenset[int | None]:
    """The lines whose errors a handler may catch. None stands for a `yield`: a `with` body."""
    if not code.co_exceptiontable:
        return frozenset()
    bytecode = dis.Bytecode(code)
    steps, entries = list(bytecode), bytecode.exception_entries  # type: ignore[attr-defined]
    handler_at = {at: entry.target for entry in entries for at in range(entry.start, entry.end)}

    def is_caught(offset: int) -> bool:
        while (offset := handler_at.get(offset, -1)) >= 0:
            if _catches((step for step in steps if step.offset >= offset), code):
                return True
            # An error that passes a handler goes on to the handler of that.
        return False

    return frozenset(
        None if step.opname == "YIELD_VALUE" else step.positions and step.positions.lineno
        for step in steps
        if step.positions and step.positions.lineno and is_caught(step.offset)
    )


def _catches(steps: Iterable[dis.Instruction], code: CodeType) -> bool:
    """Whether the handler that starts with `steps` may catch the error of a torch op."""
    first, second, *rest = [step for step in steps if step.opname != "NOP"]
    if first.opname != "PUSH_EXC_INFO":
        return False
    if second.opname == "WITH_EXCEPT_START":
        return "suppress" in code.co_names
    clause = [second, *rest]
    while clause and clause[0].opname != "POP_TOP":  # That would be a bare `except:`.
        end = next(i for i, s in enumerate(clause) if not s.opname.startswith(("LOAD", "BUILD")))
        if clause[end].opname != "CHECK_EXC_MATCH":
            return False  # A `finally`, or the end of the clauses.
        if not all(s.argval in _FORESEEN for s in clause[:end] if s.opname != "BUILD_TUPLE"):
            return True
        following = next(step.argval for step in clause[end:] if "JUMP" in step.opname)
        clause = [step for step in clause if step.offset >= following]
    return True
