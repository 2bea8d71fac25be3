"""Refitting a classifier's last blocks together, by gradient descent under fixed masks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from convswap.backends.devices import backend_for
from convswap.compress.calibration.recorded import RecordedModel
from convswap.compress.data.batches import Signature
from convswap.compress.data.calibration import Calibration
from convswap.compress.prune.budget import interpolate
from convswap.compress.prune.distillation import SyntheticSamples, gather_tail_inputs
from convswap.support.progress import Progress


@dataclass(frozen=True)
class DescentSchedule:
    batch: int
    steps_by_sparsity: Mapping[float, int]
    rate: float  # Adam's, as a share of the typical surviving weight

    def steps(self, sparsity: float) -> int:
        return round(interpolate(self.steps_by_sparsity, sparsity))


# float32 affords fewer inputs, and gains more from them in smaller steps.
_SCHEDULES = {
    torch.bfloat16: DescentSchedule(16, {0.7: 600}, 0.006),
    torch.float32: DescentSchedule(8, {0.7: 320, 0.8: 500}, 0.002),
}
_WARM_UP_STEPS = 10
_CHECKED = 64  # inputs that decide whether the result is kept


def refine(
    recorded: RecordedModel,
    signature: Signature,
    calibration: Calibration,
    weights: Sequence[Tensor],
    replaced: Mapping[int, Tensor],
    sparsity: float,
    generator: torch.Generator,
    progress: Progress,
) -> dict[int, Tensor]:
    """Better values for some of the pruned `weights`, or none if the model does not allow it."""
    weights = [weight for weight in weights if replaced.get(id(weight), weight).any()]
    for dtype in _precisions(weights[0].device) if weights else []:
        schedule = _SCHEDULES[dtype]
        maps = gather_tail_inputs(
            recorded, signature, calibration, weights, replaced, schedule.batch
        )
        if maps is None:
            break
        start = {id(w): replaced.get(id(w), w) for w in weights if maps.tail.owns(w)}
        samples = SyntheticSamples(maps, replaced, dtype, generator)
        if _differentiable(samples, start):
            return _descend(samples, start, schedule, schedule.steps(sparsity), progress)
    return {}


def _precisions(device: torch.device) -> list[torch.dtype]:
    return [torch.bfloat16] * backend_for(device).torch_gains_from_bfloat16 + [torch.float32]


def _differentiable(samples: SyntheticSamples, start: Mapping[int, Tensor]) -> bool:
    """The blocks may hold an operation that autograd, or the samples' precision, refuses."""
    try:
        _slopes(samples, {key: w.clone().requires_grad_() for key, w in start.items()}, pushed=True)
    except RuntimeError:
        return False
    return True


def _slopes(
    samples: SyntheticSamples, weights: Mapping[int, Tensor], pushed: bool
) -> Sequence[Tensor]:
    sample = samples.draw(pushed)
    with torch.enable_grad():
        loss = samples.loss(sample, weights)
        return torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)


def _descend(
    samples: SyntheticSamples,
    start: dict[int, Tensor],
    schedule: DescentSchedule,
    steps: int,
    progress: Progress,
) -> dict[int, Tensor]:
    masks = {key: weight != 0 for key, weight in start.items()}
    weights = {key: start[key].clone().requires_grad_() for key in masks}
    typical = {key: float(start[key][mask].square().mean().sqrt()) for key, mask in masks.items()}
    groups = [{"params": [weights[key]], "lr": schedule.rate * typical[key]} for key in masks]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12, fused=True)
    rates = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / _WARM_UP_STEPS, 1 - step / steps)
    )
    for step in range(steps):
        progress("Refining", step, steps)
        slopes = _slopes(samples, weights, pushed=step % 2 == 0)
        for (key, weight), slope in zip(weights.items(), slopes, strict=True):
            # The fused optimiser needs each gradient laid out like its weight.
            weight.grad = torch.mul(slope, masks[key], out=torch.empty_like(weight))
        optimizer.step()
        rates.step()
    progress("Refining", steps, steps)

    # A survivor that came out as exactly zero would break the count.
    refined = {key: w.detach().where(w != 0, start[key]) for key, w in weights.items()}
    checks = (samples.draw(pushed=check % 2 == 0) for check in range(_CHECKED // schedule.batch))
    gain = sum(samples.loss(one, start) - samples.loss(one, refined) for one in checks)
    return refined if gain > 0 else {}
