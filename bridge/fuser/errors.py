"""Why a module, or one operation of it, stays in torch."""


class FusionError(RuntimeError):
    """Raised under ``strict=True`` when something other than a conv, view or dropout is unfused."""


class UntraceableError(Exception):
    """A graph cannot stand for this ``forward``; its children are fused one by one instead."""


class UnsupportedError(Exception):
    """This operation, with these arguments, has no kernel; it runs in torch."""
