"""From a model whose weights are final, and its examples, to a faster model."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import nn

from convswap.compiler.acceptance import rewrite_and_check
from convswap.compiler.inventory import ConvCalls, RegionInventory, conv_calls
from convswap.compiler.planning import ModelPlan
from convswap.compiler.reporting import write_report
from convswap.frontend.capture.inputs import Example
from convswap.frontend.module.wrapper import OptimizedModel, plain_copy, report_of
from convswap.frontend.sizes import trace_sizes
from convswap.ir.precision import NarrowLayer
from convswap.recipe import Recipe
from convswap.report.public import Report
from convswap.report.steps import FFT
from convswap.report.verdict import export_facts
from convswap.runtime.runner import clamping
from convswap.support.threads import warn_once
from convswap.support.torch_internals import autocast_disabled


class Compilation:
    """One model on its way to a faster one. Making it captures the model and times its layers.

    `model` is in `eval()` mode, and the result shares its parameters. `narrow` has the layers that
    run in a narrow precision, by the name of their weight. `calls` spares a run on each example.
    """

    def __init__(
        self,
        model: nn.Module,
        examples: Sequence[Example],
        recipe: Recipe,
        narrow: Mapping[str, NarrowLayer] | None = None,
        calls: ConvCalls | None = None,
    ) -> None:
        start = time.perf_counter()
        self.model, self.examples, self.recipe = model, examples, recipe
        self.narrow, self._calls = narrow or {}, calls
        warn_once(examples[0].backend.setup_warning())
        with examples[0].backend.activated():
            self.traces = trace_sizes(
                plain_copy(model, share_parameters=True), examples, examples[0]
            )
            if examples[0].backend.runs_whole_models:
                recipe.announce(f"Export: {export_facts(self.traces.export_blockers)[0].text}")
            self.inventory = RegionInventory(model, self.traces.all, examples)
            self.plan = ModelPlan(self.inventory, recipe, by_every_name(model, self.narrow))
        self._seconds = time.perf_counter() - start

    @cached_property
    def fast(self) -> OptimizedModel:
        """The model rewritten, checked and timed, with its report."""
        start = time.perf_counter() - self._seconds
        with self.examples[0].backend.activated():
            checked = rewrite_and_check(self.plan)
            calls = self._calls or [conv_calls(self.model, each) for each in self.examples]
            report = write_report(self.plan, checked, self.traces, calls)
        checked.model.report = replace(report, seconds=time.perf_counter() - start)
        return checked.model


def by_every_name(model: nn.Module, quantized: Mapping[str, NarrowLayer]) -> dict[str, NarrowLayer]:
    """A graph may know a tied weight by any of its names."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    layers = {id(weights[name]): layer for name, layer in quantized.items() if name in weights}
    return {name: layers[id(weight)] for name, weight in weights.items() if id(weight) in layers}


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """The caller's inference mode or autocast must not leak into the weights and the plan.

    Nor may int8 turn to float32 on the noise that it is checked and timed with.
    """
    with torch.inference_mode(False), autocast_disabled(), clamping():
        yield


def replanned(
    model: nn.Module,
    examples: Sequence[Example],
    recipe: Recipe,
    quantized: Mapping[str, NarrowLayer],
    earlier: Report,
) -> OptimizedModel:
    """`earlier` is the report on these very weights."""
    fast = Compilation(model, examples, recipe, quantized).fast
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
