"""Cuts a CUDA file into its declarations, and tells the host's from the device's.

This reads brackets and keywords, and leaves the grammar to the compilers. Every branch of an
``#if`` is read, and macros are followed by name only.
"""

import enum
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

_LITERAL = re.compile(
    r'//(?:[^\n]*\\\n)*[^\n]*|/\*.*?\*/|\bR"(\w*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"'
    r"|(?<![0-9a-fA-F])'(?:\\.[^'\n]*|[^'\\\n])'",
    re.DOTALL,
)
DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(\w*)((?:.*\\\n)*.*)", re.MULTILINE)
_SCOPE = re.compile(r'(?:inline\s+)?namespace\b\s*([\w:]*)\s*\{|extern\s*"\s*"\s*\{')
_FILLER = re.compile(r"(?:[\s;]|(?:public|protected|private)\s*:)*")
_ATTRIBUTE = re.compile(
    r"\b(?:__(?:attribute|align|launch_bounds|cluster_dims|maxnreg)__|C10_LAUNCH_BOUNDS_\d|alignas"
    r"|decltype|__declspec|noexcept|requires)\s*\(\)"
)
_CLASS = re.compile(r"(?!.*(?:=|\benum\b)).*\b(?:struct|class|union)\b", re.DOTALL)
_BRACKET = re.compile(r"[(\[{]|[)\]}]")


class Kind(enum.Enum):
    """What a declaration declares, and on which side nvcc would compile it."""

    KERNEL = enum.auto()
    DEVICE = enum.auto()  # A __device__ function, or a variable in the device's memory.
    BOTH = enum.auto()  # A __host__ __device__ or constexpr function.
    FUNCTION = enum.auto()  # One with no mark, or with __host__ alone.
    VARIABLE = enum.auto()  # In the host's memory.
    DEFINITION = enum.auto()  # A type, an alias or a constant, which either side may use.
    OTHER = enum.auto()  # It has no name: a using-directive, a static_assert, a macro's use.


@dataclass(frozen=True, eq=False)
class Declaration:
    """``text[start:end]``. ``scope`` is its ``outer::inner::``, and ``parent`` its class."""

    start: int
    end: int
    kind: Kind
    names: frozenset[str]
    is_function: bool
    scope: str
    parent: "Declaration | None"


def blank(text: str) -> str:
    """Return spaces for ``text``, with its line breaks."""
    return "\n".join(" " * len(line) for line in text.split("\n"))


def without_literals(text: str) -> str:
    """Blank comments and the insides of literals, keeping every line and column in place."""

    def replace(match: re.Match[str]) -> str:
        spaces = re.sub(r"[^\n\\]|\\(?!\n)", " ", match[0])
        return spaces if match[0][0] == "/" else f'"{spaces[1:-1]}"'

    return _LITERAL.sub(replace, text)


def closing(code: str, opening: int) -> int:
    """Return the position after the bracket that closes the one at ``opening``."""
    depth = 0
    for bracket in _BRACKET.finditer(code, opening):
        depth += 1 if bracket[0] in "([{" else -1
        if depth == 0:
            return bracket.end()
    return len(code)


class Unit:
    """A translation unit. ``bare`` has no comments or literals, and ``code`` no directives either.

    ``declarations`` are those of namespaces, each followed by those of its members.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.bare = without_literals(text)
        self.directives = list(DIRECTIVE.finditer(self.bare))
        self.macros: dict[str, str] = {}
        for directive in self.directives:
            if directive[1] == "define" and (name := re.match(r"\s*(\w+)", directive[2])):
                self.macros[name[1]] = self.macros.get(name[1], "") + directive[2][name.end() :]
        self.code = _balanced(DIRECTIVE.sub(lambda m: blank(m[0]), self.bare), self.directives)
        self.declarations = list(self._read(0, len(text), None))

    def expanded(self, code: str) -> str:
        """Return ``code``, and after it the text of each macro that it leads to."""
        parts, seen = [code], set[str]()
        for part in parts:
            fresh = (set(re.findall(r"\w+", part)) & self.macros.keys()) - seen
            seen |= fresh
            parts += [self.macros[name] for name in sorted(fresh)]
        return "\n".join(parts)

    def own_code(self, declaration: Declaration) -> str:
        """Return the declaration's code, without that of its members."""
        pieces, at = [], declaration.start
        if not declaration.is_function:
            for member in self.declarations:
                if member.parent is declaration:
                    pieces.append(self.code[at : member.start])
                    at = member.end
        return " ".join([*pieces, self.code[at : declaration.end]])

    def reached(
        self,
        is_root: Callable[[Declaration], bool],
        may_follow: Callable[[Declaration], bool],
        code: str = "",
    ) -> list[Declaration]:
        """Return the roots, and whatever they or ``code`` lead to by name.

        A member is kept only with its class. A plain function counts as named where it is called,
        since a local variable may share its name.
        """
        kept: dict[Declaration | None, None] = {None: None}
        words, calls = set[str](), set[str]()
        while True:
            code = self.expanded(code)
            words.update(re.findall(r"\w+", code))
            if pasted := re.findall(r"(\w+)\s*##\s*(\w+)", code):  # Either half may be literal.
                starts, ends = zip(*pasted, strict=True)
                names = (name for each in self.declarations for name in each.names)
                words.update(n for n in names if n.startswith(starts) or n.endswith(ends))
            calls.update(re.findall(r"(\w+)\s*(?:<[^;(){}]*>\s*)?\(", code))
            found = [
                each
                for each in self.declarations
                if each not in kept and each.parent in kept
                if is_root(each)
                or (
                    each.names & (calls if each.kind is Kind.FUNCTION else words)
                    and may_follow(each)
                )
            ]
            if not found:
                return [each for each in self.declarations if each in kept]
            kept.update(dict.fromkeys(found))
            code = "\n".join(map(self.own_code, found))

    def keeping(self, kept: Iterable[Declaration]) -> str:
        """Return the text with all other declarations blanked, but for the directives in them."""
        letters = list(self.text)
        dropped = set(self.declarations).difference(kept)
        for each in dropped:
            letters[each.start : each.end] = blank(self.text[each.start : each.end])
        for directive in self.directives:
            start, end = directive.span()
            if directive[1] != "pragma" and any(d.start < start < d.end for d in dropped):
                # Without its comment, which may end on a line that is now blank.
                end = start + len(directive[0].rstrip())
                letters[start:end] = self.text[start:end]
        return "".join(letters)

    def _read(self, at: int, stop: int, parent: Declaration | None) -> Iterator[Declaration]:
        code, scopes = self.code, list[str]()
        while (at := _FILLER.match(code, at).end()) < stop:  # type: ignore[union-attr]
            if scope := _SCOPE.match(code, at):
                scopes.append(f"{scope[1]}::" if scope[1] else "")
                at = scope.end()
            elif code[at] == "}":
                del scopes[-1:]
                at += 1
            else:
                end, body = self._extent(at, stop)
                declaration = self._describe(at, end, body, "".join(scopes), parent)
                if parent is None or declaration.is_function or body:
                    yield declaration
                if body and not declaration.is_function and _CLASS.match(_outline(code[at:body])):
                    yield from self._read(body + 1, closing(code, body) - 1, declaration)
                at = end

    def _extent(self, start: int, stop: int) -> tuple[int, int]:
        """Return where the declaration ends, and where its first brace opens, or 0."""
        code, at, body = self.code, start, 0
        use = re.compile(r"(\w+)\s*(\()?").match(code, start)
        if use and self.macros.get(use[1], "").rstrip().endswith(("}", ";")):
            return closing(code, use.end() - 1) if use[2] else use.end(1), 0
        while mark := re.compile(r"[;(\[{}]").search(code, at, stop):
            if mark[0] in ";}":
                return mark.end() if mark[0] == ";" else mark.start(), body
            at = closing(code, mark.start())
            if mark[0] == "{":
                body = body or mark.start()
                # In a constructor, braces may also initialise members.
                goes_on = re.compile(r"\s*(?:[,{]|catch\b)").match(code, at)
                if not goes_on and _function_name(_outline(code[start:body])):
                    return at, body
        return stop, body

    def _describe(
        self, start: int, end: int, body: int, scope: str, parent: Declaration | None
    ) -> Declaration:
        head, whole = self.code[start : body or end], self.code[start:end]
        outline = _outline(head)
        marks = set(re.findall(r"\w+", self.expanded(outline)))
        function = _function_name(outline)
        is_macro = not body and re.fullmatch(r"\s*(\w+)\s*(\(\))?\s*;?", outline)
        if is_macro or re.match(r"\s*(typedef\b|(static\s+)?const\b[^(]*\(\)\s*;)", outline):
            function = None
        names = {function} if function else _declared(whole)
        if "__global__" in marks:
            kind = Kind.OTHER if is_macro else Kind.KERNEL
        elif is_macro or re.match(r"using\s+namespace\b", outline):
            kind = Kind.OTHER
        elif function and ("constexpr" in marks or {"__host__", "__device__"} <= marks):
            kind = Kind.BOTH
        elif marks & {"__device__", "__constant__", "__shared__", "__managed__"}:
            kind = Kind.DEFINITION if "constexpr" in marks else Kind.DEVICE
        elif function:
            kind = Kind.FUNCTION
        elif marks & {"const", "constexpr", "typedef", "using", "namespace"} or re.match(
            r"\s*(template\s+)?(struct|class|union|enum)\b", outline
        ):
            kind = Kind.DEFINITION
        else:
            kind = Kind.VARIABLE
        return Declaration(start, end, kind, frozenset(names), bool(function), scope, parent)


def _balanced(code: str, directives: list[re.Match[str]]) -> str:
    """Blank ``#if 0``, and each ``#else`` that opens a bracket which the first branch opened."""
    starts: list[re.Match[str]] = []
    for directive in directives:
        if directive[1] in ("else", "elif", "endif") and starts:
            opener = starts.pop()
            branch = code[opener.end() : directive.start()]
            uneven = any(branch.count(left) != branch.count(right) for left, right in ("{}", "()"))
            if opener[2].strip() == "0" or (uneven and opener[1].startswith("el")):
                code = code[: opener.end()] + blank(branch) + code[directive.start() :]
        if directive[1].startswith(("if", "el")):
            starts.append(directive)
    return code


def _outline(code: str) -> str:
    """Empty the brackets, and drop attributes and template arguments."""
    code = re.sub(r"\boperator\b\s*(?:\(\s*\)|[^(]*)", "operator", code)
    pieces, at = [], 0
    while bracket := re.compile(r"[(\[{]").search(code, at):
        pieces += [code[at : bracket.end()], {"(": ")", "[": "]", "{": "}"}[bracket[0]]]
        at = closing(code, bracket.start())
    code = _ATTRIBUTE.sub(" ", "".join(pieces) + code[at:]).replace("<<", "+")
    while (shorter := re.sub(r"(?<=[\w\s])<[^<>;]*>", " ", code)) != code:
        code = shorter
    return code


def _function_name(outline: str) -> str | None:
    name = re.match(r"[^=(]*?(\w+)\s*\(", outline)
    return name[1] if name else None


def _declared(code: str) -> set[str]:
    """Return the names of the types, enumerators and variables that ``code`` declares."""
    outline = re.sub(r"=[^,;]*", "=", _outline(code))
    names = re.findall(r"(\w+)\s*(?:[=,;\[({]|:(?!:)|final\b)", outline)
    names += re.findall(r"\(\s*\*\s*(\w+)\s*\)", code)
    if re.search(r"\benum\b", outline):
        names += re.findall(r"[{,]\s*(\w+)", code)
    return set(names) - {"struct", "class", "union", "enum"}
