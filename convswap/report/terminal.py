"""The report for a terminal or a pipe: one screen with the verdict first, or every detail."""

import itertools
import shutil
import string
import textwrap
from collections.abc import Collection, Iterable, Iterator, Sequence

from rich.cells import cell_len
from rich.text import Text

from convswap.report import facts, lossy_facts, verdict
from convswap.report.data import LayerRow, ReportData
from convswap.report.steps import PruningSummary, pruning_step
from convswap.support.errors import some_of
from convswap.support.text import (
    IN_COMMAND,
    Fact,
    console,
    counted,
    milliseconds,
    percentage,
    printable,
)

MOST_LINES = 30
_LAYER_HEADER = ("layer", "shape", "zeros", "choice", "ms", "runner-up", "why")
_LAYER_NUMBERS = (2, 4)
_REASONS_SHOWN = 3  # per implementation; the JSON and the page have them all
_COSTS_SHOWN = 4
_NAMES_SHOWN = 2


def print_report(report: ReportData, layers: bool = False, file: Sequence[Fact] = ()) -> None:
    """`file` holds what the caller knows of the saved model."""
    _print((_in_full if layers else _in_brief)(report, file, console().width))


def render_text(report: ReportData, width: int | None = None, layers: bool = False) -> str:
    width = width or shutil.get_terminal_size((100, 24)).columns
    return _joined((_in_full if layers else _in_brief)(report, (), width)).plain


def print_pruning(summary: PruningSummary, notes: Sequence[str]) -> None:
    width = console().width
    rows = [(each.name, f"{each.weights:,}", f"{each.sparsity:.0%}") for each in summary.layers]
    kept: dict[str, list[str]] = {}
    for layer in summary.layers:
        if layer.note:
            kept.setdefault(layer.note, []).append(layer.name)
    step = pruning_step(summary)
    outcome = [
        *(Fact("Note", note) for note in notes),
        *lossy_facts.pruning_details(summary),
        Fact("Pruning", step.description),
        Fact("  cost", lossy_facts.step_cost(step)),
        *lossy_facts.baseline_facts(summary.accuracy),
        *lossy_facts.search_facts(summary),
        *(Fact("Warning", warning, alarming=True) for warning in summary.warnings),
    ]
    sections = [
        table([("layer", "weights", "zeros"), *rows], (1, 2), width),
        _by_reason("Not pruned", kept, width),
        _search(summary, width),
        labelled(outcome, width),
    ]
    _print(sections)


def _print(sections: Iterable[Iterable[Text]]) -> None:
    console().print(_joined(sections), soft_wrap=True)


def _joined(sections: Iterable[Iterable[Text]]) -> Text:
    blocks = [Text("\n").join(section) for section in sections]
    return Text("\n\n").join(block for block in blocks if block)


class _Screen:
    """Gives its lines to whatever asks first, and remembers what found no room."""

    def __init__(self, lines: int, width: int) -> None:
        self._room, self._width = lines, width
        self.left_out: list[str] = []

    def fit(self, name: str, lines: Iterable[Text]) -> list[Text]:
        lines = list(lines)
        if len(lines) > self._room:
            self.left_out.append(name)
            return []
        self._room -= len(lines)
        return lines

    def fit_facts(self, name: str, items: Iterable[Fact], column: int) -> list[Text]:
        blocks = (labelled([fact], self._width, column) for fact in items)
        return [line for block in blocks for line in self.fit(name, block)]


def _in_brief(report: ReportData, file: Sequence[Fact], width: int) -> list[list[Text]]:
    """The verdict is always whole. The rest gets room in the order of its importance."""
    title = [Text(line, "bold") for line in paragraph("", facts.title(report), width)]
    stated = [*verdict.verdict(report), *file]
    answer = list(labelled(stated, width))
    upper, lower = label_column(stated), label_column([Fact(facts.LEFT, "")])
    gaps, last_line = 3, 1
    screen = _Screen(MOST_LINES - len(title) - len(answer) - gaps - last_line, width)
    warnings = screen.fit_facts("warning", verdict.warnings(report), upper)
    notes = screen.fit_facts("note", verdict.notes(report), upper)
    left = screen.fit_facts("detail", facts.time_in_torch(report, _COSTS_SHOWN), lower)
    choices = screen.fit("detail", _choices(report, width))
    sizes = screen.fit_facts("detail", verdict.other_sizes(report), upper)
    slowest = screen.fit_facts("detail", facts.slowest_layers(report), lower)
    reasons = (
        Fact("  because" if left else facts.LEFT, f"{some_of(names, _NAMES_SHOWN)}: {reason}")
        for reason, names in facts.left_alone(report).items()
    )
    left += screen.fit_facts("detail", reasons, lower)
    return [title, answer + sizes + warnings + notes, choices, slowest + left + [_more(screen)]]


def _more(screen: _Screen) -> Text:
    how = "--layers" if IN_COMMAND.get() else "to_text(layers=True)"
    if count := screen.left_out.count("warning"):
        return Text(f"{counted(count, 'more warning')}: see {how}.", "yellow")
    more = " and the rest" if screen.left_out else ""
    return Text(f"{how} shows every layer{more}.", "dim")


def _in_full(report: ReportData, file: Sequence[Fact], width: int) -> Iterator[Iterable[Text]]:
    method = lossy_facts.method_details(report)
    yield labelled([*facts.setting(report), *method], width)
    remarks = [*verdict.other_sizes(report), *verdict.warnings(report), *verdict.notes(report)]
    yield labelled([*verdict.verdict(report), *file, *remarks], width)
    if report.timing is not None:
        yield table([facts.TIMING_HEADER, *facts.timing_rows(report)], (1, 2, 3), width)
    if report.pruning is not None:
        yield _search(report.pruning, width)
    yield _choices(report, width)
    yield _layers(report, width)
    yield _not_timed(report.layers, width)
    costs = facts.time_in_torch(report, len(report.torch_costs))
    title = "" if costs else facts.LEFT
    yield [*labelled(costs, width), *_by_reason(title, facts.left_alone(report), width)]


def _choices(report: ReportData, width: int) -> Iterator[Text]:
    if not report.layers:
        yield Text(facts.NO_CHOICES)
        return
    yield from table([facts.CHOICE_HEADER, *facts.choice_rows(report)], (1, 2, 3), width)


def _layers(report: ReportData, width: int) -> Iterator[Text]:
    if not (layers := report.layers):
        return
    rows = [_LAYER_HEADER, *(_layer_cells(layer, report) for layer in layers)]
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


def _layer_cells(layer: LayerRow, report: ReportData) -> tuple[str, ...]:
    other = layer.runner_up
    return (
        layer.name,
        facts.layer_shape(layer),
        percentage(layer.sparsity),
        facts.choice_name(layer, report),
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
    if title and names_by_reason:
        yield Text(title, "bold")
    for reason, names in names_by_reason.items():
        yield from map(Text, paragraph("  - ", f"{some_of(names)}: {reason}", width))


def _search(summary: PruningSummary, width: int) -> Iterator[Text]:
    if summary.search is not None:
        yield Text("Speed against accuracy, as searched", "bold")
        rows = [lossy_facts.SEARCH_HEADER, *lossy_facts.search_rows(summary.search)]
        yield from table(rows, range(4), width)
        yield from map(Text, paragraph("", lossy_facts.search_caption(summary.search), width))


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
    _print([labelled(facts, console().width)])
