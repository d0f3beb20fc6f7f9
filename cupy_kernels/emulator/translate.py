"""Turns a CUDA translation unit into C++. Macros do most of it; this is what they cannot reach.

Every rewrite keeps the line numbers, and leaves ``#if`` to the compiler.
"""

import re
from collections.abc import Sequence

UNSUPPORTED = "the emulator does not support"

_COMMENT_OR_STRING = r"//[^\n]*|/\*.*?\*/|\"(?:\\.|[^\"\\\n])*\"|'(?:\\.|[^'\\\n])'"
_ASSEMBLY = r"\b(?:asm|__asm|__asm__)\b(?P<gap>\s*)(?:volatile\b|__volatile__\b)?"
_DYNAMIC_SHARED = r"(?:\bextern\b[^;{}#\"]*?\b__shared__|\b__shared__\s+extern)\b[^;{}#]*"
_UNSIZED_ARRAY = re.compile(r"(\w+)(\s*\[\s*\](?:\s*\[[^\]]*\])*)")
_INCLUDE = r"\#[ \t]*include[ \t]*[<\"](?P<header>[^>\"\n]+)[>\"]"
_REWRITTEN = re.compile(
    r"(?=[#/\"'_]|as|ex)"  # How each of them starts, which makes the search several times as fast.
    f"(?:{_INCLUDE}|{_COMMENT_OR_STRING}|(?P<assembly>{_ASSEMBLY})|(?P<dynamic>{_DYNAMIC_SHARED})"
    r"|(?P<aligned>\b__shared__\s+alignas\b))",
    re.DOTALL,
)

_IN_PRELUDE = {
    "cuda_runtime.h",
    "cuda_runtime_api.h",
    "device_functions.h",
    "device_launch_parameters.h",
    "vector_functions.h",
    "vector_types.h",
}
_UNSUPPORTED_HEADERS = {
    "mma.h": "tensor cores",
    "cooperative_groups/memcpy_async": "asynchronous copies",
    "cuda_pipeline": "asynchronous copies",
    "cuda_awbarrier": "asynchronous barriers",
    "cuda_fp8": "8-bit floats",
    "curand": "cuRAND",
    "cub/": "CUB",
    "thrust/": "Thrust",
    "cuda/": "libcu++",
    "cupy/": "CuPy's headers",
}
_UNSUPPORTED_NAMES = {
    r"\bnvcuda\b|\bwmma\b|\b__[hid]mma_": "tensor cores",
    r"\b__cluster\w+": "thread block clusters",
    r"\b(?:this_cluster|cluster_group)\b": "thread block clusters",
    r"\b__pipeline_\w+": "asynchronous copies",
    r"\bcuda(?:Texture|Surface)Object_t\b|\b(?:tex|surf)[123]D": "textures and surfaces",
    r"'(?:malloc|free)'": "device-side allocation",
}

_ENTRY = """
#line 1 "<emulator>"
#define __CK_EXPORT extern "C" __attribute__((externally_visible))
__CK_EXPORT void __ck_entry(void** __ck_arguments) {{ __ck::call({entry}, __ck_arguments); }}
__CK_EXPORT const void* __ck_parameter_sizes() {{ return __ck::parameter_sizes({entry}); }}
extern "C" {{ __attribute__((used)) thread_local char __ck_anchor; }}
__CK_EXPORT void* __ck_anchor_address() {{ return &__ck_anchor; }}
"""


def translate(text: str, entry: str, options: Sequence[str]) -> str:
    """Return C++ that exports ``entry`` to the scheduler, with the macros of ``options`` set."""
    # As lines rather than flags, so that they cannot reach into the precompiled prelude.
    defines = [value.partition("=") for value in _values(options, "-D", "--define-macro")]
    lines = [f"#define {name} {value if equals else 1}" for name, equals, value in defines]
    lines += [f"#undef {name}" for name in _values(options, "-U", "--undefine-macro")]
    lines += ['#line 1 "<source>"', _REWRITTEN.sub(_rewrite, text), _ENTRY.format(entry=entry)]
    return "\n".join(lines)


def include_folders(options: Sequence[str]) -> list[str]:
    """Return the folders that NVRTC's ``options`` add to the header search."""
    return _values(options, "-I", "--include-path")


def unsupported_feature(log: str) -> str | None:
    """Return the CUDA feature that made the compiler write ``log``, if it was one."""
    named = re.search(f"error: (?:#error )?{UNSUPPORTED} (.*)", log)
    if named:
        return named[1]
    for pattern, feature in _UNSUPPORTED_NAMES.items():
        if re.search(pattern, log):
            return feature
    return None


def _values(options: Sequence[str], short: str, long: str) -> list[str]:
    values = []
    remaining = iter(options)
    for option in remaining:
        if option in (short, long):
            values.append(next(remaining, ""))
        elif match := re.fullmatch(f"(?:{short}[= ]?|{long}[= ])(.+)", option):
            values.append(match[1])
    return values


def _rewrite(match: re.Match[str]) -> str:
    if header := match["header"]:
        for prefix, feature in _UNSUPPORTED_HEADERS.items():
            if header.startswith(prefix):
                return f"#error {UNSUPPORTED} {feature} (<{header}>)"
        if header.startswith("cooperative_groups/"):
            return "#include <cooperative_groups.h>"
        return "" if header in _IN_PRELUDE else match[0]
    if match["assembly"]:
        return "__ck_ptx" + match["gap"]
    if match["dynamic"]:
        declaration = re.sub(r"\b(?:extern|__shared__)\b", "", _without_alignment(match[0]))
        return "static " + _UNSIZED_ARRAY.sub(r"(&\1)\2 = __ck::DynamicShared()", declaration)
    return _without_alignment(match[0]) if match["aligned"] else match[0]


def _without_alignment(declaration: str) -> str:
    """GCC is stricter about where an alignment may stand, and shared memory is aligned anyway."""
    return re.sub(r"\b(?:alignas|__align__|__attribute__)\b", "__CK_IGNORED", declaration)
