"""Plans a model anew, keeping the lossy steps that it has already had, and their record."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import nn

from convswap.frontend.capture.inputs import Example
from convswap.frontend.module.wrapper import OptimizedModel, report_of
from convswap.ir.narrow import NarrowLayer
from convswap.pipeline.planning import Preferences
from convswap.pipeline.swap import swap_convolutions
from convswap.report.public import Report
from convswap.report.steps import FFT
from convswap.support.progress import Progress


def replanned(
    model: nn.Module,
    examples: Sequence[Example],
    preferences: Preferences,
    progress: Progress,
    quantized: Mapping[str, NarrowLayer],
    earlier: Report,
) -> OptimizedModel:
    """`earlier` is the report on these very weights."""
    fast = swap_convolutions(model, examples, preferences, progress, quantized)
    report = report_of(fast)
    # The weights from before each step are gone, so what it adds here cannot be measured.
    steps = [replace(step, gain=None) for step in earlier.steps if step.kind != FFT]
    quantization = earlier.quantization
    if quantization and report.kept_original:
        layers = tuple(
            replace(each, precision="float32", note=each.note or report.kept_original)
            for each in quantization.layers
        )
        quantization = replace(quantization, layers=layers)
    fast.report = replace(
        report,
        model=earlier.model,
        pruning=earlier.pruning,
        quantization=quantization,
        steps=(*steps, *report.fft_steps()),
    )
    return fast
