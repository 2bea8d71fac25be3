"""Numbers as text, and users' text made safe for terminals and spreadsheets."""

import csv
import io
import json
import math
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from fnmatch import fnmatchcase
from typing import IO, NamedTuple

from rich.console import Console

from convswap.support.codec import encode

_FORMULA_STARTS = ("=", "+", "-", "@")
# A pipe has no width, and whoever reads from it wants each row on one line.
_PIPE_WIDTH = 200


class Fact(NamedTuple):
    """One labelled statement of a report."""

    label: str
    text: str
    alarming: bool = False


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def console(file: IO[str] | None = None, width: int | None = None) -> Console:
    """A console that prints strings as they are: no markup, emoji codes or highlighting."""
    if width is None and not (file or sys.stdout).isatty() and "COLUMNS" not in os.environ:
        width = _PIPE_WIDTH
    return Console(file=file, width=width, markup=False, emoji=False, highlight=False)


def milliseconds(seconds: float | None) -> str:
    """Three significant digits, with no unit and no exponent."""
    if seconds is None or not math.isfinite(seconds * 1000):
        return "-"
    value = seconds * 1000
    return f"{value:.{sum(abs(value) < limit for limit in (99.95, 9.995, 0.9995))}f}"


def percentage(share: float) -> str:
    return f"{share:.0%}" if math.isfinite(share) else "-"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def dimensions(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def json_text(value: object) -> str:
    return json.dumps(encode(value), indent=2, allow_nan=False) + "\n"


def csv_text(rows: Iterable[Mapping[str, object]]) -> str:
    """A header with every key that occurs, then the rows. No cell reads as a formula."""
    rows = list(rows)
    output = io.StringIO()
    writer = csv.DictWriter(output, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows({key: _csv_cell(value) for key, value in row.items()} for row in rows)
    return output.getvalue()


def _csv_cell(value: object) -> object:
    if value is None or isinstance(value, int | float):
        return value
    text = printable(str(value))
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def after(layers: Iterable[str]) -> str:
    """A place in a model, by the last of the layers before it that has a name."""
    names = [name for name in layers if name]
    return f"after {names[-1]}" if names else "before the first convolution"


# Set while a command runs, whose user knows the options by their flags.
IN_COMMAND = ContextVar("in_command", default=False)
_FLAGS = {"eval_data": "eval"}


def option(keyword: str, value: str = "") -> str:
    """As the reader of a message would type it."""
    if IN_COMMAND.get():
        return f"--{_FLAGS.get(keyword, keyword).replace('_', '-')} {value}".rstrip()
    return f'{keyword}="{value}"' if value else f"{keyword}="


def names_layer(pattern: str, layer_name: str) -> bool:
    """A pattern names a layer, or a module that contains it."""
    if layer_name == pattern:
        return True
    return fnmatchcase(layer_name, pattern) or fnmatchcase(layer_name, f"{pattern}.*")
