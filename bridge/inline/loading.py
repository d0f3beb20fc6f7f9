"""`bridge.load_inline`, and the patch that gives it to files which import torch's."""

import functools
import inspect
import os
import re
import shlex
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from cupy_kernels.runtime.flags import joined
from cupy_kernels.runtime.nvrtc import CompileError

from .extension import NeedsTorch, Recipe, build

Sources = str | Sequence[str] | None

_LIBRARY_FLAG = re.compile(r"-l(?:cu|nv|torch|c10|nccl)\w*")


def load_inline(
    name: str,
    cpp_sources: Sources,
    cuda_sources: Sources = None,
    sycl_sources: Sources = None,
    functions: str | Sequence[str] | Mapping[str, str] | None = None,
    extra_cflags: Sequence[str] | None = None,
    extra_cuda_cflags: Sequence[str] | None = None,
    extra_sycl_cflags: Sequence[str] | None = None,
    extra_ldflags: Sequence[str] | None = None,
    extra_include_paths: Sequence[str] | None = None,
    build_directory: str | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    with_pytorch_error_handling: bool = True,
    keep_intermediates: bool = True,
    use_pch: bool = False,
    no_implicit_headers: bool = False,
) -> Any:
    """Build an extension as `torch.utils.cpp_extension.load_inline` does, without nvcc.

    Source that does not compile raises `CompileError`. What needs libtorch or a CUDA library goes
    to torch's own build, with a warning.
    """
    arguments = dict(locals())
    paths = [f"-I{os.path.abspath(path)}" for path in extra_include_paths or ()]
    recipe = Recipe(
        name,
        _text(cpp_sources) + _bindings(functions),
        _text(cuda_sources),
        (*_flags(extra_cflags), *paths),
        (*_cuda_flags(extra_cuda_cflags), *paths),
        tuple(flag for flag in _flags(extra_ldflags) if not _LIBRARY_FLAG.fullmatch(flag)),
    )
    try:
        if sycl_sources or not is_python_module:
            raise NeedsTorch("has SYCL sources" if sycl_sources else "is not a Python module")
        if not re.search(r"\bPYBIND11_MODULE\b|\bTORCH_LIBRARY", recipe.cpp + recipe.cuda):
            raise ValueError(
                f"{name} exports nothing: give `functions`, or write a PYBIND11_MODULE"
            )
        return build(recipe)
    except NeedsTorch as cause:
        return _torchs_build(cause, arguments)


@contextmanager
def patch_load_inline() -> Iterator[None]:
    """Make `torch.utils.cpp_extension.load_inline` ours. A file that imports it inside keeps it."""
    module = _cpp_extension()
    before, module.load_inline = module.load_inline, load_inline
    try:
        yield
    finally:
        module.load_inline = before


@functools.cache
def _torchs_load_inline() -> Any:
    from torch.utils import cpp_extension

    return cpp_extension.load_inline


def _cpp_extension() -> Any:
    """Return torch's module, which is slow to import, once its own function is put aside."""
    from torch.utils import cpp_extension

    _torchs_load_inline()
    return cpp_extension


def _torchs_build(cause: NeedsTorch, arguments: dict[str, Any]) -> Any:
    home, name = _cpp_extension().CUDA_HOME, arguments["name"]
    if arguments["cuda_sources"] and not (home and os.path.exists(f"{home}/bin/nvcc")):
        raise CompileError(
            f"{name} {cause}, so only torch's own build can make it. That needs nvcc and a CUDA "
            f"build of torch, and torch finds no nvcc.\n{cause.__cause__ or ''}".rstrip()
        ) from None
    warnings.warn(f"{name} {cause}, so it goes to torch's own build, which is slow", stacklevel=3)
    known = inspect.signature(_torchs_load_inline()).parameters
    return _torchs_load_inline()(**{key: arguments[key] for key in arguments if key in known})


def _text(sources: Sources) -> str:
    parts = [sources] if isinstance(sources, str) else sources or ()
    return "\n".join(part.removeprefix("\ufeff") for part in parts)


def _flags(flags: Sequence[str] | None) -> tuple[str, ...]:
    """torch joins the flags into a shell's command line, where an empty one vanishes."""
    return joined(shlex.split(" ".join(flags or ())))


def _cuda_flags(flags: Sequence[str] | None) -> list[str]:
    """Our headers need C++17, and nothing is linked. A variable may name architectures too."""
    kept = [flag for flag in _flags(flags) if not re.match(r"--?(?:std=c\+\+1|rdc|reloc)", flag)]
    specific = re.findall(r"(\d+)\.(\d[af])", os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    return kept + [f"-arch=sm_{major}{minor}" for major, minor in specific]


def _bindings(functions: str | Sequence[str] | Mapping[str, str] | None) -> str:
    if functions is None:
        return ""
    names = [functions] if isinstance(functions, str) else functions
    lines = [f'm.def("{name}", {name});' for name in names]
    return "\n".join(["", "PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {", *lines, "}"])
