"""The cost on the caller's own example, which shows whether calibration was on its like."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from convswap.compress.analysis.outputs import comparable
from convswap.compress.analysis.spread import OutputSpread
from convswap.compress.data.batches import Batch
from convswap.compress.job import CompressionJob
from convswap.runtime.runner import clamping

_MOST_ERROR, _MOST_ERROR_RATIO = 0.3, 3.0  # the second is to that on calibration inputs
_MOST_SCALE_RATIO = 4.0


def example_cost(
    job: CompressionJob, native: nn.Module, *, ranged: bool
) -> tuple[float | None, str]:
    """The error on the example, and any mismatch with the calibration data, in words.

    `native` is the model on its kernels. Unless it is `ranged`, as int8 is, any scale suits it.
    """
    example, usual = job.signature.example, job.calibration.checks[0]()
    if example.noise:
        return None, ""

    def outputs(model: nn.Module, batch: Batch) -> list[Tensor]:
        return comparable(batch.matching(job.original).call(model))

    def error(batch: Batch, actual: list[Tensor]) -> float | None:
        spread = OutputSpread()
        spread.add(len(batch), outputs(job.original, batch), actual)
        return spread.relative_error()

    if not ranged:
        return error(example, outputs(native, example)), ""
    with clamping():
        clamped = outputs(native, example)
        like_example = next(usual.split(len(example))) if job.signature.any_batch else usual
        usual_error = error(like_example, outputs(native, like_example)) or 0.0
    with clamping(False):
        returned = outputs(native, example)
    found, scale = error(example, returned), example.image.float().std() / usual.image.float().std()
    if not all(map(torch.equal, clamped, returned)):
        consequence = "Such inputs are computed again in float32, so the speedup does not hold"
    elif (found or 0) > max(_MOST_ERROR, _MOST_ERROR_RATIO * usual_error) or (
        scale > 0 and not 1 / _MOST_SCALE_RATIO < scale < _MOST_SCALE_RATIO
    ):
        moved = f"On it, outputs move by {found:.0%}, and the" if found is not None else "The"
        consequence = f"{moved} cost below does not hold"
    else:
        return found, ""
    ours, theirs = ([b.tensors for b in each] for each in ([example], _some_batches(job)))
    ranges = "; ".join(
        f"its values run from {_range([own])}, and the calibration data's from {_range(others)}"
        for own, *others in zip(*ours, *theirs, strict=False)
        if own.is_floating_point() and own.dim() > 1
    )
    return found, (
        f"The example is unlike the calibration data: {ranges or 'it leaves the ranges'}. "
        f"{consequence} for them. Give an example and calibration data like the real inputs."
    )


def _some_batches(job: CompressionJob) -> list[Batch]:
    return [load() for load in job.calibration.batches[:8]]


def _range(tensors: Sequence[Tensor]) -> str:
    low, high = min(t.min().item() for t in tensors), max(t.max().item() for t in tensors)
    return f"{low:.3g} to {high:.3g}"
