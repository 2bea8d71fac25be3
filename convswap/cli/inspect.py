"""`convswap inspect`."""

from __future__ import annotations

from json import loads
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from convswap.cli import options
from convswap.cli.outputs import check_distinct, file_facts, write_reports
from convswap.report.text import Fact
from convswap.support.errors import InputError

if TYPE_CHECKING:
    from convswap.report.public import Report

Saved = Annotated[
    Path,
    typer.Argument(metavar="PATH", help="A file from optimize -o, convswap.save or --json."),
]


def inspect(
    path: Saved,
    layers: options.Layers = False,
    json: options.JsonPath = None,
    html: options.HtmlPath = None,
    csv: options.CsvPath = None,
) -> None:
    """Print the report of a saved model."""
    check_distinct({"PATH": path, "--json": json, "--html": html, "--csv": csv})
    report, file = _read(path)

    from convswap.report.terminal import print_report

    try:
        print_report(report, layers, file)
    finally:
        write_reports(report, json, html, csv)


def _read(path: Path) -> tuple[Report, list[Fact]]:
    from convswap.report.public import Report

    try:
        with path.open("rb") as file:
            start = file.read(8)
            # A saved model starts with a length, whose upper bytes are zero; text has no zeros.
            text = start + file.read() if b"{" in start and b"\0" not in start else None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if text is None:
        from convswap.saving import read_report

        return read_report(path), file_facts(path)
    try:
        return Report.from_dict(loads(text)), []
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a report from convswap optimize: {error}") from error
