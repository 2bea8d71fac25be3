"""The report's layers as CSV."""

from __future__ import annotations

import math

from convswap.report.data import LayerRow, ReportData
from convswap.report.facts import shapes
from convswap.report.text import csv_text, dimensions


def render_csv(report: ReportData) -> str:
    sizes = [(size.input_shapes, size.layers) for size in report.other_sizes]
    return csv_text(
        {"model_input": shapes(input_shapes), **_cells(layer)}
        for input_shapes, layers in [(report.input_shapes, report.layers), *sizes]
        for layer in layers
    )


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
