"""The IPython extension. This is the only module that imports IPython."""

from __future__ import annotations

import argparse
import shlex
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NoReturn

import torch
from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand

from bridge.modes import emulate, trace
from bridge.workbench import tweaking
from bridge.workbench.cells import as_in_cell, compile_cell, compile_functions, name_cell
from bridge.workbench.debugging import debug
from bridge.workbench.printing import prints, relay_printf
from bridge.workbench.watching import Watcher
from cupy_kernels.runtime.flags import joined
from cupy_kernels.runtime.kernel import Kernel, live_kernels
from cupy_kernels.runtime.nvrtc import CompileError
from cupy_kernels.runtime.source import Source, overridden


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see %%cuda?")


_CUDA_ARGUMENTS = _Parser(add_help=False, allow_abbrev=False)
_CUDA_ARGUMENTS.add_argument("-D", dest="defines", action="append", default=[])
_CUDA_ARGUMENTS.add_argument("--template")
_CUDA_ARGUMENTS.add_argument("--replace")
_CUDA_ARGUMENTS.add_argument("--elementwise", action="store_true")
_CUDA_ARGUMENTS.add_argument("--quiet", action="store_true")


@magics_class
class CudaMagics(Magics):
    """`%%cuda` and its companions."""

    shell: Any

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self._watcher = Watcher()
        self._modes: dict[str, ExitStack] = {}

    @cell_magic
    def cuda(self, line: str, cell: str) -> None:
        """Compile CUDA C, and bind each kernel in it under its own name.

        Usage: %%cuda [-D NAME=VALUE]... [--template ARGS] [--quiet] [NVRTC options]...
               %%cuda --elementwise [-D NAME=VALUE]... [--quiet]
               %%cuda --replace SOURCE

        -D NAME=VALUE     Define a macro. Python's values can be used, as in -D BLOCK={block}.
        --template ARGS   The arguments to compile templates with, as in "float, 4". Without it,
                          each type is float. A call takes the first type from its tensors.
        --elementwise     Bind each `template <class T> __device__ T name(T x, ...)` as a
                          differentiable op, as bridge.elementwise does.
        --quiet           Do not describe the kernels.
        --replace SOURCE  Use the cell in place of a file or generated source; see %cuda_edit.

        Other options go to NVRTC, such as --use_fast_math or -Ifolder; nvcc's are accepted.
        """
        try:
            arguments, options = _CUDA_ARGUMENTS.parse_known_args(shlex.split(line))
        except ValueError as error:
            raise UsageError(f"cannot read the options: {error}") from None
        options = list(joined(options))
        if stray := [option for option in options if not option.startswith("-")]:
            raise UsageError(f"{stray[0]!r} is not an option; write values as --option=value")
        if arguments.replace:
            if arguments.defines or arguments.template or options:
                raise UsageError("--replace keeps each kernel's own defines and options")
            self._replace(arguments.replace, cell)
            return

        pairs = (define.partition("=") for define in arguments.defines)
        defines = {name: value if equals else "1" for name, equals, value in pairs}
        if arguments.elementwise and (options or arguments.template):
            raise UsageError("--elementwise takes -D and --quiet only")
        kernels: Mapping[str, object]
        try:
            if arguments.elementwise:
                kernels, warnings = compile_functions(cell, defines), ""
            else:
                kernels, warnings = compile_cell(cell, defines, options, arguments.template)
        except ValueError as error:
            raise UsageError(str(error)) from None
        if not kernels and arguments.elementwise:
            raise UsageError("the cell has no `template <class T> __device__ T name(T x, ...)`")
        if not kernels:
            raise UsageError(
                "the cell compiles, but it defines no __global__ function. "
                "To make ops of device functions, write %%cuda --elementwise"
            )
        self.shell.push(kernels)
        if warnings:
            print(warnings, file=sys.stderr)
        if not arguments.quiet:
            print(*map(repr, kernels.values()), sep="\n")

    @no_var_expand
    @line_magic
    def cuda_edit(self, line: str) -> None:
        """Put the source of a shipped or generated kernel into the next cell.

        Usage: %cuda_edit flow(z)      Python code: it runs, to see which kernels it launches
               %cuda_edit planar.cu    a .cu or .cuh file
               %cuda_edit my_kernel    a kernel

        Running that cell makes existing modules use it. No file changes. %cuda_revert undoes it.
        """
        target = line.strip()
        if not target:
            raise UsageError("name a file, a kernel or a call, as in: %cuda_edit flow(z)")
        source, headers = self._find(target), []
        if source is None:
            kernels = self._kernels_of(target)
            source, headers = kernels[0].source, list(kernels[0].program.files[1:])
            others = {kernel.source.name: None for kernel in kernels if kernel.source != source}
            _offer("It also launches", list(others))
            _offer("It includes", headers)
        text = source.read()
        if source.name in overridden():
            text = text.removeprefix(as_in_cell(""))
        name = shlex.quote(tweaking.short_name(source.name))
        self.shell.set_next_input(f"%%cuda --replace {name}\n{text.rstrip()}\n")

    @no_var_expand
    @line_magic
    def cuda_revert(self, line: str) -> None:
        """Go back to the original of one edited source, or with no argument, of all of them."""
        names = overridden()
        if target := line.strip():
            source = self._find(target)
            if source is None or source.name not in names:
                edited = ", ".join(map(tweaking.short_name, names)) or "none"
                raise UsageError(f"{target} is not replaced. Those that are: {edited}")
            names = (source.name,)
        tweaking.revert(names)
        print(f"Reverted {', '.join(map(tweaking.short_name, names)) or 'nothing'}.")

    @line_magic
    def cuda_debug(self, line: str) -> None:
        """Turn `on` or `off` the wait after each launch, which names a kernel that faults."""
        self._switch("debug", debug, line)

    @line_magic
    def cuda_emulate(self, line: str) -> None:
        """Turn `on` or `off` the emulator for CPU tensors. It starts on if there is no GPU."""
        self._switch("emulate", emulate, line)

    def before_cell(self, info: Any) -> None:
        """Pick up edited files, and listen for printf only if some kernel may call it."""
        for file in self._watcher.reload():
            print(f"Reloaded {tweaking.short_name(file)}")
        texts = [kernel.source.text or "" for kernel in live_kernels()]
        texts += [Source(name).read() for name in overridden()]
        in_cell = "printf" in (info.raw_cell or "")
        relay_printf(in_cell or self._watcher.sees_printf or any(map(prints, texts)))

    def close(self) -> None:
        """Leave every mode that the extension entered."""
        relay_printf(False)
        while self._modes:
            self._modes.popitem()[1].close()

    def _replace(self, name: str, cell: str) -> None:
        source = self._find(name)
        if source is None:
            raise UsageError(f"no file or generated kernel is named {name}; use %cuda_edit")
        try:
            users = tweaking.replace(source, as_in_cell(cell))
        except CompileError as error:
            raise CompileError(name_cell(str(error), source.name)) from None
        unproven = "" if users else " No kernel has used it yet, so it is not compiled."
        print(f"Replaced {tweaking.short_name(source.name)}.{unproven} %cuda_revert undoes it.")

    def _find(self, name: str) -> Source | None:
        try:
            return tweaking.find_source(name.strip("'\""))
        except LookupError as error:
            raise UsageError(str(error)) from None

    def _kernels_of(self, code: str) -> list[Kernel]:
        if code.endswith((".cu", ".cuh")):
            raise UsageError(f"there is no file {code}, here or among the shipped kernels")
        with trace() as launches:
            value = self.shell.ev(code)
        if isinstance(value, Kernel):
            return [value]
        if not launches:
            raise UsageError(
                f"`{code}` launched no kernel. Give a call, such as flow(z), on CUDA tensors "
                "or after `%cuda_emulate on`"
            )
        return [launch.kernel for launch in launches]

    def _switch(
        self, name: str, mode: Callable[[], AbstractContextManager[None]], line: str
    ) -> None:
        setting = line.strip()
        if setting == "on" and name not in self._modes:
            stack = ExitStack()
            stack.enter_context(mode())
            self._modes[name] = stack
        elif setting == "off" and name in self._modes:
            self._modes.pop(name).close()
        elif not setting:
            print(f"%cuda_{name} is {'on' if name in self._modes else 'off'}")
        elif setting not in ("on", "off"):
            raise UsageError(f"usage: %cuda_{name} [on|off]")


def load(shell: Any) -> None:
    """Add the magics to `shell`, and start watching for edited files."""
    magics = CudaMagics(shell)
    shell.register_magics(magics)
    shell.events.register("pre_run_cell", magics.before_cell)
    if not torch.cuda.is_available():
        shell.run_line_magic("cuda_emulate", "on")
        print("There is no GPU, so kernels run on CPU tensors in the emulator (%cuda_emulate).")


def unload(shell: Any) -> None:
    """Stop watching files and launches, and remove the magics."""
    magics = shell.magics_manager.registry.pop(CudaMagics.__name__)
    shell.events.unregister("pre_run_cell", magics.before_cell)
    magics.close()
    for kind, names in magics.magics.items():
        for name in names:
            shell.magics_manager.magics[kind].pop(name, None)


def _offer(title: str, names: list[str]) -> None:
    if names:
        print(f"{title}:", *(f"  %cuda_edit {tweaking.short_name(n)}" for n in names), sep="\n")
