"""The report as a page that needs no script, network or other file."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import jinja2

from convswap.compress.analysis.summary import Search, SearchPoint
from convswap.report import facts
from convswap.report.data import ReportData
from convswap.report.pruning_facts import SEARCH_HEADER, search_rows
from convswap.report.text import counted, milliseconds, printable

_COLOURS = {
    "torch": "#7b8494",
    "ellr": "#2f7fd6",
    "shift": "#14967f",
    "winograd": "#d9822b",
    "fft": "#9b59c7",
    "depthwise": "#d1477a",
}
_OTHER_COLOUR = "#8a8f3c"
_FUSION_COLOUR = "#5568a8"


class Curve(NamedTuple):
    """A search's points and its limit, placed as percentages of the plot."""

    points: list[tuple[float, float, SearchPoint]]
    limit: float
    drops: tuple[float, float]
    speedups: tuple[float, float]


def render_html(report: ReportData, whole_page: bool) -> str:
    """Without `whole_page`, a fragment whose styles leave the notebook around it alone."""
    search = report.pruning.search if report.pruning else None
    template = _templates().get_template("page.html" if whole_page else "report.html")
    return template.render(
        report=report,
        facts=facts,
        search_header=SEARCH_HEADER,
        search_rows=search_rows(search) if search else [],
        curve=_curve(search) if search and search.points else None,
    )


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("convswap.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(ms=milliseconds, share=_share, colour=_colour, counted=counted)
    return environment


def _share(part: float | None, whole: float | None) -> float:
    """A bar's length in per cent."""
    ratio = abs(part / whole) if part and whole else 0.0
    return round(100 * min(ratio, 1.0), 2) if math.isfinite(ratio) else 0.0


def _colour(implementation: str) -> str:
    return _COLOURS.get(implementation, _OTHER_COLOUR) if implementation else _FUSION_COLOUR


def _curve(search: Search) -> Curve:
    drops = [0.0, search.max_drop, *(point.drop for point in search.points)]
    speedups = [1.0, *(point.speedup for point in search.points)]

    def place(value: float, values: list[float]) -> float:
        return _share(value - min(values), max(values) - min(values))

    return Curve(
        [(place(p.speedup, speedups), place(p.drop, drops), p) for p in search.points],
        place(search.max_drop, drops),
        (min(drops), max(drops)),
        (min(speedups), max(speedups)),
    )
