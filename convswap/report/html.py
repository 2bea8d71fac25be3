"""The report as a page that needs no script, network or other file."""

from __future__ import annotations

import math
from functools import cache

import jinja2

from convswap.report import facts, lossy_facts, verdict
from convswap.report.data import ReportData
from convswap.report.plot import search_plot
from convswap.report.text import counted, milliseconds, percentage, printable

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
