"""`convswap cache`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from convswap.report.columns import print_facts
from convswap.report.text import Fact, counted
from convswap.support.cache import MOST_BYTES, SECTIONS, cache_folder, entries
from convswap.support.errors import InputError

Clear = Annotated[
    bool, typer.Option("--clear", help="Delete every entry. The next run measures afresh.")
]


def cache(clear: Clear = False) -> None:
    """Show the cache of timings and compiled kernels, or clear it."""
    facts = [Fact("folder", str(cache_folder())), Fact("limit", decimal(MOST_BYTES))]
    for section in SECTIONS:
        sizes = {path: stat.st_size for path, stat in entries(section).items()}
        if clear:
            _delete(list(sizes))
        summary = f"{counted(len(sizes), 'file')}, {decimal(sum(sizes.values()))}"
        facts.append(Fact(section, f"deleted {summary}" if clear else summary))
    print_facts(facts)


def _delete(paths: list[Path]) -> None:
    for path in paths:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"cannot delete {path}: {error.strerror}") from error
