"""Turns a source and its headers into one translation unit.

CuPy's cache key leaves out the contents of included files, so an edited header would run stale
code. So headers are inlined, with ``#line`` marks that keep errors on the real file and line.
"""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .cache import cache_dir, digest, write_atomically
from .flags import for_nvrtc, wants_line_information
from .pasted import adapt, may_be_pasted

PACKAGE = Path(__file__).resolve().parent.parent
INCLUDE = PACKAGE / "include"

Define = str | int | float | bool

_DIRECTIVE = re.compile(r"\s*#\s*(\w+)\s*(.*)")
_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\\n])*")', re.DOTALL)
_HALF_HEADERS = {"cuda_fp16.h": "__half", "cuda_bf16.h": "__nv_bfloat16"}

_overrides: dict[str, str] = {}


@dataclass(frozen=True)
class Source:
    """CUDA C: the file at path ``name``, or ``text`` under the label ``name``."""

    name: str
    text: str | None = None

    @staticmethod
    def of(source: "Source | os.PathLike[str] | str") -> "Source":
        """Accept a source, a path, or a string that holds either a path or code."""
        if isinstance(source, Source):
            return source
        if isinstance(source, str) and re.search(r"[\n{;]|^\s*#", source):
            return Source(f"<cuda-{digest(source)[:8]}>", source)
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"expected CUDA source or a path, got {type(source).__name__}")
        return Source(str(Path(source).expanduser().resolve()))

    def read(self) -> str:
        """Return the text as it stands now, an override included."""
        if self.name in _overrides:
            return _overrides[self.name]
        if self.text is not None:
            return self.text
        return Path(self.name).read_text(encoding="utf-8-sig", errors="replace")


@dataclass(frozen=True)
class Program:
    """All that one compilation depends on. ``files`` names the source, then its headers."""

    text: str
    entry: str
    options: tuple[str, ...]
    files: tuple[str, ...]
    hashes: tuple[int, ...] = field(default=(), compare=False)  # Of each file's text as read.


def override(name: str, text: str | None) -> None:
    """Read ``text`` in place of the file or label ``name``; ``None`` reverts.

    Kernels that were already built follow at the next ``kernel.refresh()``.
    """
    if text is None:
        _overrides.pop(name, None)
    else:
        _overrides[name] = text


def overridden() -> tuple[str, ...]:
    """Return the names that have an override."""
    return tuple(_overrides)


@functools.lru_cache(maxsize=64)  # Most kernels of a process share their headers.
def without_comments(text: str) -> str:
    """Blank the comments of ``text``, keeping every line and column in place."""
    return _COMMENT_OR_STRING.sub(lambda match: match[1] or _blank(match[0]), text)


def assemble(
    source: Source, entry: str, defines: Mapping[str, Define], options: Sequence[str] = ()
) -> Program:
    """Read ``source`` and its headers, and put ``defines`` in front."""
    inliner = _Inliner(options, defines)
    inliner.add(source, conditional=False)
    body = "\n".join(inliner.lines)
    code = without_comments(body)
    if source.text is not None and wants_line_information():  # A profiler reads lines from files.
        write_atomically(cache_dir() / "sources" / Path(source.name).name, source.read().encode())
    # These take 0.1 s each, so only the kernels that name their types get them.
    headers = [
        f"#include <{name}>\n"
        for name, stem in _HALF_HEADERS.items()
        if stem in code + entry and re.search(rf"\b{stem}", code + entry)
    ]
    if may_be_pasted("\n".join([*inliner.foreign, entry])):
        body = adapt(body, code, entry, tuple(options))
    files, hashes = zip(*inliner.files.items(), strict=True)
    return Program("".join(headers) + body + "\n", entry, tuple(options), files, hashes)


def with_headers(source: Source, defines: Mapping[str, Define], options: Sequence[str]) -> str:
    """Return the text of ``source`` with its headers inlined, and with its host code."""
    inliner = _Inliner(options, defines)
    inliner.add(source, conditional=False)
    return "\n".join(inliner.lines)


def _blank(comment: str) -> str:
    return "\n".join(" " * len(line) for line in comment.split("\n"))


def _define(name: str, value: Define) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*(\([\w\s,.]*\))?", name):
        raise ValueError(f"the define {name!r} is not a C identifier")
    text = str(int(value) if isinstance(value, bool) else value)
    return f"#define {name} " + text.replace("\n", " \\\n")


def _line_mark(number: int, name: str) -> str:
    escaped = name.replace("\\", "\\\\").replace('"', '\\"')
    return f'#line {number} "{escaped}"'


class _Inliner:
    """Replaces each ``#include`` of a file that it can find by that file's text."""

    def __init__(self, options: Sequence[str], defines: Mapping[str, Define]) -> None:
        self.macros = {name.partition("(")[0]: _define(name, defines[name]) for name in defines}
        flags = (re.fullmatch(r"(?:-I|--include-path=)\s*(.+)", o) for o in for_nvrtc(options))
        self.user_folders = [Path(flag[1]) for flag in flags if flag]
        self.lines = list(self.macros.values())
        self.foreign = list(self.lines)  # The code that is not ours, and so may be for nvcc.
        self.files: dict[str, int] = {}
        self.open: list[str] = []
        self.done: set[str] = set()

    def add(self, source: Source, conditional: bool) -> None:
        """Append ``source``; ``conditional`` says that an ``#if`` surrounds it."""
        if source.name in self.done or source.name in self.open:
            return
        self.files[source.name] = hash(text := source.read())
        text = text.replace("\r\n", "\n")
        code = without_comments(text)
        once = re.search(r"^\s*#\s*pragma\s+once\b", code, re.MULTILINE)
        self.open.append(source.name)
        if not source.name.startswith(f"{PACKAGE}{os.sep}") or source.name in _overrides:
            self.foreign.append(code)
        if once:
            # Under an #if, only the preprocessor knows whether this copy counts.
            guard = f"CK_ONCE_{digest(source.name)}"
            self.lines += [f"#ifndef {guard}", f"#define {guard}"]
        # A caller's define named N or T must not rewrite the general headers.
        is_exposed = self.macros and Path(source.name).parent == INCLUDE
        words = re.findall(r"\w+", code) if is_exposed else ()
        hidden = {name: self.macros.pop(name) for name in words if name in self.macros}
        self.lines += [f"#undef {name}" for name in hidden]
        self._add_lines(source, text, code, conditional)
        self.lines += hidden.values()
        self.macros.update(hidden)
        if once:
            self.lines.append("#endif")
            if not conditional:
                self.done.add(source.name)
        self.open.pop()

    def _add_lines(self, source: Source, text: str, code: str, conditional: bool) -> None:
        self.lines.append(_line_mark(1, source.name))
        depth = 0
        for number, (line, bare) in enumerate(zip(text.split("\n"), code.split("\n"), strict=True)):
            if "#" not in bare or not (directive := _DIRECTIVE.match(bare)):
                self.lines.append(line)
                continue
            word, rest = directive.groups()
            depth += word.startswith("if") - (word == "endif")
            if word == "undef":
                self.macros.pop(rest.strip(), None)  # From here on, the macro is the source's own.
            header = self._find(rest, source) if word == "include" else None
            if header:
                self.add(header, conditional or depth > 0)
            elif word != "pragma" or rest.strip() != "once":
                self.lines.append(line)
                # A #line inside a skipped branch is skipped too, so each branch's end needs one.
                if word not in ("else", "elif", "endif") or line.endswith("\\"):
                    continue
            self.lines.append(_line_mark(number + 2, source.name))

    def _find(self, operand: str, includer: Source) -> Source | None:
        """Find an included file; what is not found here is left to the compiler."""
        match = re.match(r'"([^"]+)"|<([^>]+)>', operand)
        if not match:
            return None
        folders = [*self.user_folders, INCLUDE, PACKAGE]
        if match[1]:
            folders.insert(0, Path(includer.name).parent)
        paths = (folder / (match[1] or match[2]) for folder in folders)
        return next((Source.of(path) for path in paths if path.is_file()), None)
