"""Turns the text of a `%%cuda` cell into kernels, or into elementwise ops."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from bridge.launch import TorchKernel
from bridge.templates import Template, default_arguments, template_parameters
from bridge.workbench.compiling import default_device, in_parallel, prepare
from cupy_kernels.reductions.ir.defined import templated_functions
from cupy_kernels.runtime import inspection
from cupy_kernels.runtime.cache import digest
from cupy_kernels.runtime.nvrtc import CompileError, full_options, lowered_names
from cupy_kernels.runtime.signature import kernel_names
from cupy_kernels.runtime.source import Define, Source, assemble, without_comments


def compile_cell(
    body: str,
    defines: Mapping[str, Define],
    options: Sequence[str],
    template_arguments: str | None = None,
) -> tuple[dict[str, TorchKernel], str]:
    """Return the cell's kernels by name and the compiler's warnings, or raise `CompileError`."""
    # The label follows from the text, so running a cell again finds every cache warm.
    source = Source(f"<cell-{digest(body)[:8]}>", as_in_cell(body))
    kernels: dict[str, TorchKernel] = {}
    for name in kernel_names(body):
        entry = _namespaces_around(body, name) + name
        parameters = template_parameters(body, name)
        if parameters is None:
            kernels[name] = TorchKernel(source, entry, defines, options)
        else:
            arguments = template_arguments or default_arguments(parameters)
            entry += f"<{arguments}>" if arguments else ""
            kernels[name] = Template(source, entry, defines, options)

    whole = [k for k in kernels.values() if not isinstance(k, Template) or k.has_arguments]
    try:
        if not whole:  # There is nothing to build, but syntax errors should show now.
            program = assemble(source, "", defines, options)
            lowered_names(program.text, full_options(program), [])
        logs = dict(zip(whole, in_parallel(_compile, whole), strict=True))
    except CompileError as error:
        log = name_cell(str(error), source.name)
        if template_arguments is None and re.search(r"instantiation of .*=float", log):
            log += "\nTemplates are compiled for float, unless --template gives other arguments."
        raise CompileError(log) from None
    present = {name: kernel for name, kernel in kernels.items() if logs.get(kernel, "") is not None}
    return present, name_cell(_warnings(filter(None, logs.values())), source.name)


def compile_functions(body: str, defines: Mapping[str, Define]) -> dict[str, object]:
    """Return an op for each templated device function of the cell, or raise `CompileError`."""
    from bridge.ops.elementwise import Elementwise  # It is slow to import.

    source = Source(f"<cell-{digest(body)[:8]}>", as_in_cell(body))
    try:
        ops = [Elementwise(source, name, defines) for name in templated_functions(body)]
    except CompileError as error:
        raise CompileError(name_cell(str(error), source.name)) from None
    return {op.name.rpartition("::")[2]: op for op in ops}


def as_in_cell(body: str) -> str:
    """Put a line in the place of the magic's own, so that line numbers are the editor's."""
    return "\n" + body


def name_cell(log: str, label: str) -> str:
    """Make a compiler's log speak of the cell, whatever label its text was compiled under."""
    log = re.sub(r"\n*\d+ (catastrophic )?errors? detected in the compilation.*", "", log)
    return re.sub(rf"{re.escape(label)}\((\d+)\)", r"cell, line \1", log).replace(label, "the cell")


def _compile(kernel: TorchKernel) -> str | None:
    """Return the compiler's log, or None for a kernel that an `#if` leaves out."""
    # The report takes a compilation of its own, which can run beside the kernel's.
    steps = [lambda: prepare(kernel, default_device()), lambda: inspection.compiled(kernel)]
    try:
        list(in_parallel(lambda step: step(), steps))
    except CompileError as error:
        undefined = re.search(r"has no single kernel.*(is undefined|has no member)", str(error))
        if undefined and re.search(r"^\s*#\s*if", kernel.source.read(), re.MULTILINE):
            return None
        raise
    return inspection.compiled(kernel).log


def _warnings(logs: Iterable[str]) -> str:
    """Keep each warning once, without the resource reports around it."""
    paragraphs = [
        re.sub(r"(?m)^(ptxas info|.*bytes stack frame).*\n?", "", paragraph).rstrip()
        for log in logs
        for paragraph in log.split("\n\n")
    ]
    return "\n\n".join(dict.fromkeys(text for text in paragraphs if re.search(r"\bwarning ", text)))


def _namespaces_around(text: str, name: str) -> str:
    """Return the `outer::inner::` that qualifies the kernel `name`."""
    code = without_comments(text)
    declaration = re.search(rf"\b__global__\b[^;{{}}]*?\b{name}\s*\(", code)
    scopes: list[str | None] = []
    before = code[: declaration.start()] if declaration else ""
    for brace in re.finditer(r"(?:\bnamespace\s+([\w:]+)\s*)?\{|\}", before):
        if brace[0] != "}":
            scopes.append(brace[1])
        elif scopes:
            scopes.pop()
    return "".join(f"{scope}::" for scope in scopes if scope)
