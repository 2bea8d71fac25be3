"""The report that users hold: the data, with a method for each of its forms."""

from __future__ import annotations

from typing import TYPE_CHECKING

from convswap.report.data import ReportData
from convswap.report.html import render_html
from convswap.report.outdated import without_figures
from convswap.report.spreadsheet import render_csv
from convswap.report.terminal import render_text

if TYPE_CHECKING:
    from torch import nn


class Report(ReportData):
    """What `optimize` chose and measured. It prints as text and displays in notebooks."""

    def to_text(self, *, layers: bool = False) -> str:
        """The verdict on one screen, as the command prints it. `layers` adds every detail."""
        return render_text(self, layers=layers)

    def to_html(self) -> str:
        """One self-contained page: what `--html` writes."""
        return render_html(self, whole_page=True)

    def to_csv(self) -> str:
        """A row per convolution and planned size: what `--csv` writes."""
        return render_csv(self)

    def without_figures(self, model: nn.Module) -> Report:
        """What the optimised module gives as its report after its weights have changed."""
        return without_figures(self, model)

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return render_html(self, whole_page=False)
