"""Looks inside a kernel: registers, spills, shared memory, occupancy, PTX and SASS.

Reports are for the card that `emulate(card=...)` names, else for the current GPU, else for sm_90.
"""

from __future__ import annotations

import functools
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from .device import CPU, check_process, describe_gpu, emulation, get_device
from .installation import load_cupy
from .nvrtc import Compiled, CompileError, compile_cubin
from .source import Program

if TYPE_CHECKING:
    from .kernel import Kernel

_USUAL_BLOCK = 256

_SCHEDULERS = 4
_REGISTERS_PER_SCHEDULER = 16384


class _Multiprocessor(NamedTuple):
    threads: int
    blocks: int
    shared: int
    reserved_per_block: int = 1024


# By architecture, for when there is no driver to ask.
_MULTIPROCESSORS = {
    75: _Multiprocessor(1024, 16, 64 * 1024, reserved_per_block=0),
    80: _Multiprocessor(2048, 32, 164 * 1024),
    89: _Multiprocessor(1536, 24, 100 * 1024),
    90: _Multiprocessor(2048, 32, 228 * 1024),
    100: _Multiprocessor(2048, 32, 228 * 1024),
}


class Resources(NamedTuple):
    """What the compiler gave a kernel. Sizes are in bytes; `shared` is the static part."""

    arch: int
    registers: int
    spill_stores: int
    spill_loads: int
    stack: int
    shared: int
    launch_bound: int | None


class Listing(str):
    """Text that shows as itself at a prompt, without quotes and escapes."""

    def __repr__(self) -> str:
        return str(self)


def current_device() -> int:
    """Return the index of the current GPU, or `CPU` if there is none or a card is emulated."""
    if emulation.card:
        return CPU
    runtime = load_cupy().cuda.runtime
    try:
        index = int(runtime.getDevice())
    except runtime.CUDARuntimeError:
        return CPU
    check_process()
    return index


def compiled(kernel: Kernel) -> Compiled:
    """Return the kernel's machine code, its PTX and the compiler's log."""
    return _compile(kernel.program, _arch())


def resources(kernel: Kernel) -> Resources:
    """Read the kernel's share of the compiler's report, which covers its whole source."""
    symbol, result = re.escape(kernel.signature.symbol), compiled(kernel)
    report = _section(rf"entry function '{symbol}'(.*?Used [^\n]*)", result.log)
    if not report:
        raise RuntimeError(f"the compiler's log has no report on {kernel.name}:\n{result.log}")
    header = _section(rf"\.entry {symbol}\((.*?)\{{", result.ptx)
    bounds = _section(r"\.maxntid ([\d, ]+)", header)

    def number(unit: str) -> int:
        return int(_section(rf"(\d+) {unit}", report) or 0)

    return Resources(
        arch=_arch(),
        registers=number("registers"),
        spill_stores=number("bytes spill stores"),
        spill_loads=number("bytes spill loads"),
        stack=number("bytes stack frame"),
        shared=number("bytes smem"),
        launch_bound=math.prod(map(int, bounds.split(","))) if bounds else None,
    )


def occupancy(kernel: Kernel, block: int, shared_mem: int = 0) -> float:
    """Return the share of a multiprocessor's threads that blocks of `block` threads can fill."""
    if not 1 <= block <= 1024 or shared_mem < 0:
        raise ValueError(f"no launch has {block} threads and {shared_mem} bytes of shared memory")
    threads = _round_up(block, 32)
    device = current_device()
    used = resources(kernel)
    if block > (used.launch_bound or block):
        return 0.0
    if device == CPU:
        return (
            resident_blocks(used, block, shared_mem) * threads / _MULTIPROCESSORS[used.arch].threads
        )
    cuda, raw = load_cupy().cuda, kernel.raw(device)
    room = describe_gpu(device).shared_per_block - raw.shared_size_bytes
    if shared_mem > room:
        return 0.0
    if shared_mem > raw.max_dynamic_shared_size_bytes:
        raw.max_dynamic_shared_size_bytes = room  # As a launch of that size would do.
    blocks = cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(
        raw.kernel.ptr, block, shared_mem
    )
    return float(blocks * threads / cuda.Device(device).attributes["MaxThreadsPerMultiProcessor"])


def resident_blocks(used: Resources, block: int, shared_mem: int = 0) -> int:
    """Return how many blocks fit on one multiprocessor of an emulated card."""
    room = _MULTIPROCESSORS[used.arch]
    warps = _round_up(block, 32) // 32
    registers_per_warp = _round_up(max(used.registers, 1) * 32, 256)
    shared = _round_up(max(used.shared + shared_mem + room.reserved_per_block, 1), 128)
    return min(
        room.blocks,
        room.threads // 32 // warps,
        _REGISTERS_PER_SCHEDULER // registers_per_warp * _SCHEDULERS // warps,
        room.shared // shared,
    )


def describe(kernel: Kernel) -> str:
    """Return the signature and the resources, for `repr`, which must not raise."""
    try:
        used = resources(kernel)
        block = used.launch_bound or _USUAL_BLOCK
        filled = occupancy(kernel, block)
    except (CompileError, OSError):
        return f"<kernel {kernel.name} of {kernel.source.name}, which does not compile>"
    except (RuntimeError, ImportError):  # No CuPy, or an earlier fault has ended the context.
        return f"<kernel {kernel.name} of {kernel.source.name}>"
    spills = f"{used.spill_stores} B spilled" if used.spill_stores else "no spills"
    stack = f", {used.stack} B stack" if used.stack else ""
    return (
        f"<kernel {kernel.signature}\n"
        f"  sm_{used.arch}: {used.registers} registers, {spills}{stack}, "
        f"{used.shared} B shared memory, {filled:.0%} occupancy at {block} threads>"
    )


def ptx(kernel: Kernel) -> Listing:
    """Return the PTX of the kernel's source."""
    return Listing(compiled(kernel).ptx)


def sass(kernel: Kernel) -> Listing:
    """Return the kernel's machine code, as NVIDIA's disassembler prints it."""
    tool = find_disassembler()
    if tool is None:
        raise RuntimeError("SASS needs nvdisasm. To get it: pip install nvidia-cuda-nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder) / "kernel.cubin"
        # CuPy drops the cubin's last byte, a zero, as if it ended a string.
        cubin.write_bytes(compiled(kernel).cubin + b"\0")
        done = subprocess.run([tool, "--print-code", cubin], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{tool} failed: {done.stderr.strip()}")
    symbol = re.escape(kernel.signature.symbol)
    own = _section(rf"\n(\.text\.{symbol}:.*?)(?:\n//-----|\Z)", done.stdout)
    return Listing((own or done.stdout).rstrip())


def find_disassembler() -> str | None:
    """Look for nvdisasm on the PATH, in the CUDA toolkit and in NVIDIA's wheels."""
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [Path(root, "bin") for root in toolkits if root]
    folders += [folder for root in sys.path for folder in Path(root).glob("nvidia/*/bin")]
    search = os.pathsep.join([os.environ.get("PATH", ""), *map(str, folders)])
    return shutil.which("nvdisasm", path=search)


def _arch() -> int:
    device = current_device()
    return (get_device(CPU) if device == CPU else describe_gpu(device)).arch


@functools.lru_cache(maxsize=64)
def _compile(program: Program, arch: int) -> Compiled:
    return compile_cubin(program, arch)


def _section(pattern: str, text: str) -> str:
    match = re.search(pattern, text, re.DOTALL)
    return match[1] if match else ""


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step
