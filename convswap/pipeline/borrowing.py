"""Runs a model on the kernels that were planned and checked for one of the same structure."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from convswap.compress.analysis.examiner import Run
from convswap.compress.data.batches import Batch
from convswap.frontend.module.forward import Plans
from convswap.frontend.module.wrapper import assemble, plain_copy
from convswap.ir.narrow import NarrowLayer
from convswap.ir.plan import RegionPlan
from convswap.pipeline.swap import PlannedModel, by_every_name
from convswap.runtime.notices import Silence
from convswap.runtime.runner import building_at_once, clamping

_MOST_SIZES_BUILT = 4  # further ones run as unplanned sizes do


def on_borrowed_plan(
    model: nn.Module, quantized: Mapping[str, NarrowLayer], lender: PlannedModel
) -> nn.Module:
    """A copy of `model`, of its own class, that shares its weights and gives no warnings."""
    twin = plain_copy(model, share_parameters=True)
    plans = _plans(lender, by_every_name(model, quantized))
    assemble(twin, lender.captured.traces, plans, lender.examples[0], notices=Silence())
    return twin


def as_served(native: nn.Module) -> Run:
    """Runs batches as the returned model would, once it has built kernels for their size."""
    sizes: dict[Any, bool] = {}

    def run(batch: Batch) -> Any:
        size = tuple(shape[int(batch.batched) :] for shape in batch.shapes)
        with (
            building_at_once(sizes.setdefault(size, len(sizes) < _MOST_SIZES_BUILT)),
            clamping(False),
        ):
            return batch.matching(native).call(native)

    return run


def _plans(lender: PlannedModel, quantized: Mapping[str, NarrowLayer]) -> list[Plans]:
    def own(plan: RegionPlan, trace: int, index: int) -> RegionPlan:
        region = lender.inventory.sites[trace, index].region
        return replace(plan, quantized=region.narrow_layers(quantized))

    return [
        [[own(plan, trace, index) for plan in sizes] for index, sizes in enumerate(regions)]
        for trace, regions in enumerate(lender.plan.plans)
    ]
