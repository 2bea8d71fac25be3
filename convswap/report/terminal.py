"""The report for a terminal or a pipe. The outcome comes last, where the eye lands."""

from __future__ import annotations

import itertools
import shutil
import string
from collections.abc import Iterable, Iterator, Sequence

from rich.text import Text

from convswap.compress.analysis.summary import PruningSummary
from convswap.report import facts
from convswap.report.columns import column_widths, labelled, paragraph, table
from convswap.report.data import LayerRow, ReportData
from convswap.report.pruning_facts import SEARCH_HEADER, pruning_facts, search_rows
from convswap.report.text import Fact, console, counted, milliseconds
from convswap.support.suggest import some_of

_LAYER_HEADER = ("layer", "shape", "zeros", "choice", "ms", "runner-up", "why")
_LAYER_NUMBERS = (2, 4)
_REASONS_SHOWN = 3  # per implementation; the JSON and the page have them all


def print_report(report: ReportData) -> None:
    _print(_report_sections(report, console().width))


def print_pruning(summary: PruningSummary, notes: Sequence[str]) -> None:
    width = console().width
    rows = [(each.name, f"{each.weights:,}", f"{each.sparsity:.0%}") for each in summary.layers]
    kept: dict[str, list[str]] = {}
    for layer in summary.layers:
        if layer.note:
            kept.setdefault(layer.note, []).append(layer.name)
    sections = [
        table([("layer", "weights", "zeros"), *rows], (1, 2), width),
        _by_reason("Not pruned", kept, width),
        _search(summary, width),
        labelled([*(Fact("Note", note) for note in notes), *pruning_facts(summary)], width),
    ]
    _print(sections)


def render_text(report: ReportData, width: int | None = None) -> str:
    sections = _report_sections(report, width or shutil.get_terminal_size((100, 24)).columns)
    return _joined(sections).plain


def _print(sections: Iterable[Iterable[Text]]) -> None:
    console().print(_joined(sections), soft_wrap=True)


def _joined(sections: Iterable[Iterable[Text]]) -> Text:
    blocks = [Text("\n").join(section) for section in sections]
    return Text("\n\n").join(block for block in blocks if block)


def _report_sections(report: ReportData, width: int) -> Iterator[Iterable[Text]]:
    yield labelled(facts.setting(report), width)
    yield _layers(report.layers, width)
    yield _not_timed(report.layers, width)
    yield _by_reason("Left as written", facts.left_alone(report), width)
    if report.pruning is not None:
        yield _search(report.pruning, width)
    yield labelled(facts.findings(report), width)
    if report.timing is not None:
        yield table([facts.TIMING_HEADER, *facts.timing_rows(report)], (1, 2, 3), width)
    yield labelled(facts.speed(report), width)


def _layers(layers: Sequence[LayerRow], width: int) -> Iterator[Text]:
    if not layers:
        return
    rows = [_LAYER_HEADER, *map(_layer_cells, layers)]
    if sum(column_widths(rows)) + 2 * (len(_LAYER_HEADER) - 1) <= width:
        yield from table(rows, _LAYER_NUMBERS, width)
        return
    reasons = dict.fromkeys(layer.reason for layer in layers)
    marks = dict(zip(reasons, _footnote_marks(), strict=False))
    marked = [(*row[:-1], marks[row[-1]]) for row in rows[1:]]
    yield from table([(*_LAYER_HEADER[:-1], "*"), *marked], _LAYER_NUMBERS, width)
    for reason, mark in marks.items():
        yield from map(Text, paragraph(f"  * {mark}: ", reason, width))


def _footnote_marks() -> Iterator[str]:
    """Letters, since a number would run into the times beside it."""
    for length in itertools.count(1):
        yield from map("".join, itertools.product(string.ascii_lowercase, repeat=length))


def _layer_cells(layer: LayerRow) -> tuple[str, ...]:
    other = layer.runner_up
    return (
        layer.name,
        facts.layer_shape(layer),
        f"{layer.sparsity:.0%}",
        layer.implementation,
        milliseconds(layer.seconds),
        f"{other.implementation} {milliseconds(other.seconds)}" if other else "-",
        layer.reason,
    )


def _not_timed(layers: Sequence[LayerRow], width: int) -> Iterator[Text]:
    reasons: dict[str, list[str]] = {}
    for (name, reason), count in facts.not_timed(layers).items():
        reasons.setdefault(name, []).append(f"{reason} ({counted(count, 'layer')})")
    if reasons:
        yield Text("Not timed", "bold")
    column = max(map(len, reasons), default=0)
    for name, texts in reasons.items():
        hidden = texts[_REASONS_SHOWN:]
        shown = texts[:_REASONS_SHOWN] + [counted(len(hidden), "other reason")] * bool(hidden)
        yield from map(Text, paragraph(f"  {name:<{column}}  ", "; ".join(shown), width))


def _by_reason(title: str, names_by_reason: dict[str, list[str]], width: int) -> Iterator[Text]:
    if names_by_reason:
        yield Text(title, "bold")
    for reason, names in names_by_reason.items():
        yield from map(Text, paragraph("  - ", f"{some_of(names)}: {reason}", width))


def _search(summary: PruningSummary, width: int) -> Iterator[Text]:
    if summary.search is not None:
        yield Text("Speed against accuracy, as searched", "bold")
        yield from table([SEARCH_HEADER, *search_rows(summary.search)], range(4), width)
