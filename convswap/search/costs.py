"""What each lossy step gains and costs, and the warnings for a cost that is too high."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor, nn

from convswap.compiler.compiling import Compilation
from convswap.compiler.timing import time_models
from convswap.compress.calibration.outputs import OutputSpread, comparable
from convswap.compress.data.batches import Batch
from convswap.compress.job import CompressionJob
from convswap.frontend.capture.inputs import Example
from convswap.frontend.module.wrapper import OptimizedModel
from convswap.recipe import Recipe
from convswap.report.steps import Accuracy, LossyStep, OutputChange
from convswap.runtime.runner import clamping
from convswap.support.errors import ParityError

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
    theirs = [load().tensors for load in job.calibration.batches[:8]]
    ranges = "; ".join(
        f"its values run from {_range([own])}, and the calibration data's from {_range(others)}"
        for own, *others in zip(example.tensors, *theirs, strict=False)
        if own.is_floating_point() and own.dim() > 1
    )
    return found, (
        f"The example is unlike the calibration data: {ranges or 'it leaves the ranges'}. "
        f"{consequence} for them. Give an example and calibration data like the real inputs."
    )


def _range(tensors: Sequence[Tensor]) -> str:
    low, high = min(t.min().item() for t in tensors), max(t.max().item() for t in tensors)
    return f"{low:.3g} to {high:.3g}"


_DROP = 5.0  # points of top-1
_SHARE_OF_SCORE = 0.05
_AGREEMENT = 0.85
_RELATIVE_ERROR = 0.5


def damage_warnings(
    change: OutputChange, accuracy: Accuracy | None, cause: str, remedy: str
) -> list[str]:
    """Judged on the best evidence there is. `cause` begins the sentence, as "Pruning" does."""
    if accuracy and (score := accuracy.score):
        damaged = score.drop > _SHARE_OF_SCORE * abs(score.before)
        evidence = f"has damaged the model: its score fell from {score.before:g} to {score.after:g}"
    elif accuracy and (top1 := accuracy.top1):
        damaged = top1.drop > _DROP
        evidence = f"has damaged the model: top-1 fell from {top1.before:.1f}% to {top1.after:.1f}%"
    elif accuracy and accuracy.agreement is not None:
        damaged = accuracy.agreement < _AGREEMENT
        evidence = f"has damaged the model: {1 - accuracy.agreement:.0%} of its predictions changed"
    else:
        error = change.relative_error or 0.0
        damaged = error > _RELATIVE_ERROR
        evidence = (
            f"has probably damaged the model: on {change.data}, its outputs changed by "
            f"{error:.0%} of their spread"
        )
    return [f"{cause} {evidence}. {remedy}"] if damaged else []


def measure_gains(
    fast: OptimizedModel,
    steps: Sequence[tuple[LossyStep, nn.Module]],
    example: Example,
    recipe: Recipe,
) -> tuple[LossyStep, ...]:
    """Each step comes with the model that it started from, and `fast` has had them all."""
    unmeasured = tuple(step for step, _ in steps)
    if not steps or fast.report.kept_original:
        return unmeasured

    exact = recipe.without_fft_options().labelled("without lossy steps")
    try:
        models = [
            before
            if isinstance(before, OptimizedModel)
            else Compilation(before, [example], exact).fast
            for _, before in steps
        ]
    except ParityError:  # a forced implementation, on weights that are not being returned
        return unmeasured
    times = time_models({str(n): model for n, model in enumerate([*models, fast])}, example)
    return tuple(
        replace(step, gain=after.speedup_over(before).median)
        for step, (before, after) in zip(unmeasured, pairwise(times.values()), strict=True)
    )
