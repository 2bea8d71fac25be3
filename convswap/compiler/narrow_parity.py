"""Compares each region that has narrow layers with its simulation in torch.

The two cannot agree closely. Sums in another order flip a few roundings, and each flip makes more
in the next layer. So the bound is what flipped roundings do to the simulation itself. Each kernel
alone has been checked against its exact integers.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from convswap.compiler.parity import Difference, difference, fresh_inputs
from convswap.frontend.capture.inputs import Example
from convswap.frontend.capture.state import trial
from convswap.frontend.module.wrapper import OptimizedModel, region_nodes
from convswap.ir.dataflow import Dataflow
from convswap.ir.precision import NarrowLayer
from convswap.ir.region import Region
from convswap.ir.spec import shape_of
from convswap.report.data import Parity
from convswap.runtime.runner import RegionRunner, clamping
from convswap.support.comparing import scaled_error

_LEAST_BOUND = 2**-7  # two roundings to bfloat16
_ALLOWANCE = 2
_HALF_STEP = 2**-6  # of a value: two of bfloat16's, since Winograd rounds sums of four
_MOST_DRAWS = 16  # with a handful of outputs, one draw may move them little by chance
_NOTE = "The limit is twice what flipped roundings do to that model's simulation in torch"


def check_narrow(fast: OptimizedModel, example: Example, exact: Parity) -> Parity:
    """`exact` is the parity of the same graphs with every layer in float32."""
    found = compare_regions(fast, example, fresh_inputs(example))
    note = ". ".join(filter(None, [_NOTE, exact.note]))
    return Parity(found.passed, found.largest, found.bound, found.mean, exact.inputs, note)


def compare_regions(
    fast: OptimizedModel, example: Example, others: Iterable[Example] = ()
) -> Difference:
    """The comparison that came closest to its bound."""
    runners = {
        node: node.runner
        for node in region_nodes(fast).values()
        if any(plan.quantized for plan in node.runner.plans)
    }
    found = [Difference(bound=_LEAST_BOUND)]

    def checked(runner: RegionRunner, *inputs: Tensor, channels_last: bool) -> Any:
        if (outputs := runner(*inputs, channels_last=channels_last)) is not None:
            found.extend(_compare(runner.region, runner.plans[0].quantized, inputs, outputs))
        return outputs

    try:
        for node, runner in runners.items():
            node.runner = partial(checked, runner)
        for inputs in (example, *others):
            try:
                with trial(fast), clamping():
                    inputs.run(fast)
            except Exception:
                if inputs is example:
                    raise  # of the others, the model may refuse the range
    finally:
        for node, runner in runners.items():
            node.runner = runner
    return max(reversed(found), key=lambda each: each.largest / each.bound)


def _compare(
    region: Region,
    layers: Mapping[int, NarrowLayer],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
) -> list[Difference]:
    expected = _simulate(region, layers, inputs)
    found = [difference(ours, theirs) for ours, theirs in zip(outputs, expected, strict=True)]
    bounds, generator = [_LEAST_BOUND] * len(found), torch.Generator().manual_seed(0)
    for _ in range(_MOST_DRAWS):
        flipped = _simulate(region, layers, inputs, generator)
        moved = torch.tensor(list(map(scaled_error, flipped, expected))).nan_to_num(0, 0)
        bounds = list(map(max, bounds, (_ALLOWANCE * moved).tolist()))
        if all(each.largest <= bound for each, bound in zip(found, bounds, strict=True)):
            break
    return [
        replace(each, bound=bound, passed=each.largest <= bound)
        for each, bound in zip(found, bounds, strict=True)
    ]


def _simulate(
    region: Region,
    layers: Mapping[int, NarrowLayer],
    inputs: Sequence[Tensor],
    flips: torch.Generator | None = None,
) -> list[Tensor]:
    """With `flips`, each layer's input first moves by up to half a step, at random."""
    flow = Dataflow.of(region, region.shapes([*map(shape_of, inputs)]), layers)

    def narrow(value: int, x: Tensor, *residual: Tensor) -> Tensor:
        if flips is not None:
            noise = torch.rand(x.shape, generator=flips, dtype=x.dtype).sub_(0.5).to(x.device)
            rounding = layers[value].input
            step = 1 / rounding.gain[:, None, None] if rounding else _HALF_STEP * x.abs()
            x = x.addcmul(noise, step)
        return flow.on_rounded(value, x, *residual)

    return flow.simulate(inputs, narrow, flow.as_stored)
