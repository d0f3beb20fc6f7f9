"""The emulator's one exception."""


class EmulatorError(RuntimeError):
    """A kernel cannot be built for the CPU, or did something illegal while it ran there."""
