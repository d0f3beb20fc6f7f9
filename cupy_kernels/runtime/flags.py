"""Takes nvcc's command line, and gives NVRTC the part that means something to it."""

import os
import re
from collections.abc import Sequence

# nvcc takes the value of these as the next word too.
_WITH_VALUE = re.compile(
    r"-[IDUlLtox]|-X(?:ptxas|compiler|linker|cudafe|fatbin)|-(?:arch|code|gencode|ccbin|std|isystem"
    r"|maxrregcount)|--(?:(?:ptxas|compiler|linker)-options|threads|generate-code|gpu-architecture"
    r"|gpu-code|std|maxrregcount|include-path|define-macro|optimize|diag-suppress)"
)
# NVRTC always optimises, links nothing and has no host side. The card decides the architecture.
_IGNORED = re.compile(
    r"|-O\w*|--optimize=.*|-[gcv]|-[lL](?!ineinfo$).*|-[tox]=.*|--threads=.*|-W(?!no-deprecated-gpu).*"
    r"|-f(?:PIC|openmp|fast-math)|-shared|-X(?:compiler|linker|cudafe|fatbin)=.*|-ccbin=.*"
    r"|--(?:compiler|linker)-options=.*|--?(?:expt-)?(?:relaxed-constexpr|extended-lambda)"
    r"|--?(?:gencode|generate-code|code|gpu-code|default-stream|cudart)=.*"
    r"|--?(?:arch|gpu-architecture)=.*|--?allow-unsupported-compiler"
    r"|--?forward-unknown-\S*|--?res(?:ource)?-usage|--keep|--verbose"
)


def wants_line_information() -> bool:
    """Tell whether every kernel is to carry the lines of its source, for Nsight Compute."""
    return os.environ.get("CUPY_KERNELS_LINEINFO", "0") not in ("", "0")


def joined(options: Sequence[str]) -> tuple[str, ...]:
    """Return ``options`` with each flag and its value as one word."""
    words = []
    remaining = iter(options)
    for option in remaining:
        flag, space, value = option.strip().partition(" ")
        if _WITH_VALUE.fullmatch(flag):
            joint = "" if re.fullmatch("-[IDUlL]", flag) else "="
            option = flag + joint + (value.strip() if space else next(remaining, ""))
        words.append(re.sub("^-isystem=", "-I", option))
    return tuple(words)


def specific_targets(options: Sequence[str]) -> list[str]:
    """Return the architectures with features of their own that are asked for, such as ``90a``."""
    flags = [
        each for each in joined(options) if re.match(r"--?(?:arch|gpu-|gen\S*code|code)", each)
    ]
    return re.findall(r"(?:sm|compute)_(\d+[af])\b", " ".join(flags))


def for_nvrtc(options: Sequence[str]) -> tuple[str, ...]:
    """Return ``options`` as NVRTC spells them. What is unknown stays, for NVRTC to name."""
    kept = [option for option in joined(options) if not _IGNORED.fullmatch(option)]
    kept += [f"-arch=sm_{target}" for target in specific_targets(options)[:1]]
    return tuple(re.sub("^-Xptxas=", "--ptxas-options=", option) for option in kept)
