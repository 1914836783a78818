"""Keeps compiled kernels and the autotuner's choices on disk."""

import hashlib
import os
import sqlite3
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import diskcache
import platformdirs
from diskcache.core import MODE_PICKLE

_MOST_BYTES = 1 << 30
_DISK_TROUBLE = OSError, ValueError, sqlite3.Error, zlib.error, diskcache.Timeout
"""A damaged entry, or a disk that is full or read-only, only costs time."""


class _OnlyJson(diskcache.JSONDisk):
    def fetch(self, mode: int, filename: str, value: Any, read: bool) -> Any:
        if mode == MODE_PICKLE:  # Whoever can write to a shared folder could run code.
            raise ValueError("the entry is a pickle")
        return super().fetch(mode, filename, value, read)


def cache_folder() -> str:
    """HLOCHECK_CACHE names it; an empty value turns the cache off."""
    return os.environ.get("HLOCHECK_CACHE", platformdirs.user_cache_dir("hlocheck", False))


def cached(identity: object, compute: Callable[[], Any], is_enabled: bool) -> Any:
    """`compute` gives JSON. `identity` holds the version of its format, and all that decides it."""
    if not (is_enabled and cache_folder()):
        return compute()
    key = hashlib.sha256(repr(identity).encode()).hexdigest()
    settings: dict[str, Any] = {"timeout": 5, "disk": _OnlyJson, "size_limit": _MOST_BYTES}
    with suppress(KeyError, *_DISK_TROUBLE), diskcache.Cache(cache_folder(), **settings) as disk:
        return disk[key]
    value = compute()
    with suppress(*_DISK_TROUBLE), diskcache.Cache(cache_folder(), **settings) as disk:
        disk.set(key, value)
    return value
