"""What a killed writer leaves is cleared away, and nothing else."""

import os
import subprocess
import sys

from convswap.support.files import atomic_path, write_text

KILLED = """
import os, sys
from convswap.support.files import atomic_path
with atomic_path(sys.argv[1]) as partial:
    partial.write_text("half")
    os._exit(9)
"""


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_a_later_write_deletes_what_a_killed_one_left(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path / "model.bin"]).returncode == 9
    (left,) = names(tmp_path)
    os.utime(tmp_path / left, (0, 0))
    write_text(tmp_path / "report.json", "{}")
    assert names(tmp_path) == {"report.json"}


def test_a_write_in_progress_is_left_alone(tmp_path):
    with atomic_path(tmp_path / "first") as partial:
        partial.write_text("slow")
        write_text(tmp_path / "second", "quick")
    assert (tmp_path / "first").read_text() == "slow"


def test_a_partial_file_goes_only_once_it_is_old(tmp_path):
    recent = {".partial-0123456789ab.bin"}
    users = {".partial-results.csv", ".partial-0123456789ab.bin.backup"}
    abandoned = {".partial-ba9876543210", ".partial-ba9876543210.bin"}
    for name in recent | users | abandoned:
        (tmp_path / name).touch()
    for name in users | abandoned:
        os.utime(tmp_path / name, (0, 0))
    write_text(tmp_path / "new", "")
    assert names(tmp_path) == recent | users | {"new"}
