"""`convswap cache`."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from convswap.report.columns import print_facts
from convswap.report.text import Fact, counted
from convswap.support.cache import SECTIONS, cache_folder
from convswap.support.errors import InputError

# CONVSWAP_CACHE_DIR may point at a folder with other things in it, and those must survive.
_OWN_FILE = re.compile(r"[0-9a-f]{64}|tmp\w+\.partial")

Clear = Annotated[
    bool, typer.Option("--clear", help="Delete every entry. The next run measures afresh.")
]


def cache(clear: Clear = False) -> None:
    """Show the cache of timings and compiled kernels, or clear it."""
    facts = [Fact("folder", str(cache_folder()))]
    for section in SECTIONS:
        sizes = _entries(cache_folder() / section)
        if clear:
            _delete(list(sizes))
        summary = f"{counted(len(sizes), 'file')}, {decimal(sum(sizes.values()))}"
        facts.append(Fact(section, f"deleted {summary}" if clear else summary))
    print_facts(facts)


def _entries(folder: Path) -> dict[Path, int]:
    sizes = {}
    for path in folder.glob("*"):
        if _OWN_FILE.fullmatch(path.name):
            with contextlib.suppress(OSError):  # another run may have just replaced it
                sizes[path] = path.stat().st_size
    return sizes


def _delete(paths: list[Path]) -> None:
    for path in paths:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"cannot delete {path}: {error.strerror}") from error
