"""The cache stays within its limit, and never gives half an entry or a wrong one."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from convswap.support import cache

ENTRY = bytes(4000)  # one block on disk


@pytest.fixture(autouse=True)
def room_for_twenty(tmp_path, monkeypatch):
    monkeypatch.setenv("CONVSWAP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "MOST_BYTES", 20 * 4096)


def paths():
    return [path for section in cache.SECTIONS for path in cache.entries(section)]


def age(seconds):
    for path in paths():
        os.utime(path, (0, path.stat().st_mtime - seconds))


def test_the_entries_used_longest_ago_make_room():
    cache.write("timings", "in use", ENTRY)
    for number in range(50):
        cache.write(cache.SECTIONS[number % 2], str(number), ENTRY)
        age(10)
        assert cache.read("timings", "in use") == ENTRY and len(paths()) <= 20
    kept = [n for n in range(50) if cache.read(cache.SECTIONS[n % 2], str(n))]
    assert len(kept) >= 17 and kept == list(range(50 - len(kept), 50))


def test_a_killed_runs_file_goes_and_other_files_stay(tmp_path):
    (folder := tmp_path / "kernels").mkdir()
    (folder / "tmpkilled.partial").touch()
    age(7200)
    (folder / "tmpwriting.partial").touch()
    (folder / "notes.txt").write_bytes(ENTRY * 30)
    cache.write("timings", "key", ENTRY)
    assert {path.name for path in folder.iterdir()} == {"tmpwriting.partial", "notes.txt"}
    assert cache.read("timings", "key") == ENTRY


def test_a_full_disk_leaves_no_partial_entry(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    cache.write("kernels", "key", b"payload")
    assert cache.read("kernels", "key") is None
    assert not list((tmp_path / "kernels").iterdir())


def test_concurrent_and_killed_writers_never_show_half_an_entry(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 2**30)
    payloads = [bytes([number]) * 200_000 for number in range(4)]
    cache.write("kernels", "key", payloads[0])
    (tmp_path / "kernels" / "killed.partial").write_bytes(b"half")

    def write_and_read(payload):
        cache.write("kernels", "key", payload)
        return cache.read("kernels", "key")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, payloads * 20)) <= set(payloads)


def test_an_entry_under_another_key_is_refused(tmp_path):
    cache.write("kernels", "a", b"first")
    cache.write("kernels", "b", b"other")
    first, second = (tmp_path / "kernels").iterdir()
    second.write_bytes(first.read_bytes())
    assert [cache.read("kernels", key) for key in "ab"].count(None) == 1
