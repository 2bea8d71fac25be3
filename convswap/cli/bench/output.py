"""The bench commands' output: Markdown tables on standard output, and JSON and CSV files."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import typer

from convswap.cli.outputs import check_distinct
from convswap.support.files import write_text
from convswap.support.text import csv_text, json_text, milliseconds, printable

RESULTS_VERSION = 1
Row = dict[str, Any]
Column = Callable[[Row], str]

# An underscore inside a word, as in most model names, means nothing to Markdown.
_MARKUP = re.compile(r"[\\`*\[\]<|~&$]|(?<![^\W_])_|_(?![^\W_])")


def escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def shown(key: str, style: str = "{}", scale: float | None = None) -> Column:
    return lambda row: (
        "-" if row.get(key) is None else style.format(row[key] * scale if scale else row[key])
    )


def in_milliseconds(key: str) -> Column:
    return lambda row: milliseconds(row.get(key))


def figure(key: str) -> Column:
    """Three significant digits or more, with no exponent."""
    return lambda row: milliseconds(row[key] / 1000) if key in row else "-"


def ratio(key: str) -> Column:
    """A median ratio between its quartiles."""
    return lambda row: (
        f"{row[key]:.2f}x ({row[f'{key}_low']:.2f}-{row[f'{key}_high']:.2f})" if key in row else "-"
    )


def print_table(columns: Mapping[str, Column], rows: Sequence[Row], text_columns: int = 1) -> None:
    """The first `text_columns` are aligned left, and the figures after them right."""
    if not rows:
        return
    lines = [list(columns), *([column(row) for column in columns.values()] for row in rows)]
    lines = [[escaped(cell) for cell in line] for line in lines]
    widths = [max(3, *map(len, cells)) for cells in zip(*lines, strict=True)]
    lines.insert(1, ["-" * (w - 1) + "-:"[i >= text_columns] for i, w in enumerate(widths)])
    for line in lines:
        cells = (
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(line, widths, strict=True))
        )
        typer.echo(f"| {' | '.join(cells)} |")
    typer.echo()


def print_paragraph(text: str) -> None:
    typer.echo(escaped(text) + "\n")


def print_notes(notes: Iterable[str]) -> None:
    if lines := [f"- {escaped(note)}" for note in dict.fromkeys(notes)]:
        typer.echo("\n".join(lines) + "\n")


def reasons(rows: Iterable[Row], subject: Column, place: Column | None = None) -> list[str]:
    """Why cells are empty: one line for each subject and reason, with the places that share it."""
    places: dict[tuple[str, str], dict[str, None]] = {}
    for row in rows:
        if "reason" in row:
            places.setdefault((subject(row), row["reason"]), {})[place(row) if place else ""] = None
    return [
        f"{name} ({', '.join(where)}): {reason}" if place else f"{name}: {reason}"
        for (name, reason), where in places.items()
    ]


class Results:
    """Rows so far. The files are rewritten as rows arrive, so an interrupted sweep keeps them."""

    def __init__(
        self,
        command: str,
        device: str,
        threads: int | None,
        json_path: Path | None,
        csv_path: Path | None,
        peers: Sequence[str] = (),
    ) -> None:
        """Set the machine up as the options ask, and describe it."""
        check_distinct({"--json": json_path, "--csv": csv_path})

        import torch

        from convswap.cli.workload import use_machine
        from convswap.compiler.reporting import environment

        use_machine(device, threads)
        self.command = command
        self.json_path = json_path
        self.csv_path = csv_path
        self.environment = asdict(environment(torch.float32, torch.device(device)))
        del self.environment["dtype"]  # each row has its own
        for peer in peers:
            with contextlib.suppress(metadata.PackageNotFoundError):
                self.environment["versions"][peer] = metadata.version(peer)
        self.rows: list[Row] = []
        self.summary: Row = {}

    def add(self, rows: Iterable[Row]) -> None:
        self.rows += rows
        self._write(only_replaceable=True)

    def print_environment(self) -> None:
        hardware, threads = self.environment["hardware"], self.environment["threads"]
        versions = ", ".join(map(" ".join, self.environment["versions"].items()))
        print_paragraph(f"{hardware}; threads: {threads}; {versions}")

    def finish(self) -> None:
        """Write the files, and fail if a result of convswap's was wrong or nothing was timed."""
        self._write(only_replaceable=False)
        wrong = any(row.get("passed") is False and not row.get("peer") for row in self.rows)
        if wrong or not any("seconds" in row or "forward_seconds" in row for row in self.rows):
            raise typer.Exit(1)

    def _write(self, only_replaceable: bool) -> None:
        document = {"version": RESULTS_VERSION, "command": self.command}
        document |= {"environment": self.environment, **self.summary, "rows": self.rows}
        flat = [{key: _flat(value) for key, value in row.items()} for row in self.rows]
        for path, text in ((self.json_path, json_text(document)), (self.csv_path, csv_text(flat))):
            # A pipe cannot be rewritten, so it gets the final text alone.
            if path is not None and (not only_replaceable or path.is_file() or not path.exists()):
                write_text(path, text)


def _flat(value: object) -> object:
    return json.dumps(value) if isinstance(value, dict | list) else value
