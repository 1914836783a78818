"""Keeps compiled kernels and the autotuner's choices on disk."""

import hashlib
import json
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import diskcache
import platformdirs
from diskcache.core import MODE_PICKLE

_MOST_BYTES = 1 << 30
_PASSING_TROUBLE = ("BUSY", "LOCKED", "FULL", "READONLY", "CANTOPEN", "IOERR", "PERM", "NOMEM")
"""These errors of SQLite's do not mean that the database is damaged."""


class _OnlyJson(diskcache.JSONDisk):
    def fetch(self, mode: int, filename: str, value: Any, read: bool) -> Any:
        if mode == MODE_PICKLE:  # Whoever can write to a shared folder could run code.
            raise ValueError("the entry is a pickle")
        return super().fetch(mode, filename, value, read)


def cache_folder() -> str:
    """HLOCHECK_CACHE names it; an empty value turns the cache off."""
    return os.environ.get("HLOCHECK_CACHE", platformdirs.user_cache_dir("hlocheck", False))


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _is_damage(error: Exception) -> bool:
    name = getattr(error, "sqlite_errorname", "").removeprefix("SQLITE_")
    return not (isinstance(error, OSError | diskcache.Timeout) or name.startswith(_PASSING_TROUBLE))


def _opened() -> diskcache.Cache:
    return diskcache.Cache(cache_folder(), timeout=5, disk=_OnlyJson, size_limit=_MOST_BYTES)


def _store(key: str, entry: list[str]) -> None:
    """A damaged database is started afresh. Only the files that diskcache names are removed."""
    try:
        with _opened() as disk:
            disk.set(key, entry)
    except Exception as error:
        if not _is_damage(error):
            raise
        warnings.warn(f"the cache in {cache_folder()} was damaged, and is emptied", stacklevel=1)
        hex_digit = "[0-9a-f]"
        values = f"{hex_digit * 2}/{hex_digit * 2}/{hex_digit * 28}.val"
        for pattern in ("cache.db", "cache.db-wal", "cache.db-shm", values):
            for path in Path(cache_folder()).glob(pattern):
                path.unlink(missing_ok=True)
        with _opened() as disk:
            disk.set(key, entry)


def cached(identity: object, compute: Callable[[], Any], is_enabled: bool) -> Any:
    """`compute` gives JSON. `identity` holds the version of its format, and all that decides it.

    An entry carries a digest of its key and its value, and is computed again if that is wrong.
    """
    if not (is_enabled and cache_folder()):
        return compute()
    key = _digest(identity)
    with suppress(Exception), _opened() as disk:  # Damage can raise almost anything.
        digest, text = cast(list[str], disk[key])
        if digest == _digest(key, text):
            return json.loads(text)
    value = compute()
    text = json.dumps(value)
    try:
        _store(key, [_digest(key, text), text])
    except Exception as error:
        warnings.warn(f"nothing can be cached in {cache_folder()}: {error}", stacklevel=1)
    return value
