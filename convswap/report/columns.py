"""Columns and hanging paragraphs for a terminal. Text moves to another line; none is cut off."""

from __future__ import annotations

import textwrap
from collections.abc import Collection, Iterator, Sequence

from rich.cells import cell_len
from rich.text import Text

from convswap.report.text import Fact, console, printable

Row = Sequence[str]
_LABEL_WIDTH = 11


def column_widths(rows: Sequence[Row]) -> list[int]:
    columns = zip(*rows, strict=True)
    return [max(cell_len(printable(cell)) for cell in column) for column in columns]


def table(rows: Sequence[Row], right: Collection[int], width: int) -> Iterator[Text]:
    """The first row is the header. A first cell that leaves no room gets a line to itself."""
    widths = column_widths(rows)
    room = width - sum(widths[1:]) - (len(widths) - 1)
    firsts = [cell_len(printable(row[0])) for row in rows]
    widths[0] = max([firsts[0], *(first for first in firsts if first <= room)])
    gap = 2 if room - widths[0] >= len(widths) - 1 else 1
    for number, row in enumerate(rows):
        cells = [printable(cell) for cell in row]
        if cell_len(cells[0]) > widths[0]:
            yield Text(cells[0])
            cells[0] = ""
        for index, cell in enumerate(cells):
            filler = " " * (widths[index] - cell_len(cell))
            cells[index] = filler + cell if index in right else cell + filler
        yield Text((" " * gap).join(cells).rstrip(), "bold" if number == 0 else "")


def paragraph(start: str, text: str, width: int) -> list[str]:
    """`text` after `start`, with later lines indented as far."""
    start = printable(start)
    lines = textwrap.wrap(
        printable(text),
        max(width, len(start) + 20),
        initial_indent=start,
        subsequent_indent=" " * len(start),
        break_on_hyphens=False,
        break_long_words=False,  # a path or a name stays in one piece, to be copied
    )
    return lines or [start.rstrip()]


def label_column(facts: Sequence[Fact]) -> int:
    return max([_LABEL_WIDTH, *(len(fact.label) + 2 for fact in facts)])


def labelled(facts: Sequence[Fact], width: int, column: int = 0) -> Iterator[Text]:
    """`column` lines these facts up with others."""
    column = max(column, label_column(facts))
    for fact in facts:
        for line in paragraph(fact.label.ljust(column), fact.text, width):
            text = Text(line, "yellow" if fact.alarming else "" if fact.label else "dim")
            text.stylize("bold", 0, column)
            yield text


def print_facts(facts: Sequence[Fact]) -> None:
    screen = console()
    for line in labelled(facts, screen.width):
        screen.print(line, soft_wrap=True)
