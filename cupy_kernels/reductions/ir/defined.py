"""Makes a pointwise op of a user's device function, and of each of its derivatives."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from ...runtime.cache import digest
from ...runtime.declarations import Kind, Unit
from ...runtime.kernel import Kernel
from ...runtime.pasted import INCLUDE, device_part
from ...runtime.signature import split_parameters
from ...runtime.source import Define, Source, with_headers
from .pointwise import DEFINED, Pointwise

_TEMPLATE = re.compile(r"template\s*<([^<>]*)>")
_SOURCE = """\
#ifndef CK_{space}
#define CK_{space}
{includes}namespace {space} {{
{text}
#line 1 "<the call of {name}>"
struct Function {{
  template <class CkT> static __device__ __forceinline__ CkT call(const CkT (&ck_x)[{arity}]) {{
    return {name}({arguments});
  }}
}};
}}
{undefines}#endif
"""
_PROBE = """\
#include "dual.cuh"
{source}
__global__ void probe(float* y, const float (*x)[{arity}]) {{
  *y = {space}::Function::call(*x) + CkDerivative<{space}::Function, 0>::call(*x);
}}
"""


class Defined(NamedTuple):
    """A function's key in `DEFINED`, its parameters, and the C type of those that are no `T`."""

    key: str
    parameters: tuple[str, ...]
    numbers: Mapping[str, str]


def templated_functions(text: str) -> list[str]:
    """Return the names of the device function templates in `text` that return their own type."""
    unit, names = Unit(text), []
    for each in unit.declarations:
        code = unit.code[each.start : each.end]
        if each.kind in (Kind.DEVICE, Kind.BOTH) and each.is_function and not each.parent:
            types = "|".join(_type_parameters(code))
            returning = rf"\b(?:{types}|auto)\s+(?:__\w+__\s+)*{min(each.names)}\s*\("
            names += [each.scope + min(each.names)] if types and re.search(returning, code) else []
    return list(dict.fromkeys(names))


def define(source: Source, name: str, defines: Mapping[str, Define]) -> Defined:
    """Register the function template `name`, or raise `CompileError`, for its dual too."""
    whole = with_headers(source, defines, ())
    if name not in (found := templated_functions(whole)):
        raise ValueError(
            f"{source.name} has no function `template <class T> __device__ T {name}(T x, ...)`. "
            f"Those of that form: {', '.join(found) or 'none'}"
        )
    unit = Unit(whole)
    code = next(
        unit.code[each.start : each.end]
        for each in reversed(unit.declarations)
        if each.is_function and each.scope + min(each.names) == name
    )
    stem, types = name.rpartition("::")[2], {*_type_parameters(code)}
    opening = re.search(rf"\b{stem}\s*\(", code)
    assert opening
    declared = [re.findall(r"\w+", piece) for piece in split_parameters(code, opening.end())]
    numbers = {
        words[-1]: " ".join(words[:-1]) for words in declared if words and not types & {*words}
    }
    if any(len(words) < 2 for words in declared) or len(numbers) == len(declared):
        raise ValueError(f"{name} needs a name for each parameter, and one of its template's type")
    parameters = tuple(words[-1] for words in declared)

    text = device_part(unit, name)[0]
    key = f"{stem}_{digest(text, name)[:8]}"
    fields = {"space": f"defined_{key}", "arity": len(parameters)}
    arguments = [
        f"ck_plain(ck_x[{i}])" if p in numbers else f"ck_x[{i}]" for i, p in enumerate(parameters)
    ]
    cuda = _SOURCE.format(
        includes="".join(f"{include[0]}\n" for include in INCLUDE.finditer(text)),
        text=INCLUDE.sub("", text),
        name=name,
        arguments=", ".join(arguments),
        undefines="".join(f"#undef {macro}\n" for macro in unit.macros),
        **fields,
    )
    _ = Kernel(
        Source(source.name + " as an op", _PROBE.format(source=cuda, **fields)), "probe"
    ).build
    DEFINED[key] = Pointwise(
        f"Defined<{fields['space']}::Function>", " ".join(parameters), "", source=cuda
    )
    return Defined(key, parameters, numbers)


def derivative(key: str, operand: int) -> str:
    """Return the key of the op that is the derivative of `key` by one of its operands."""
    row, key = DEFINED[key], f"{key}_d{operand}"
    DEFINED.setdefault(key, row._replace(struct=f"{row.struct[:-1]}, {operand}>"))
    return key


def is_defined(key: str) -> bool:
    """A graph from another process may name a derivative that nobody has asked for here."""
    if key not in DEFINED and (parts := re.fullmatch(r"(.*)_d(\d+)", key)) and is_defined(parts[1]):
        derivative(parts[1], int(parts[2]))
    return key in DEFINED


def _type_parameters(code: str) -> list[str]:
    header = _TEMPLATE.match(code)
    return re.findall(r"\b(?:class|typename)\s+(\w+)", header[1]) if header else []
