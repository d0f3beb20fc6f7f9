"""The file in which measured choices are remembered.

It is JSON: `{"version": 1, "winners": {key: {"config": ..., "microseconds": ..., ...}}}`.
"""

from __future__ import annotations

import json
import warnings
from pathlib import Path
from typing import Any

from cupy_kernels.runtime.cache import cache_dir, write_atomically

VERSION = 1
_LOCK_SECONDS = 10


def winners_path() -> Path:
    """The version is in the name too, so that two releases never overwrite each other's file."""
    return cache_dir() / f"tuning-v{VERSION}.json"


def recall(key: str) -> dict[str, Any] | None:
    """Return what was remembered under `key`, if anything."""
    try:
        return _read().get(key)
    except (OSError, ValueError) as error:
        warnings.warn(f"ignoring the damaged tuning file {winners_path()}: {error}", stacklevel=3)
        return None


def remember(key: str, winner: dict[str, Any]) -> None:
    """Add a winner, keeping those that other processes have added meanwhile."""
    from filelock import FileLock

    path = winners_path()
    try:
        with FileLock(path.with_suffix(".lock"), timeout=_LOCK_SECONDS):
            try:
                winners = _read()
            except ValueError:
                winners = {}  # `recall` has warned about it.
            contents = {"version": VERSION, "winners": winners | {key: winner}}
            write_atomically(path, json.dumps(contents, indent=1).encode())
    except OSError as error:
        warnings.warn(f"could not remember the winner in {path}: {error}", stacklevel=3)


def _read() -> dict[str, dict[str, Any]]:
    try:
        contents = json.loads(winners_path().read_bytes())
    except FileNotFoundError:
        return {}
    if not isinstance(contents, dict) or contents.get("version") != VERSION:
        raise ValueError(f"it is not in format version {VERSION}")
    winners = contents.get("winners")
    if not isinstance(winners, dict) or not all(map(_is_winner, winners.values())):
        raise ValueError("its entries are malformed")
    return winners


def _is_winner(entry: Any) -> bool:
    return (
        isinstance(entry, dict)
        and isinstance(entry.get("config"), dict)
        and isinstance(entry.get("microseconds"), float)
    )
