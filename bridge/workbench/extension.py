"""The hooks that `%load_ext bridge` calls. They keep IPython out of `import bridge`."""

from typing import Any


def load_ipython_extension(shell: Any) -> None:
    """Add `%%cuda` and its companions to an IPython shell."""
    from bridge.workbench import magics

    magics.load(shell)


def unload_ipython_extension(shell: Any) -> None:
    """Undo `load_ipython_extension`."""
    from bridge.workbench import magics

    magics.unload(shell)
