"""Makes a file that was written for nvcc into one that NVRTC takes.

NVRTC has no host compiler behind it and no standard headers. So host code is blanked, which keeps
every line's number, and ``standard.cuh`` stands in for the headers.
"""

import re
import warnings
from pathlib import Path

from .declarations import Declaration, Kind, Unit, blank

_STANDARD = Path(__file__).with_name("standard.cuh").read_text()
_TORCH = Path(__file__).with_name("torch.cuh").read_text()
_BUILT_IN = {"move", "forward", "initializer_list"}
_IN_STANDARD = {*re.findall(r"\w+", _STANDARD.partition("namespace std {")[2]), *_BUILT_IN}

_C_HEADERS = (
    "assert|complex|ctype|errno|fenv|float|inttypes|limits|locale|math|setjmp|signal|stdarg|stdbool"
    "|stddef|stdint|stdio|stdlib|string|time|wchar"
)
# libcu++ has these too, for what standard.cuh lacks.
_LIBCUDACXX = "array|bit|cmath|complex|functional|numeric|optional|span|tuple|type_traits|utility"
STANDARD_HEADER = re.compile(
    rf"c(?:{_C_HEADERS})|(?:{_C_HEADERS})\.h|{_LIBCUDACXX}|algorithm|any|atomic|bitset|chrono"
    r"|condition_variable|deque|exception|execution|filesystem|format|future|initializer_list"
    r"|iomanip|ios|[ifso]o?stream|iterator|limits|list|(?:unordered_)?(?:map|set)|memory|mutex|new"
    r"|numbers|queue|random|ranges|ratio|regex|stack|stdexcept|string|string_view|thread|typeinfo"
    r"|variant|vector|(?:sys|bits|arpa|netinet)/.*"
    r"|(?:unistd|fcntl|getopt|dirent|dlfcn|glob|libgen|malloc|memory|pthread|sched|semaphore|poll"
    r"|strings|termios|netdb|execinfo|\w+intrin|omp|mpi|windows|conio)\.h"
)
HOST_LIBRARY_HEADER = re.compile(
    r"(?:torch|ATen|c10|THC|pybind11|nvtx3|opencv2)/.*|thrust/(?!complex|pair|tuple|swap).*"
    r"|cub/device/.*|cu(?:blas|dnn|fft|solver|sparse).*"
    r"|(?:cuda|cuda_runtime_api|cuda_profiler_api|curand|nccl|nvml|nvToolsExt|helper_(?:cuda|"
    r"functions|timer|string))\.h"
)
INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"]([^>"\n]+)[>"]', re.MULTILINE)

# What nvcc declares with no #include.
_INTEGERS = r"u?int(?:8|16|32|64|ptr)_t"
_IMPLICIT = re.compile(
    rf"{_INTEGERS}|uint|ushort|ulong|INFINITY|NAN|HUGE_VALF?|(?:FLT|DBL)_(?:MAX|MIN|EPSILON)"
    r"|U?(?:INT|LL?ONG)(?:32|64)?_M(?:AX|IN)|M_(?:PI(?:_[24])?|E|[12]_PI|2_SQRTPI|SQRT(?:2|1_2)|LN2"
    r"|LN10|LOG2E|LOG10E)"
)
_HOST_CODE = re.compile(
    r"< ?< ?<|\bcuda(?:Malloc|Free|Mem[cs]|DeviceSync|Get[A-Z]|Event|Stream[A-Z])"
    r"|\b(?:torch::(?!\w*(?:Accessor|PtrTraits)|Half|BFloat16)|at::Tensor\b)"
    r"|\bmain\s*\(|\bstd::(?:vector|string|cout|cerr|ostream|map|chrono|runtime_error|\w+_ptr)\b"
)
_TORCH_NAME = re.compile(
    r"\b(?:at|c10|torch)::|\bC10_|\bCUDA_KERNEL_(?:ASSERT|LOOP)|[;{})]\s*gpuAtomicAdd|TensorAccessor"
)
# C++ calls these functions where the code does not name them.
_UNNAMED = ("operator", "begin", "end", "get")
_HOST_NAMESPACE = re.compile(r"namespace\s+(?:std::|(?:thrust|torch|at|c10|py|pybind11|cv)\b)")


def may_be_pasted(code: str) -> bool:
    """Tell whether ``adapt`` has anything to look at. It would take a generated kernel 10 ms."""
    words = set(re.findall(r"\w+", code))
    return bool(
        words & {"std", "cub"}
        or any(map(_IMPLICIT.fullmatch, words))
        or any(map(_is_for_the_host, INCLUDE.findall(code)))
        or _HOST_CODE.search(code)
    )


def adapt(text: str, code: str, entry: str, options: tuple[str, ...]) -> str:
    """Return ``text`` for NVRTC, unchanged if it needs nothing. ``code`` has no comments."""
    headers = INCLUDE.findall(code)
    has_host_part = any(map(_is_for_the_host, headers)) or "cub/cub.cuh" in headers
    if has_host_part or _HOST_CODE.search(re.sub(r'"[^"\n]*"', "", code)):
        text, code = device_part(Unit(text), entry)
    elif not _lacks_standard_names(f"{code}\n{entry}", headers, options):
        return text
    uses_torch = _TORCH_NAME.search(f"{code} {entry}")
    parts = [*_libraries(code, headers), _STANDARD, *_from_libcudacxx(code, headers)]
    # Under torch's build, a file has these without asking.
    if uses_torch or re.search(
        r"\b(?:half2?|nv_bfloat162?)\b[\s*>]|2half|half2float|2bfloat16", code
    ):
        parts.insert(0, "#include <cuda_fp16.h>\n#include <cuda_bf16.h>\n")
    return "".join([*parts, _TORCH if uses_torch else "", text])


def _is_for_the_host(header: str) -> bool:
    return bool(STANDARD_HEADER.fullmatch(header) or HOST_LIBRARY_HEADER.fullmatch(header))


def _lacks_standard_names(code: str, headers: list[str], options: tuple[str, ...]) -> bool:
    words = set(re.findall(r"\w+", code))
    needs_std = "std" in words and _std_names(code) - _BUILT_IN
    if needs_std and not re.search(r"\bnamespace\s+std\s*[{=]|using\s+namespace\s+cuda", code):
        return True
    has_integers = any(name.startswith(("cuda/", "cub/", "cooperative_")) for name in headers)
    return not all(
        re.search(rf"#\s*define\s+{name}\b|\b(?!return|else)\w+[ \t]+{name}\s*[;{{]", code)
        or re.search(rf"\b{name}\s*=(?!=)", code)
        or any(name in option for option in options)
        or (has_integers and re.fullmatch(_INTEGERS, name))
        for name in filter(_IMPLICIT.fullmatch, words)
    )


def _std_names(code: str) -> set[str]:
    return set(re.findall(r"(?<!cuda::)\bstd::(\w+)", code))


def device_part(unit: Unit, entry: str) -> tuple[str, str]:
    """Return the text that the kernel ``entry`` needs, and its code with that of its macros."""
    name = entry.partition("<")[0].rpartition("::")[2].strip()
    kernels = [each for each in unit.declarations if each.kind is Kind.KERNEL]
    wanted = [each for each in kernels if name in each.names] or kernels
    on_device = {Kind.KERNEL, Kind.DEVICE, Kind.BOTH}
    device_names = {
        name for each in unit.declarations if each.kind in on_device for name in each.names
    }

    # NVRTC compiles what has no mark for the device, and a file with no host code may rely on it.
    unmarked = {Kind.BOTH} if _HOST_CODE.search(unit.code) else {Kind.BOTH, Kind.FUNCTION}

    def is_host_code(each: Declaration) -> bool:
        code = unit.expanded(unit.own_code(each))
        return bool(_HOST_CODE.search(code)) or (each.kind is Kind.FUNCTION and "__host__" in code)

    def is_root(each: Declaration) -> bool:
        own = unit.code[each.start : each.end]
        if each.kind is Kind.OTHER:
            known = re.match(r"using|static_assert", own) or re.split(r"\W", own)[0] in unit.macros
            for_device = known and not _HOST_NAMESPACE.search(own) and not is_host_code(each)
            return bool(for_device) or "__global__" in unit.expanded(own)
        if each.parent and (not each.is_function or re.search(r"=\s*(default|delete)\s*;$", own)):
            return True
        if each.kind in unmarked and (each.parent or "operator" in each.names):
            return not is_host_code(each)  # These are called without their names.
        if each.kind is Kind.DEVICE:  # A macro may stand where the name seems to.
            return bool(each.parent or not name or each.names & {*_UNNAMED, *unit.macros})
        return each in wanted

    def may_follow(each: Declaration) -> bool:
        if each.kind is Kind.VARIABLE:
            return Kind.FUNCTION in unmarked
        if each.kind is Kind.FUNCTION and each.names & device_names:
            return False
        return each.kind is Kind.DEVICE or (each.kind is not Kind.KERNEL and not is_host_code(each))

    kept = unit.reached(is_root, may_follow, entry)
    code = unit.expanded("\n".join(map(unit.own_code, kept)))
    functions = unit.expanded("\n".join(unit.own_code(each) for each in kept if each.is_function))
    for variable in re.findall(r"\bcudaMemcpyToSymbol\w*\s*\(\s*(\w+)", unit.bare):
        if name and re.search(rf"\b{variable}\b", functions):
            warnings.warn(
                f"{name} reads {variable}, which the file's host code fills. That code does not "
                "run, so pass the values as an argument",
                stacklevel=2,
            )

    def include(match: re.Match[str]) -> str:
        header = match[1]
        unused = header.startswith("cub/") and (header.endswith("/cub.cuh") or "cub" not in code)
        unused |= header.startswith("curand") and "curand" not in code
        if header == "cufft.h" and re.search(r"\bcufft(?:Double)?(?:Real|Complex)", code):
            return match[0]
        return blank(match[0]) if unused or _is_for_the_host(header) else match[0]

    text = INCLUDE.sub(include, unit.keeping(kept))
    text = re.sub(r"\bregister(?= +[A-Za-z_])", " " * 8, text)  # C++17 dropped it, nvcc did not.
    return re.sub(r"(?m)[ \t]+$", "", text).rstrip(), code


def _libraries(code: str, headers: list[str]) -> list[str]:
    """NVRTC refuses ``cub/cub.cuh``, so include the header of each collective that is named."""
    if not any(header.endswith("cub/cub.cuh") for header in headers):
        return []
    collectives = re.findall(
        r"\b(Block|Warp)(Reduce|Scan|Load|Store|Exchange|MergeSort|RadixSort|RadixRank|Histogram"
        r"|Shuffle|Discontinuity|AdjacentDifference|RunLengthDecode)\s*<",
        code,
    )
    files = {
        f"{level}/{level}{re.sub('(?=[A-Z])', '_', what)}".lower() for level, what in collectives
    }
    if not files and "cub::" not in code:
        return []
    files |= {"warp/warp_reduce", "thread/thread_load", "thread/thread_store"}
    return [f"#include <cub/{file}.cuh>\n" for file in sorted(files)]


def _from_libcudacxx(code: str, headers: list[str]) -> list[str]:
    """libcu++ takes a second to read, so it serves only the names that standard.cuh lacks."""
    names = sorted(_std_names(code) - _IN_STANDARD)
    files = {"type_traits", "utility", *(h for h in headers if re.fullmatch(_LIBCUDACXX, h))}
    includes = [f"#include <cuda/std/{file}>\n" for file in sorted(files)]
    usings = [f"namespace std {{ using ::cuda::std::{name}; }}\n" for name in names]
    return [*includes, *usings] if names else []
