"""A damaged cache costs time, and never gives a wrong value."""

import diskcache
import pytest

from hlocheck.gpu.codegen.cache import cached


def test_an_entry_that_was_changed_or_swapped_is_computed_again(tmp_path, monkeypatch):
    monkeypatch.setenv("HLOCHECK_CACHE", str(tmp_path))
    assert [cached(x, lambda x=x: x, True) for x in ("add", "sub")] == ["add", "sub"]
    with diskcache.Cache(tmp_path, disk=diskcache.JSONDisk) as disk:
        first, second = disk
        disk[first], disk[second] = disk[second], [disk[second][0], '"mul"']
    assert [cached(x, lambda x=x: x, True) for x in ("add", "sub")] == ["add", "sub"]
    assert cached("add", pytest.fail, True) == "add"


def test_a_damaged_database_is_replaced_and_other_files_stay(tmp_path, monkeypatch):
    monkeypatch.setenv("HLOCHECK_CACHE", str(tmp_path))
    cached("a", lambda: 1, True)
    (tmp_path / "notes").write_text("mine")
    (database := tmp_path / "cache.db").write_bytes(database.read_bytes()[:5000])
    with pytest.warns(UserWarning, match="was damaged"):
        assert cached("a", lambda: 1, True) == 1
    assert cached("a", pytest.fail, True) == 1 and (tmp_path / "notes").exists()


def test_a_cache_that_cannot_be_written_says_so(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HLOCHECK_CACHE", str(tmp_path / "file"))
    with pytest.warns(UserWarning, match="nothing can be cached"):
        assert cached("a", lambda: 1, True) == 1
