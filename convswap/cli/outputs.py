"""The files that a command writes beside what it prints."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from rich.filesize import decimal

from convswap.support.errors import InputError
from convswap.support.files import write_text
from convswap.support.text import Fact, console, json_text, printable

if TYPE_CHECKING:
    from convswap.report.public import Report


def check_distinct(paths: Mapping[str, Path | None]) -> None:
    """No output may overwrite an input or another output. The keys are the options' names."""
    claimed: dict[Path, str] = {}
    for flag, path in paths.items():
        if path is None or (path.exists() and not path.is_file()):
            continue
        earlier = claimed.setdefault(path.resolve(), flag)
        if earlier != flag:
            raise InputError(f"{earlier} and {flag} name the same file, {path}")


def write_reports(report: Report, json: Path | None, html: Path | None, csv: Path | None) -> None:
    forms = [
        (json, lambda: json_text(report.to_dict())),
        (html, report.to_html),
        (csv, report.to_csv),
    ]
    for path, render in forms:
        if path is not None:
            write_text(path, render())
            announce(path)


def file_facts(path: Path) -> list[Fact]:
    """Nothing for a pipe or a device, which has no size."""
    return [Fact("File", f"{path}, {decimal(path.stat().st_size)}")] if path.is_file() else []


def announce(path: Path, note: str = "") -> None:
    text = f"Wrote {path}: {note}" if note else f"Wrote {path}"
    console(sys.stderr).print(printable(text), soft_wrap=True)
