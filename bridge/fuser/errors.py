"""Why a module, or one operation of it, stays in torch."""

from collections.abc import Sequence


class FusionError(RuntimeError):
    """Raised under ``strict=True`` when something other than a conv, view or dropout is unfused."""


class CaptureError(Exception):
    """No graph can stand for this call, so it runs as it is written.

    If the traced code `raised`, the input may be bad, and torch should have its say first.
    """

    def __init__(self, reason: str, raised: bool = False) -> None:
        super().__init__(reason)
        self.raised = raised


class UnsupportedError(Exception):
    """This operation, with these arguments, has no kernel; it runs in torch."""


def refuse(unfused: Sequence[str]) -> FusionError:
    """The error of ``strict=True``."""
    lines = "".join(f"\n  {line}" for line in unfused)
    return FusionError(f"strict=True, but this stays in torch:{lines}")
