"""The report that users hold: its forms, and what is left of it once the weights change."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from convswap.report.data import LayerRow, LossyError, Parity, ReportData, SizeResult
from convswap.report.facts import shapes
from convswap.report.html import render_html
from convswap.report.steps import PRUNING, QUANTISATION, LossyStep
from convswap.report.terminal import render_text
from convswap.support.text import csv_text, dimensions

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
        return csv_text(
            {"model_input": shapes(size.input_shapes), **_cells(layer)}
            for size in (SizeResult(self.input_shapes, self.layers), *self.other_sizes)
            for layer in size.layers
        )

    def without_figures(self, model: nn.Module) -> Report:
        """What the optimised module gives as its report after its weights have changed.

        It is built from what still holds, so that a figure added to the report later goes too.
        """
        modules = {self.model: model, **dict(model.named_modules())}

        def rows(layers: tuple[LayerRow, ...]) -> tuple[LayerRow, ...]:
            return tuple(
                replace(
                    row,
                    sparsity=_sparsity(modules.get(row.name)),
                    reason="chosen for the earlier weights",
                    candidates=(),
                    seconds=None,
                    wide_torch_seconds=None,
                )
                for row in layers
            )

        return type(self)(
            model=self.model,
            input_shapes=self.input_shapes,
            layers=rows(self.layers),
            parity=Parity(False, math.nan, self.parity.tolerance, inputs=0),
            environment=self.environment,
            input_source=self.input_source,
            force=self.force,
            kept_original=self.kept_original and "it was kept for the earlier weights",
            skipped=self.skipped,
            export_blockers=self.export_blockers,
            other_sizes=tuple(SizeResult(s.input_shapes, rows(s.layers)) for s in self.other_sizes),
            lossy=self.lossy and LossyError(math.nan),
            # Pruning lives in the weights alone. The other steps are part of the plan.
            steps=tuple(_unmeasured(s) for s in self.steps if s.kind != PRUNING),
            weights_changed=True,
        )

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return render_html(self, whole_page=False)


def _unmeasured(step: LossyStep) -> LossyStep:
    if step.kind == QUANTISATION:
        return LossyStep(step.kind, "half precision as planned, and int8 where its ranges hold")
    return LossyStep(step.kind, step.description)


def _sparsity(module: nn.Module | None) -> float:
    weight = getattr(module, "weight", None)
    if weight is None or getattr(weight, "ndim", 0) != 4 or weight.is_meta:
        return math.nan  # a call of `F.conv2d`, whose weight may be anywhere
    return 1 - int(weight.count_nonzero()) / weight.numel()


def _cells(layer: LayerRow) -> dict[str, object]:
    runner_up = layer.runner_up
    return {
        "name": layer.name,
        "input_shape": dimensions(layer.input_shape),
        "output_shape": dimensions(layer.output_shape),
        "kernel": dimensions(layer.kernel),
        "stride": dimensions(layer.stride),
        "dilation": dimensions(layer.dilation),
        "groups": layer.groups,
        "sparsity": None if math.isnan(layer.sparsity) else layer.sparsity,
        "implementation": layer.implementation,
        "seconds": layer.seconds,
        "torch_seconds": layer.torch_seconds,
        "runner_up": runner_up and runner_up.implementation,
        "runner_up_seconds": runner_up and runner_up.seconds,
        "reason": layer.reason,
        "precision": layer.precision,
    }
