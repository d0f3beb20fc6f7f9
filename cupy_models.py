"""The ``models`` package, for a project whose own ``models`` folder shadows it.

Write ``import cupy_models as models``.
"""

import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from models import *  # noqa: F403


def _replace_this_module() -> None:
    ours = Path(__file__).resolve().with_name("models") / "__init__.py"
    found = importlib.util.find_spec("models")
    if found and found.origin and Path(found.origin).resolve() == ours:
        # Nothing shadows it. Loading it a second time would give two of each class.
        importlib.import_module("models")
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] == "models":
                sys.modules[__name__ + name.removeprefix("models")] = module
        return
    spec = importlib.util.spec_from_file_location(__name__, ours)
    assert spec and spec.loader
    sys.modules[__name__] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[__name__])


_replace_this_module()
