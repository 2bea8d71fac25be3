"""The report as a page that needs no script, network or other file."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import jinja2

from convswap.report import facts, lossy_facts, verdict
from convswap.report.data import ReportData
from convswap.report.steps import Search, SearchPoint
from convswap.support.text import counted, milliseconds, percentage, printable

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


def render_html(report: ReportData, whole_page: bool) -> str:
    """Without `whole_page`, a fragment whose styles leave the notebook around it alone."""
    search = report.pruning.search if report.pruning else None
    template = _templates().get_template("page.html" if whole_page else "report.html")
    return template.render(
        report=report,
        facts=facts,
        lossy_facts=lossy_facts,
        verdict=verdict,
        plot=search_plot(search) if search else None,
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
    environment.filters.update(
        ms=milliseconds, percentage=percentage, share=_share, colour=_colour, counted=counted
    )
    return environment


def _share(part: float | None, whole: float | None) -> float:
    """A bar's length in per cent."""
    ratio = abs(part / whole) if part and whole else 0.0
    return round(100 * min(ratio, 1.0), 2) if math.isfinite(ratio) else 0.0


def _colour(implementation: str) -> str:
    return _COLOURS.get(implementation, _OTHER_COLOUR) if implementation else _FUSION_COLOUR


_LOSS_TITLES = {"top-1": "points of top-1 lost", "agreement": "% of predictions changed"}
_MOST_TICKS = 7
_PLAUSIBLE = 1e12  # a file may hold any number
_LABEL_SIZE = (60, 15)


@dataclass(frozen=True)
class Axis:
    """Round values that cover the data, spread from the pixel `start` to the pixel `end`."""

    ticks: tuple[float, ...]
    start: int
    end: int

    @classmethod
    def covering(cls, values: Sequence[float], start: int, end: int) -> Axis:
        low, high = min(values), max(values)
        least_step = max(high - low, 1e-3) / (_MOST_TICKS - 1)
        power = 10.0 ** math.floor(math.log10(least_step))
        step = next(power * m for m in (1, 2, 5, 10, 20) if power * m >= least_step)
        first = math.floor(low / step)
        last = max(math.ceil(high / step), first + 1)
        return cls(tuple(step * number for number in range(first, last + 1)), start, end)

    def pixel(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)


class Mark(NamedTuple):
    x: float
    y: float
    point: SearchPoint
    labelled: bool


class SearchPlot(NamedTuple):
    loss: Axis
    speed: Axis
    loss_title: str
    limit: float
    marks: list[Mark]
    frontier: list[Mark]  # those that no other point beats in both speed and loss


def search_plot(search: Search) -> SearchPlot | None:
    """By the expected drop where there is one, as that is what the search holds to the limit."""
    judged = [
        p if p.expected_drop is None else replace(p, drop=p.expected_drop) for p in search.points
    ]
    points = [p for p in judged if abs(p.drop) < _PLAUSIBLE and abs(p.speedup) < _PLAUSIBLE]
    if not points:
        return None
    limit = search.max_drop if abs(search.max_drop) < _PLAUSIBLE else 0.0
    loss = Axis.covering([0.0, limit, *(p.drop for p in points)], 70, 590)
    speed = Axis.covering([1.0, *(p.speedup for p in points)], 270, 30)
    marks: list[Mark] = []
    for point in sorted(points, key=lambda point: not point.chosen):
        x, y = loss.pixel(point.drop), speed.pixel(point.speedup)
        crowded = any(
            other.labelled
            and abs(other.x - x) < _LABEL_SIZE[0]
            and abs(other.y - y) < _LABEL_SIZE[1]
            for other in marks
        )
        marks.append(Mark(x, y, point, not crowded))
    frontier: list[Mark] = []
    for mark in sorted(marks, key=lambda mark: (mark.x, mark.y)):
        if not frontier or mark.point.speedup > frontier[-1].point.speedup:
            frontier.append(mark)
    title = _LOSS_TITLES.get(search.metric, f"{search.metric} lost")
    if any(point.expected_drop is not None for point in points):
        title += ", as expected on more images"
    return SearchPlot(loss, speed, title, limit, marks, frontier)
