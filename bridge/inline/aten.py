"""Declares torch's operators in C++, from its own schemas, and finds them again for a call.

The declarations follow ATen's, so C++ picks the overload that it would pick under torch's build.
Each is a template, which costs nothing until it is used.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from bridge.internals import aten_schemas, torch_functions

_VALUE = {
    "Tensor": "Tensor",
    "int": "int64_t",
    "float": "double",
    "bool": "bool",
    "number": "Scalar",
    "str": "::std::string_view",
    "ScalarType": "ScalarType",
    "MemoryFormat": "MemoryFormat",
    "Layout": "Layout",
    "Device": "Device",
    "Generator": "Generator",
    "List[int]": "IntArrayRef",
    "List[float]": "ArrayRef<double>",
    "List[bool]": "ArrayRef<bool>",
    "List[Tensor]": "TensorList",
}
_PARAMETER = {
    **_VALUE,
    **{f"Optional[{name}]": f"optional<{spelled}>" for name, spelled in _VALUE.items()},
    "Optional[List[int]]": "OptionalIntArrayRef",
}
_RESULT = {name: _VALUE[name] for name in ("Tensor", "int", "float", "bool", "number")} | {
    "List[Tensor]": "::std::vector<Tensor>"
}
# C++ has one TensorOptions for these four.
_OPTIONS = {
    "dtype": "__ck::dtype_of(options)",
    "layout": "nullopt",
    "device": "__ck::device_of(options)",
    "pin_memory": "__ck::pinned_of(options)",
}
# tensor.h and helpers.h have these.
_WRITTEN_OUT = {"size", "stride", "item", "contiguous", "is_contiguous", "index", "data", "dim"}


class _Parameter(NamedTuple):
    type: str
    name: str
    default: str | None


def declarations() -> tuple[str, str]:
    """Return the C++ of the functions in namespace `at`, and of the methods of its `Tensor`."""
    functions: list[str] = []
    methods: list[str] = []
    overloads: dict[str, list[Any]] = {}
    for schema in aten_schemas():
        if not (name := schema.name.removeprefix("aten::")).startswith("_"):
            overloads.setdefault(name, []).append(schema)
    for name, schemas in sorted(overloads.items()):
        schemas.sort(key=lambda schema: (len(schema.arguments), schema.overload_name))
        functions += _overloads(name, schemas, as_methods=False)
        if name not in _WRITTEN_OUT:
            methods += _overloads(name, schemas, as_methods=True)
    return "\n".join(["namespace at {", *functions, "}\n"]), "\n".join([*methods, ""])


def resolve(name: str) -> tuple[Callable[..., Any], tuple[str, ...]]:
    """Return the function for an overload such as `sum.dim_IntList`, and its keyword arguments."""
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload)
    keywords = tuple(each.name for each in operator._schema.arguments if each.kwarg_only)
    # Python's own binding of a factory takes the same arguments, in half the time.
    is_factory = _OPTIONS.keys() <= {*keywords} and hasattr(torch_functions, packet)
    return getattr(torch_functions, packet) if is_factory else operator, keywords


def _overloads(name: str, schemas: list[Any], as_methods: bool) -> Iterator[str]:
    taken: set[tuple[str, ...]] = set()
    for schema in schemas:
        outputs = [each for each in schema.arguments if each.is_out]
        parameters, result = _parameters(schema, outputs), _result(schema)
        if parameters is None or result is None:
            continue
        given = {parameter.name for parameter in parameters}
        passed = [
            f"{each.name}_" if f"{each.name}_" in given else _OPTIONS[each.name]
            for each in schema.arguments
        ]
        if as_methods:
            if outputs or ("Tensor", "self_", None) not in parameters:
                continue
            parameters.remove(_Parameter("Tensor", "self_", None))
            passed[passed.index("self_")] = "*this"
        spelled = f"{name}_out" if outputs else name
        # A call that two overloads could take goes to the shorter: the longer loses its defaults.
        calls = [(spelled, *(p.type for p in parameters[:n])) for n in range(len(parameters) + 1)]
        required = max((i + 1 for i, p in enumerate(parameters) if p.default is None), default=0)
        required = max([required, *(n + 1 for n, call in enumerate(calls) if call in taken)])
        if required > len(parameters):
            continue
        taken.update(calls[required:])
        listed = ", ".join(
            f"const {p.type}& {p.name}" + (f" = {p.default}" if i >= required else "")
            for i, p in enumerate(parameters)
        )
        route = "make<R>(options, op" if "options" in given else "call<R>(op"
        yield (
            f"template <class R = {result}> R {spelled}({listed}){' const' * as_methods} {{ "
            f'static __ck::Operator op{{"{name}.{schema.overload_name or "default"}"}}; '
            f"return __ck::{', '.join([route, *passed])}); }}"
        )


def _parameters(schema: Any, outputs: list[Any]) -> list[_Parameter] | None:
    """Return the parameters in C++'s order, or None if one has a type that we cannot pass."""
    has_options = _OPTIONS.keys() <= {each.name for each in schema.arguments}
    parameters = []
    for each in [*outputs, *(each for each in schema.arguments if not each.is_out)]:
        if has_options and each.name in _OPTIONS:
            if each.name == "dtype":
                parameters.append(_Parameter("TensorOptions", "options", "{}"))
        elif spelled := _PARAMETER.get(str(each.real_type)):
            default = _literal(each.default_value, spelled) if each.has_default_value() else None
            parameters.append(_Parameter(spelled, f"{each.name}_", default))
        else:
            return None
    return parameters


def _literal(value: Any, spelled: str) -> str:
    if value is None:
        return "nullopt"
    if enum := next((name for name in ("ScalarType", "MemoryFormat") if name in spelled), None):
        return f"{enum}({value})"
    return json.dumps(value).replace("[", "{").replace("]", "}")


def _result(schema: Any) -> str | None:
    types = [_RESULT.get(str(each.real_type), "") for each in schema.returns]
    if not all(types):
        return None
    return f"::std::tuple<{', '.join(types)}>" if len(types) > 1 else "".join(types) or "void"
