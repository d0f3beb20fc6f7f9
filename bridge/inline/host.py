"""Takes the host's part out of a CUDA source, as plain C++ with the same line numbers.

As under nvcc, each kernel becomes a stub with the same parameters, so that C++ deduces template
arguments and converts the arguments of a launch.
"""

import re

from cupy_kernels.runtime.declarations import DIRECTIVE, Declaration, Kind, Unit, closing
from cupy_kernels.runtime.pasted import HOST_LIBRARY_HEADER, INCLUDE
from cupy_kernels.runtime.signature import ATTRIBUTE, split_parameters

Edit = tuple[int, int, str]

_KERNEL = re.compile(
    rf"\b__global__\b(?:{ATTRIBUTE}|\bC10_LAUNCH_\w+\([^()]*\)|[^;{{}}()#]|##)*?"
    r"\b(?!__\w+__|C10_LAUNCH)\w+\s*(?:<[^;{}()]*>\s*)?\("
)
_LAUNCH = re.compile(r"<\s*<\s*<(?!<)([^;]*?)>\s*>\s*>[\s\\]*\(")
_DEVICE_HEADER = re.compile(
    r"(?:cuda|cub|cooperative_groups|curand|device|sm|vector|nv)[_/].*"
    r"|(?:cooperative_groups|mma|math_constants|math_functions|driver_types)\.h"
)
_TYPE_WORDS = {"int", "float", "double", "char", "short", "long", "bool", "unsigned", "signed"}
_QUALIFIER = re.compile(r"\b(?:const|volatile|struct|typename|__restrict\w*|__grid_constant__)\b")


def without_libraries(text: str) -> str:
    """Blank each `#include` that the stand-in serves, or that only kernels need."""

    def include(match: re.Match[str]) -> str:
        served = HOST_LIBRARY_HEADER.fullmatch(match[1]) or _DEVICE_HEADER.fullmatch(match[1])
        return "" if served else match[0]

    return INCLUDE.sub(include, text)


def host_part(text: str) -> str:
    """Return `text` with stubs for its kernels, calls for its launches, and no device code."""
    unit = Unit(text)
    edits = [edit for kernel in _KERNEL.finditer(unit.bare) for edit in _stub(unit, kernel.end())]
    unit = Unit(_edited(text, edits + _prototypes(unit)))
    edits = [edit for launch in _LAUNCH.finditer(unit.bare) for edit in _call(unit, launch)]
    unit = Unit(_edited(unit.text, edits))

    def is_root(each: Declaration) -> bool:
        own = unit.code[each.start : each.end]
        if each.kind is Kind.DEFINITION and not each.parent:
            return bool(re.match(r"(static\s+)?const\b[^=]*=.*\(", own))  # It may have an effect.
        if each.kind is Kind.BOTH:
            return each.parent is not None or "operator" in each.names
        if each.kind is Kind.OTHER and "__global__" not in (expanded := unit.expanded(own)):
            return "__device__" not in expanded
        return each.kind is not Kind.DEVICE

    kept = unit.reached(is_root, lambda each: each.kind is not Kind.DEVICE)
    return without_libraries(unit.keeping(kept))


def essence(text: str) -> str:
    """Drop what changes only line numbers, so that an edit to a kernel builds no host code."""
    lines = (line.rstrip() for line in text.split("\n"))
    return "\n".join(line for line in lines if line.strip(" \\") and not line.startswith("#line"))


def _stub(unit: Unit, start: int) -> list[Edit]:
    """Rewrite the kernel whose parameters begin at `start`."""
    end = closing(unit.bare, start - 1)
    declared = re.sub(r"\\\n", " ", unit.bare[start:end])
    for name in re.findall(r"(?:^|,)\s*(\w+)\s*(?=[,)])", declared):  # A list in a macro.
        declared = re.sub(rf"\b{name}\b", unit.macros.get(name, name).replace("\\", ""), declared)
    pieces = [piece for piece in split_parameters(declared, 0) if piece not in ("", "void")]
    names = list(map(_parameter_name, pieces))
    if all(names):
        edits = [
            (start, start if pieces else end - 1, "::__ck::Config __config" + "," * bool(pieces))
        ]
    else:
        named = [
            p if name else f"{p} __{i}"
            for i, (p, name) in enumerate(zip(pieces, names, strict=True))
        ]
        names = [name or f"__{i}" for i, name in enumerate(names)]
        edits = [(start, end - 1, " ".join(", ".join(["::__ck::Config __config", *named]).split()))]
    if body := re.compile(r"[\s\\]*\{").match(unit.bare, end):
        in_macro = unit.code[body.end() - 1] != "{"
        stop = closing(unit.bare if in_macro else unit.code, body.end() - 1)
        edits.append((body.end(), stop - 1, f" __CK_LAUNCH({', '.join(['__config', *names])}) "))
    return edits


def _parameter_name(piece: str) -> str:
    """Return what passes the parameter on, or nothing if it has no name."""
    if pointer := re.search(r"\(\s*\*[\w\s]*?(\w+)\s*\)", piece):
        return pointer[1]
    name = re.search(r"\S.*?[\s*&>.](\w+)\s*(?:\[.*\]\s*)?$", _QUALIFIER.sub("", piece), re.DOTALL)
    return name[1] + "..." * ("..." in piece) if name and name[1] not in _TYPE_WORDS else ""


def _prototypes(unit: Unit) -> list[Edit]:
    """Declare for the host each device function that it gives to a kernel's template."""
    lists = re.findall(r"\w\s*<([^;(){}]*?)>\s*<<\s?<", unit.bare)
    named = {*re.findall(r"\w+", " ".join(lists))}
    edits = []
    for each in unit.declarations:
        if each.kind is Kind.DEVICE and each.is_function and not each.parent and each.names & named:
            head = unit.code[each.start : each.end].partition("{")[0].rstrip(";")
            plain = re.sub(r"\b__(?:device|noinline)__\b", "", head)
            edits.append((each.start, each.end, " ".join(plain.split()) + ";"))
    return edits


def _call(unit: Unit, launch: re.Match[str]) -> list[Edit]:
    has_arguments = not re.compile(r"[\s\\]*\)").match(unit.bare, launch.end())
    return [
        (launch.start(), launch.start(1), "(::__ck::Config("),
        (launch.end(1), launch.end(), ")" + "," * has_arguments),
    ]


def _edited(text: str, edits: list[Edit]) -> str:
    """Make the edits, and keep the line breaks and directives of what they replace."""
    pieces, at = [], 0
    for start, end, new in sorted(edits):
        if start < at:
            continue  # It lay in the body of a kernel.
        old = text[start:end]
        kept = {
            old.count("\n", 0, directive.start()) + offset: line
            for directive in DIRECTIVE.finditer(old)
            if directive[1] != "pragma"
            for offset, line in enumerate(directive[0].split("\n"))
        }
        lines = old.split("\n")
        rest = (kept.get(i, "\\" * line.endswith("\\")) for i, line in enumerate(lines))
        pieces += [text[at:start], new, "\n".join(rest)]
        at = end
    return "".join([*pieces, text[at:]])
