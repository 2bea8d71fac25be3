"""Evaluates a model on the kernels that were planned and checked for one of the same structure."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from convswap.compress.analysis.examiner import Run, in_torch
from convswap.compress.data.batches import Batch
from convswap.frontend.capture.inputs import Example
from convswap.frontend.module.forward import Plans
from convswap.frontend.module.wrapper import assemble, noting_runs, plain_copy
from convswap.ir.plan import RegionPlan
from convswap.ir.quantization import QuantizedLayer
from convswap.pipeline.swap import PlannedModel, by_every_name
from convswap.runtime.runner import building_at_once


def on_borrowed_plan(
    model: nn.Module,
    quantized: Mapping[str, QuantizedLayer],
    simulation: nn.Module,
    lender: PlannedModel,
) -> Run:
    """`simulation` computes the same in torch, for batches that the plan does not cover."""
    example, plans = lender.examples[0], _plans(lender, by_every_name(model, quantized))
    twin = plain_copy(model, share_parameters=True)
    native, slowly = assemble(twin, lender.captured.traces, plans, example), in_torch(simulation)

    def run(batch: Batch) -> Any:
        if _sizes(batch) == _sizes(example):
            # The model that is returned gives its own warnings.
            with (
                warnings.catch_warnings(action="ignore"),
                building_at_once(),
                noting_runs() as runs,
            ):
                output = batch.matching(model).call(native)
            # A region that falls back to torch does not round as int8 does.
            if len(runs) >= len(lender.inventory.visits[0]):
                return output
        return slowly(batch)

    return run


def _plans(lender: PlannedModel, quantized: Mapping[str, QuantizedLayer]) -> list[Plans]:
    def own(plan: RegionPlan, trace: int, index: int) -> RegionPlan:
        region = lender.inventory.sites[trace, index].region
        return replace(plan, quantized=region.int8_layers(quantized))

    return [
        [[own(plan, trace, index) for plan in sizes] for index, sizes in enumerate(regions)]
        for trace, regions in enumerate(lender.plan.plans)
    ]


def _sizes(example: Example) -> list[tuple[int, ...]]:
    return [shape[int(example.batched) :] for shape in example.shapes]
