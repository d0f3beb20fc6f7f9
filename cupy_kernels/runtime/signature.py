"""A kernel's real parameter types, from the compiler, and their names, from the source."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .cache import cache_dir, digest, warn_unwritable, write_atomically
from .dtypes import C_TYPE
from .nvrtc import CompileError, full_options, lowered_names
from .source import Program, without_comments

# In the order of the enums in signature.cuh.
SCALAR, POINTER, VIEW, STRUCT = range(4)
_FAMILIES = (None, "float", "bfloat", "bool", "int", "uint")

_Lower = Callable[[str, Sequence[str], Sequence[str]], list[str]]

_PROBE = Path(__file__).with_suffix(".cuh").read_text()
ATTRIBUTE = r"__\w+__\s*\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_GLOBAL = r"__global__(?<!\w__global__)\b"  # A search is far faster if it starts with plain text.
_DECLARATION = re.compile(rf"{_GLOBAL}(?:{ATTRIBUTE}|[^;{{}}()])*?\b(?!__\w+__)(\w+)\s*\(")


@dataclass(frozen=True, slots=True)
class Parameter:
    """One kernel parameter. ``dtype`` is ``None`` for ``void*`` and for structs."""

    name: str
    kind: int
    dtype: str | None
    const: bool
    alignment: int
    size: int

    @property
    def rank(self) -> int:
        """The number of axes of a view: it holds an address, a shape and strides."""
        return (self.size - 8) // 16

    @property
    def c_type(self) -> str:
        """The type, with typedefs and template arguments resolved."""
        element = ("const " if self.const else "") + C_TYPE.get(self.dtype or "", "void")
        if self.kind == POINTER:
            return f"{element}*"
        if self.kind == VIEW:
            return f"ck::View<{element}, {self.rank}>"
        return element if self.kind == SCALAR else f"struct[{self.size} bytes]"

    def __str__(self) -> str:
        return f"{self.c_type} {self.name}"


@dataclass(frozen=True)
class Signature:
    """A kernel's name as written, its name in the binary, and its parameters."""

    name: str
    symbol: str
    parameters: tuple[Parameter, ...]

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.parameters))})"


def kernel_names(text: str) -> list[str]:
    """Return the names of the ``__global__`` functions that ``text`` spells out."""
    return list(dict.fromkeys(_DECLARATION.findall(without_comments(text))))


def read_signature(program: Program, lower: _Lower | None = None) -> Signature:
    """Return the signature of the program's entry; raise ``CompileError`` if it is not valid.

    ``lower`` stands in for ``lowered_names``, so that a compilation that is due can serve for both.
    """
    symbol, report = _lowered(program, lower or lowered_names)
    codes = [int(code) for code in re.findall(r"Ly(\d+)E", report)]
    names = _parameter_names(program, len(codes))
    return Signature(program.entry, symbol, tuple(map(_decode, names, codes)))


def _lowered(program: Program, lower: _Lower) -> list[str]:
    key = digest(_PROBE, program.text, program.entry, *program.options)
    path = cache_dir() / "signatures" / f"{key}.json"
    try:
        *names, checksum = json.loads(path.read_bytes())
        if checksum == digest(*names):
            return list(names)
    except (OSError, ValueError, TypeError):
        pass  # Absent or damaged: ask the compiler again.
    report = f"ck_probe::report<ck_probe::Of<decltype({program.entry})>::codes>"
    try:
        names = lower(_PROBE + program.text, full_options(program), [program.entry, report])
    except CompileError as error:
        raise _explained(error, program) from None
    try:
        write_atomically(path, json.dumps([*names, digest(*names)]).encode())
    except OSError as error:
        warn_unwritable(str(path.parent), error.strerror)
    return names


def _explained(error: CompileError, program: Program) -> CompileError:
    """Keep the compiler's complaints about the user's code, and drop those about the probe."""
    own, probe, rest = str(error).partition("__nv_name_map(")
    if 'cannot open source file "crt/' in own:
        own += '\nTo get it, run: pip install "cuda-toolkit[crt]==13.*", or for CUDA 12, [nvcc]'
    if not probe or re.search(r"\berror\b", own):
        return CompileError(own.strip())
    found = ", ".join(kernel_names(program.text)) or "none"
    complaint = rest.partition("\n")[0].partition("error: ")[2]
    return CompileError(
        f"{program.files[0]} has no single kernel {program.entry!r} ({complaint}). "
        f"Its kernels: {found}. A template needs its arguments, as in 'name<float>'"
    )


def _decode(name: str, code: int) -> Parameter:
    family, bits = _FAMILIES[code & 15], 8 * (code >> 4 & 15)
    dtype = family if family in (None, "bool") else f"{family}{bits}"
    return Parameter(name, code >> 12 & 15, dtype, bool(code & 256), code >> 16 & 65535, code >> 32)


def _parameter_names(program: Program, count: int) -> list[str]:
    """Read the names from the declaration; number them where a macro or a pack hides it."""
    code = without_comments(program.text)
    wanted = program.entry.partition("<")[0].rpartition("::")[2].strip()
    for declaration in reversed(list(_DECLARATION.finditer(code))):
        if declaration[1] == wanted:
            pieces = split_parameters(code, declaration.end())
            names = [re.search(r"[\s*&>](\w+)\s*(?:\[.*\]\s*)?$", piece) for piece in pieces]
            if len(names) == count:
                return [name[1] if name else f"arg{i}" for i, name in enumerate(names)]
    return [f"arg{i}" for i in range(count)]


def split_parameters(code: str, start: int) -> list[str]:
    """Split the list that begins at ``start`` at its commas, and drop the defaults."""
    pieces, depth = [], 0
    for position in range(start, len(code)):
        letter = code[position]
        if depth == 0 and letter in ",)":
            pieces.append(code[start:position].partition("=")[0].strip())
            start = position + 1
            if letter == ")":
                break
        depth += (letter in "(<[{") - (letter in ")>]}")
    return pieces
