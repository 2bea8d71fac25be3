"""What is left of a report once the model's weights have changed: the choices, with no figure."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from convswap.report.data import LayerRow, LossyError, Parity, ReportData, SizeResult
from convswap.report.steps import PRUNING, QUANTISATION, LossyStep

if TYPE_CHECKING:
    from torch import nn

AnyReport = TypeVar("AnyReport", bound=ReportData)


def without_figures(report: AnyReport, model: nn.Module) -> AnyReport:
    """Built from what still holds, so that a figure added to the report later is dropped too."""
    modules = {report.model: model, **dict(model.named_modules())}

    def rows(layers: tuple[LayerRow, ...]) -> tuple[LayerRow, ...]:
        return tuple(
            replace(
                row,
                sparsity=_sparsity(modules.get(row.name)),
                reason="chosen for the earlier weights",
                candidates=(),
                seconds=None,
            )
            for row in layers
        )

    return type(report)(
        model=report.model,
        input_shapes=report.input_shapes,
        layers=rows(report.layers),
        parity=Parity(False, math.nan, report.parity.tolerance, inputs=0),
        environment=report.environment,
        input_source=report.input_source,
        force=report.force,
        kept_original=report.kept_original and "it was kept for the earlier weights",
        skipped=report.skipped,
        other_sizes=tuple(SizeResult(s.input_shapes, rows(s.layers)) for s in report.other_sizes),
        lossy=report.lossy and LossyError(math.nan),
        # Pruning lives in the weights alone. The other steps are part of the plan.
        steps=tuple(_unmeasured(s) for s in report.steps if s.kind != PRUNING),
        weights_changed=True,
    )


def _unmeasured(step: LossyStep) -> LossyStep:
    if step.kind == QUANTISATION:
        return LossyStep(step.kind, "half precision as planned, and int8 where its ranges hold")
    return LossyStep(step.kind, step.description)


def _sparsity(module: nn.Module | None) -> float:
    weight = getattr(module, "weight", None)
    if weight is None or getattr(weight, "ndim", 0) != 4 or weight.is_meta:
        return math.nan  # a call of `F.conv2d`, whose weight may be anywhere
    return 1 - int(weight.count_nonzero()) / weight.numel()
