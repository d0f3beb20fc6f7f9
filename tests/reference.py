"""Write docs/reference.md from the docstrings of the public names: ``make reference``."""

import functools
import inspect
import re
import textwrap
from pathlib import Path

import bridge
import cupy_kernels
import models

PAGE = Path(__file__).resolve().parent.parent / "docs" / "reference.md"
MODULES = (models, models.functional, bridge, cupy_kernels)
PACKAGES = {"models", "bridge", "cupy_kernels"}
WIDTH = 100
PROPERTIES = (property, functools.cached_property)

# For torch or for a flow to call, not for people.
PROTOCOL = {"advance", "awaits_batch", "check_input", "extra_repr", "kept_features", "kept_index"}

HEAD = """# Reference

Every public name, with its docstring. `make reference` writes this page."""


def public_names(module):
    return [name for name in module.__all__ if not inspect.ismodule(getattr(module, name))]


def parameters(function, skip=0):
    """Without annotations, whose text depends on the versions of Python and torch."""
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(inspect.Signature(bare[skip:]))


def docstring(thing, name):
    if not (text := inspect.getdoc(thing)):
        raise ValueError(f"{name} has no docstring")
    return re.sub(r":(?:class|func|meth):", "", text).replace("``", "`")


def markdown(text):
    """Turn the sections of a docstring into lists, and its indented formulas into code."""
    blocks = []
    for block in text.split("\n\n"):
        title, _, body = block.partition("\n")
        if title == "Args:":
            entry = re.compile(r"^(\w[\w, ]*):", re.MULTILINE)
            block = entry.sub(r"- `\1`:", textwrap.dedent(body)).replace("\n    ", "\n  ")
        elif title == "Returns:":
            block = f"Returns: {textwrap.dedent(body)}"
        elif block.startswith("    "):
            block = f"```text\n{textwrap.dedent(block)}\n```"
        blocks.append(re.sub(r"::$", ":", block))
    return "\n\n".join(blocks)


def members(cls):
    """The methods and properties that our classes give `cls`, as lines of a list."""
    ours = [base for base in cls.__mro__ if base.__module__.split(".")[0] in PACKAGES]
    for name in dict.fromkeys(name for base in ours for name in vars(base)):
        member = inspect.getattr_static(cls, name)
        if name.startswith("_") or name in PROTOCOL:
            continue
        if inspect.isfunction(member) or isinstance(member, PROPERTIES):
            call = parameters(member, skip=1) if inspect.isfunction(member) else ""
            summary = docstring(member, f"{cls.__name__}.{name}").partition("\n\n")[0]
            yield f"- `.{name}{call}`: {' '.join(summary.split())}"


def entry(module, name):
    thing, title = getattr(module, name), f"{module.__name__}.{name}"
    yield f"### `{title}`"
    if not (inspect.isclass(thing) and issubclass(thing, Exception)):
        lines = textwrap.wrap(name + parameters(thing), WIDTH, subsequent_indent="    ")
        yield "\n".join(["```text", *lines, "```"])
    yield markdown(docstring(thing, title))
    if inspect.isclass(thing) and (listed := list(members(thing))):
        yield "Members:"
        yield "\n".join(listed)


def render():
    blocks = [HEAD]
    for module in MODULES:
        blocks += [f"## `{module.__name__}`", markdown(docstring(module, module.__name__))]
        names = public_names(module)
        anchor = module.__name__.replace(".", "")
        blocks.append(",\n".join(f"[`{name}`](#{anchor}{name.lower()})" for name in names))
        for name in names:
            blocks += entry(module, name)
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
