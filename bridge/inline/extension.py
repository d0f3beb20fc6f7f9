"""Builds one extension: NVRTC compiles its kernels while GCC compiles its host code."""

import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from bridge.launch import TorchKernel
from bridge.modes import state
from cupy_kernels.runtime.cache import digest
from cupy_kernels.runtime.declarations import Kind, Unit
from cupy_kernels.runtime.installation import load_cupy
from cupy_kernels.runtime.nvrtc import CompileError
from cupy_kernels.runtime.source import Source, with_headers

from . import toolchain
from .host import essence, host_part, without_libraries
from .launcher import StubLauncher

_LIBRARIES = {
    r"\bcublas\w+\s*\(|\bgetCurrentCUDABlas": "calls cuBLAS",
    r"\bcudnn[A-Z]\w+\s*\(": "calls cuDNN",
    r"\bthrust::(?!complex|pair|tuple|swap)": "calls Thrust",
    r"\bcub::Device": "calls CUB's device-wide algorithms",
    r"\b(?:cufft|cusolver|cusparse|curand|nccl)[A-Z](?!tate)\w+\s*\(": "calls a CUDA library",
    r"\b(?:cutlass|cute)::": "uses CUTLASS",
    r"\bcuda(?:Memcpy(?:To|From)Symbol|GetSymbol)": "copies to or from a kernel's variable",
    r"\]\s*(?:__host__\s+)?__device__\b": "has a device lambda",
    r"\bTORCH_LIBRARY|\btorch::(?:autograd|jit)::": "registers with libtorch",
    r"\bstd::(?:thread|async)\b|\bomp_\w+\s*\(|pragma\s+omp\b": "starts threads of its own",
}
# How the compilers say that a file uses a part of torch, pybind11 or CUDA that we lack.
_GAP = re.compile(
    r"error: .*(?:(?:member of|in namespace|in) '(?:at|c10|torch|py|pybind11)\b[\w:]*'"
    r"|'(?:class|struct) (?:at|c10|pybind11)::\w+' has no member"
    r"|no match for 'operator.*\b(?:at|c10)::"
    r"|'(?:at|c10|torch|py)::[\w:]+' has not been declared"
    r"|'(?:cuda[A-Z]|CU[a-z]|cu[A-Z]|AT_|TORCH_|C10_|__nv_)\w+' "
    r"(?:was not declared|does not name|has not)"
    r'|namespace "(?:at|c10|torch)\b\S*" has no member'
    r'|cannot open source file "(?:cu|nv|crt/|thrust/)).*'
)
_AS_NVCC = """\
#define __CUDACC__ 1
#define __CUDACC_VER_MAJOR__ {}
#define __CUDACC_VER_MINOR__ {}
#define CUDA_VERSION (1000 * __CUDACC_VER_MAJOR__ + 10 * __CUDACC_VER_MINOR__)
#define CUDART_VERSION CUDA_VERSION
using namespace __ck::nvcc;
"""


class NeedsTorch(Exception):
    """Only torch's own build can make this extension. The message says why."""


@dataclass(frozen=True)
class Recipe:
    """All that an extension is made from. `cpp` ends with its `PYBIND11_MODULE`."""

    name: str
    cpp: str
    cuda: str
    cflags: tuple[str, ...]
    cuda_cflags: tuple[str, ...]
    ldflags: tuple[str, ...]


_loaded: dict[tuple[Recipe, str, str], ModuleType] = {}


def build(recipe: Recipe) -> ModuleType:
    """Return the extension, or raise `CompileError` or `NeedsTorch`."""
    source = Source(f"<{recipe.name}-{digest(recipe.cuda)[:8]}.cu>", recipe.cuda)
    cpp = with_headers(Source("main.cpp", recipe.cpp), {}, _includes(recipe.cflags))
    cuda = with_headers(source, {}, recipe.cuda_cflags)
    key = recipe, cpp, cuda
    if key not in _loaded:
        try:
            _loaded[key] = _Builder(recipe, source, cpp, cuda).module
        except CompileError as error:
            if gap := _GAP.search(str(error)):
                raise NeedsTorch(f"uses what our headers lack ({gap[0]})") from error
            raise
    return _loaded[key]


def _includes(flags: tuple[str, ...]) -> list[str]:
    return [flag for flag in flags if flag.startswith("-I")]


class _Builder:
    def __init__(self, recipe: Recipe, source: Source, cpp: str, cuda: str) -> None:
        self.recipe, self.source, self.unit = recipe, source, Unit(cuda)
        self.kernels: dict[str, TorchKernel] = {}
        self.module = ModuleType(recipe.name)
        self.host, self.defined = host_part(cuda), _definitions(self.unit)
        if cause := _beyond_us(Unit(cpp), self.unit):
            raise NeedsTorch(cause)
        with ThreadPoolExecutor(max(os.cpu_count() or 1, 4)) as pool:
            library = pool.submit(self._library, cpp)
            device = _device()
            early = [pool.submit(_compile, self._kernel(name), device) for name in self._plain()]
            for job in early:
                job.result()
            toolchain.load(library.result(), self.module, self._launcher, bool(recipe.cuda))
            # Templates' instances are known only now. Each gets its code at its first launch.
            list(pool.map(_compile, self.kernels.values()))

    def _plain(self) -> list[str]:
        """Name the kernels that surely exist: no templates, and none if there is an `#if`."""
        if any(directive[1].startswith("if") for directive in self.unit.directives):
            return []
        return [name for name, codes in self.defined.items() if not _are_several(codes)]

    def _kernel(self, name: str) -> TorchKernel:
        if name not in self.kernels:
            flags = self.recipe.cuda_cflags
            if not any("ftz" in flag or "use_fast_math" in flag for flag in flags):
                flags += ("-ftz=false",)  # As under nvcc.
            self.kernels[name] = TorchKernel(self.source, name, None, flags)
        return self.kernels[name]

    def _library(self, cpp: str) -> Any:
        recipe = self.recipe
        jobs: list[Callable[[], Any]] = [
            toolchain.runtime_library,
            lambda: toolchain.compile_unit(without_libraries(cpp), recipe.cflags),
        ]
        if recipe.cuda:
            flags = [flag for flag in recipe.cuda_cflags if re.match(r"-[DIO]|-std=c\+\+2", flag)]
            text = _AS_NVCC.format(*load_cupy().cuda.nvrtc.getVersion()) + self.host
            jobs.append(lambda: toolchain.compile_unit(text, flags))
        with ThreadPoolExecutor(len(jobs)) as pool:
            _, *objects = pool.map(lambda job: job(), jobs)
        return toolchain.link(objects, recipe.ldflags)

    def _launcher(self, declaration: str) -> Callable[..., None]:
        """`declaration` is GCC's, as in `void outer::scale<float, 4>(__ck::Config, float*)`."""
        declaration = re.sub(r"(?:\{anonymous\}|<unnamed>)::", "", declaration)
        if "int64_t" in self.unit.code:  # It is long to GCC, and long long to NVRTC.
            declaration = re.sub(r"(?<!long )\blong( unsigned)? int\b", r"long long\1", declaration)
        name, _, parameters = declaration.partition("void ")[2].rpartition("(__ck::Config")
        if len(self.defined.get(name.partition("<")[0], ())) > 1:  # A cast picks the overload.
            name = f"(void (*)({parameters.removeprefix(', ')}){name}"
        return StubLauncher(self._kernel(name), self._check_source).launch

    def _check_source(self) -> None:
        text = with_headers(self.source, {}, self.recipe.cuda_cflags)
        if text != self.unit.text and essence(host_part(text)) != essence(self.host):
            raise RuntimeError(
                f"the edit to {self.source.name} changes its host code, its macros or a kernel's "
                "parameters, and only kernels can be replaced. Call load_inline with the new text"
            )


def _definitions(unit: Unit) -> dict[str, list[str]]:
    """Return the code of each kernel, by its name. Specialisations count as their template."""
    found: dict[str, list[str]] = {}
    for each in unit.declarations:
        code = unit.code[each.start : each.end]
        if each.kind is Kind.KERNEL and code[-1] == "}" and not re.match(r"template\s*<\s*>", code):
            found.setdefault(each.scope + min(each.names, default=""), []).append(code)
    return found


def _are_several(codes: list[str]) -> bool:
    return len(codes) > 1 or any(code.startswith("template") for code in codes)


def _beyond_us(cpp: Unit, cuda: Unit) -> str | None:
    code = re.sub(r"(?m)^\s*#\s*include.*", "", cpp.bare + cuda.bare)
    for pattern, cause in _LIBRARIES.items():
        if re.search(pattern, code):
            return cause
    # Each kernel is a module of its own, with its own copy of every variable.
    kernels = [code for codes in _definitions(cuda).values() for code in codes]
    is_alone = not _are_several(kernels) and "__global__" not in "".join(cuda.macros.values())
    for each in cuda.declarations:
        own = cuda.code[each.start : each.end]
        is_variable = each.kind is Kind.DEVICE and not each.is_function
        # A pointer to const can itself be written.
        is_fixed = re.search(r"\b(?:__constant__|__shared__)\b|\bconst\b[^*=]*=", own)
        if is_variable and not is_fixed and ("__managed__" in own or not is_alone):
            return "shares a __device__ variable between kernels"
    return None


def _device() -> int | None:
    """Return the GPU to load kernels on ahead of time."""
    return (
        torch.cuda.current_device() if not state.emulating and torch.cuda.is_initialized() else None
    )


def _compile(kernel: TorchKernel, device: int | None = None) -> None:
    _ = kernel.build if device is None else kernel.raw(device)
