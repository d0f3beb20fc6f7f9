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
from cupy_kernels.runtime.nvrtc import CompileError
from cupy_kernels.runtime.source import Source, with_headers

from . import toolchain
from .host import essence, host_part, without_libraries
from .launcher import Launcher

_LIBRARIES = {
    r"\bcublas\w+\s*\(|\bgetCurrentCUDABlas": "calls cuBLAS",
    r"\bcudnn[A-Z]\w+\s*\(": "calls cuDNN",
    r"\bthrust::(?!complex|pair|tuple|swap)": "calls Thrust",
    r"\bcub::Device": "calls CUB's device-wide algorithms",
    r"\b(?:cufft|cusolver|cusparse|curand|nccl)[A-Z](?!tate)\w+\s*\(": "calls a CUDA library",
    r"\b(?:cutlass|cute)::": "uses CUTLASS",
    r"\bcuda(?:Memcpy(?:To|From)Symbol|GetSymbol)": "copies to or from a kernel's variable",
    r"\bTORCH_LIBRARY|\btorch::(?:autograd|jit)::": "registers with libtorch",
    r"\bstd::(?:thread|async)\b|\bomp_\w+\s*\(|pragma\s+omp\b": "starts threads of its own",
}
# How GCC says that the file uses a part of torch, pybind11 or CUDA that the stand-in lacks.
_GAP = re.compile(
    r"error: .*(?:(?:member of|in namespace|in) '(?:at|c10|torch|py|pybind11)\b[\w:]*'"
    r"|'(?:class|struct) (?:at|c10|pybind11)::\w+' has no member"
    r"|'(?:at|c10|torch|py)::[\w:]+' has not been declared"
    r"|'(?:cuda[A-Z]|CU[a-z]|cu[A-Z]|AT_|TORCH_|C10_)\w+' "
    r"(?:was not declared|does not name|has not)).*"
)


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
    cpp = with_headers(Source("main.cpp", recipe.cpp), {}, _includes(recipe.cflags))[0]
    cuda = with_headers(source, {}, recipe.cuda_cflags)[0]
    key = recipe, cpp, cuda
    if key not in _loaded:
        _loaded[key] = _Builder(recipe, source, cpp, cuda).module
    return _loaded[key]


def _includes(flags: tuple[str, ...]) -> list[str]:
    return [flag for flag in flags if flag.startswith("-I")]


class _Builder:
    def __init__(self, recipe: Recipe, source: Source, cpp: str, cuda: str) -> None:
        self.recipe, self.source, self.unit = recipe, source, Unit(cuda)
        self.kernels: dict[str, TorchKernel] = {}
        self.module = ModuleType(recipe.name)
        self.host = host_part(cuda)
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
        return [
            each.scope + name
            for each in self.unit.declarations
            if each.kind is Kind.KERNEL and self.unit.code[each.end - 1] == "}"
            if not self.unit.code.startswith("template", each.start)
            for name in each.names
        ]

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
            flags = [flag for flag in recipe.cuda_cflags if re.match(r"-[DUIO]|-std=c\+\+2", flag)]
            text = "#define __CUDACC__ 1\nusing namespace __ck::nvcc;\n" + self.host
            jobs.append(lambda: toolchain.compile_unit(text, flags))
        try:
            with ThreadPoolExecutor(len(jobs)) as pool:
                _, *objects = pool.map(lambda job: job(), jobs)
        except CompileError as error:
            if gap := _GAP.search(str(error)):
                raise NeedsTorch(f"uses what our headers lack ({gap[0]})") from error
            raise
        return toolchain.link(objects, recipe.ldflags)

    def _launcher(self, declaration: str) -> Callable[..., None]:
        """`declaration` is GCC's, as in `void outer::scale<float, 4>(__ck::Config, float*)`."""
        name = declaration.partition("void ")[2].rpartition("(__ck::Config")[0]
        name = re.sub(r"(?:\{anonymous\}|<unnamed>)::", "", name)
        if "int64_t" in self.unit.code:  # It is long to GCC, and long long to NVRTC.
            name = re.sub(r"(?<!long )\blong( unsigned)? int\b", r"long long\1", name)
        return Launcher(self._kernel(name), self._check_source).launch

    def _check_source(self) -> None:
        text = with_headers(self.source, {}, self.recipe.cuda_cflags)[0]
        if text != self.unit.text and essence(host_part(text)) != essence(self.host):
            raise RuntimeError(
                f"the edit to {self.source.name} changes its host code, its macros or a kernel's "
                "parameters, and only kernels can be replaced. Call load_inline with the new text"
            )


def _beyond_us(cpp: Unit, cuda: Unit) -> str | None:
    code = re.sub(r"(?m)^\s*#\s*include.*", "", cpp.bare + cuda.bare)
    for pattern, cause in _LIBRARIES.items():
        if re.search(pattern, code):
            return cause
    # Each kernel is a module of its own, with its own copy of every variable.
    kernels = [each for each in cuda.declarations if each.kind is Kind.KERNEL]
    defined = [
        cuda.code[each.start : each.end] for each in kernels if cuda.code[each.end - 1] == "}"
    ]
    several = len(defined) > 1 or any(text.startswith("template") for text in defined)
    for each in cuda.declarations:
        own = cuda.code[each.start : each.end]
        is_variable = each.kind is Kind.DEVICE and not each.is_function
        is_written = is_variable and not re.search(r"\b(?:const|__constant__|__shared__)\b", own)
        if is_written and (several or "__managed__" in own):
            return "shares a __device__ variable between kernels"
    names = [
        (each.scope, each.names)
        for each in kernels
        if cuda.code[each.end - 1] == "}" and not cuda.code.startswith("template", each.start)
    ]
    has_branches = any(directive[1].startswith("el") for directive in cuda.directives)
    return "overloads a kernel" if len(set(names)) < len(names) and not has_branches else None


def _device() -> int | None:
    """Return the GPU to load kernels on ahead of time."""
    return (
        torch.cuda.current_device() if not state.emulating and torch.cuda.is_initialized() else None
    )


def _compile(kernel: TorchKernel, device: int | None = None) -> None:
    _ = kernel.build if device is None else kernel.raw(device)
