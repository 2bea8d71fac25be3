"""Refitting a classifier's last blocks together, by gradient descent under fixed masks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.backends.devices import backend_for
from convswap.compress.calibration.outputs import OutputSpread
from convswap.compress.calibration.recorded import RecordedModel
from convswap.compress.calibration.tape import Playback, Slot, Tape, aten
from convswap.compress.calibration.walk import MEMORY
from convswap.compress.data.calibration import Calibration
from convswap.compress.job import CompressionJob
from convswap.compress.prune.budget import interpolate
from convswap.support.errors import InputError
from convswap.support.progress import Progress

_LARGEST_SHARE = 0.25  # of the network's multiply-adds in convolutions


@dataclass(frozen=True)
class Tail:
    tape: Tape
    start: int
    entry: Slot
    last_map: Slot

    def entry_from(self, values: Mapping[Slot, Tensor], replaced: Mapping[int, Tensor]) -> Tensor:
        playback = Playback(self.tape, values, replaced)
        playback.advance(self.start)
        return playback.values[self.entry]

    def run(self, entry: Tensor, replaced: Mapping[int, Tensor]) -> tuple[Tensor, Tensor]:
        """The last feature map and the class scores, in float32."""
        playback = Playback(self.tape, {self.entry: entry}, replaced, self.start)
        playback.advance(self.tape.births[self.last_map] + 1)
        last_map = playback.values[self.last_map].float()
        return last_map, playback.finish()[0].float()

    def owns(self, weight: Tensor) -> bool:
        """Whether only the tail reads this weight, and only to convolve with it."""
        calls = self.tape.convolutions(weight)
        only_convolved = calls == self.tape.constant_readers[id(weight)]
        return only_convolved and min(calls, default=-1) >= self.start

    def constants(self, replaced: Mapping[int, Tensor], dtype: torch.dtype) -> dict[int, Tensor]:
        """`replaced` for a run in this precision. BatchNorm's statistics stay in float32."""
        return dict(replaced) | {
            id(operand): replaced.get(id(operand), operand).to(dtype)
            for call in self.tape.calls[self.start :]
            if call.operator is not aten.native_batch_norm.default
            for operand in call.operands()
            if isinstance(operand, Tensor) and operand.is_floating_point()
        }


def find_tail(tape: Tape) -> Tail | None:
    """The longest cheap tail, if the model takes images to one row of scores each."""
    if not tape.reusable or len(tape.inputs) != 1 or len(tape.outputs) != 1:
        return None
    images, scores = tape.shapes[tape.inputs[0]][0], tape.shapes[tape.outputs[0]]
    if len(scores) != 2 or scores[0] != images or scores[1] < 3:
        return None

    def is_map(slot: Slot) -> bool:
        shape = tape.shapes[slot]
        return len(shape) == 4 and shape[0] == images and min(shape[1:]) > 1

    work = [tape.multiply_adds(call) for call in tape.calls]
    live = set(tape.inputs)
    for position, call in enumerate(tape.calls):
        if call.is_conv and len(live) == 1 and sum(work[position:]) <= _LARGEST_SHARE * sum(work):
            (entry,) = live
            maps = [slot for slot, at in tape.births.items() if at >= position and is_map(slot)]
            # A map that nothing reads, such as a pool's indices, says nothing about the scores.
            maps = [slot for slot in maps if tape.readers[slot]]
            return Tail(tape, position, entry, maps[-1]) if maps and is_map(entry) else None
        live = (live | {slot for slot in call.results if slot}) - set(call.expired)
    return None


# Made-up inputs for a classifier's last blocks, and what the unpruned blocks make of them.
#
# These blocks hold the detectors of classes that the calibration images may never show. So the
# inputs are blends of two images' feature maps, some of them pushed towards a random class.

_MOST_IMAGES = 384
_IMAGES_FOR_SPREAD = 128
PUSH = 0.2  # towards a class, as a share of the feature map's norm


def _gather_samples(
    job: CompressionJob,
    recorded: RecordedModel,
    weights: Sequence[Tensor],
    replaced: Mapping[int, Tensor],
    dtype: torch.dtype,
    generator: torch.Generator,
) -> SyntheticSamples | None:
    """None unless the model takes the schedule's batch size and has some `weights` in a tail."""
    batch = SCHEDULES[dtype].batch
    originals: list[Tensor] = []
    tail, pruneds, spread = None, [], OutputSpread()
    for images in _image_batches(job.calibration, batch):
        try:
            tape, values = recorded.start(job.signature.with_images(images))
        except InputError:  # the model takes only one batch size
            return None
        tail = tail or find_tail(tape)
        if tail is None or not any(map(tail.owns, weights)):
            return None
        original, pruned = tail.entry_from(values, {}), tail.entry_from(values, replaced)
        if len(originals) * batch < _IMAGES_FOR_SPREAD:
            spread.add(batch, tail.run(original, {})[1:], tail.run(pruned, replaced)[1:])
        originals.append(original.bfloat16())
        pruneds.append(pruned.bfloat16())
        # Joining the batches briefly doubles them.
        full = 4 * len(originals) * pruneds[0].nbytes > MEMORY
        if full or len(originals) * batch >= _MOST_IMAGES:
            break
    if tail is None:
        return None
    entries = [torch.cat(originals), torch.cat(pruneds)]
    return SyntheticSamples(tail, entries, spread, replaced, dtype, generator)


def _image_batches(calibration: Calibration, size: int) -> Iterator[Tensor]:
    """Those images that have the first one's shape, regrouped."""
    waiting: list[Tensor] = []
    shape = None
    for load in calibration.batches:
        batch = load()
        shape = shape or batch.image.shape[1:]
        if len(batch.tensors) == 1 and batch.image.dim() == 4 and batch.image.shape[1:] == shape:
            waiting += batch.image
        while len(waiting) >= size:
            yield torch.stack(waiting[:size])
            del waiting[:size]


class SyntheticSamples:
    """An endless supply of made-up inputs for the pruned blocks, and their targets."""

    def __init__(
        self,
        tail: Tail,
        entries: Sequence[Tensor],
        spread: OutputSpread,
        replaced: Mapping[int, Tensor],
        dtype: torch.dtype,
        generator: torch.Generator,
    ) -> None:
        """`entries` are the tail's inputs in the original network and in the pruned one."""
        self._dtype, self._generator, self._spread = dtype, generator, spread
        self.tail, self._entries = tail, entries
        self._batch = tail.tape.shapes[tail.entry][0]
        self._original = tail.constants({}, dtype)
        self._pruned = tail.constants(replaced, dtype)
        self._floor = entries[0].amin((0, 2, 3), keepdim=True)  # zero, after a ReLU

    def draw(self, pushed: bool) -> tuple[Tensor, Tensor, Tensor]:
        original, pruned = self._blend()
        if pushed:
            moved = (original + self._push(original)).maximum(self._floor)
            original, pruned = moved, (pruned + moved - original).maximum(self._floor)
        return pruned, *self.tail.run(original.to(self._dtype), self._original)

    def loss(self, sample: tuple[Tensor, Tensor, Tensor], weights: Mapping[int, Tensor]) -> Tensor:
        entry, wanted_map, wanted_scores = sample
        cast = {key: weight.to(self._dtype) for key, weight in weights.items()}
        last_map, scores = self.tail.run(entry.to(self._dtype), self._pruned | cast)
        return _distance(last_map, wanted_map) + _distance(
            self._standard(scores), self._standard(wanted_scores)
        )

    def slopes(self, weights: Mapping[int, Tensor], pushed: bool) -> Sequence[Tensor]:
        """The gradient of the loss on a new sample, for each of the weights."""
        sample = self.draw(pushed)
        with torch.enable_grad():
            loss = self.loss(sample, weights)
            return torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)

    def _standard(self, scores: Tensor) -> Tensor:
        scores = self._spread.standardise(0, scores, self._batch)
        return scores - scores.mean(1, keepdim=True)

    def _blend(self) -> list[Tensor]:
        count, _, height, width = self._entries[0].shape
        first, second = torch.randint(count, (2, self._batch), generator=self._generator)
        regions = 4 * torch.randn(self._batch, 1, 3, 3, generator=self._generator)
        share = F.interpolate(regions, (height, width), mode="bilinear").sigmoid()
        share = share.to(self._floor.device)
        gain = (share**2 + (1 - share) ** 2) ** -0.25  # averaging two maps weakens both
        return [(maps[first] * share + maps[second] * (1 - share)) * gain for maps in self._entries]

    def _push(self, entry: Tensor) -> Tensor:
        with torch.enable_grad():
            leaf = entry.detach().to(self._dtype).requires_grad_()
            scores = self._standard(self.tail.run(leaf, self._original)[1])
            classes = torch.randint(scores.shape[1], (self._batch, 1), generator=self._generator)
            (slope,) = torch.autograd.grad(scores.gather(1, classes.to(leaf.device)).sum(), leaf)
        return PUSH * _norms(entry) / _norms(slope.float()).clamp_min(1e-20) * slope


def _distance(actual: Tensor, wanted: Tensor) -> Tensor:
    """In angle and in length apart, because squared error shrinks the margins between classes."""
    angle = 1 - F.cosine_similarity(actual.flatten(1), wanted.flatten(1)).mean()
    return angle + (actual.norm() / wanted.norm() - 1).square()


def _norms(maps: Tensor) -> Tensor:
    return torch.linalg.vector_norm(maps, dim=(1, 2, 3), keepdim=True)


@dataclass(frozen=True)
class DescentSchedule:
    batch: int
    steps_by_sparsity: Mapping[float, int]
    rate: float  # Adam's, as a share of the typical surviving weight


# float32 affords fewer inputs, and gains more from them in smaller steps.
SCHEDULES = {
    torch.bfloat16: DescentSchedule(16, {0.7: 600}, 0.006),
    torch.float32: DescentSchedule(8, {0.7: 320, 0.8: 500}, 0.002),
}
_WARM_UP_STEPS = 10
_CHECKED = 64  # inputs that decide whether the result is kept


def refine(
    job: CompressionJob,
    recorded: RecordedModel,
    weights: Sequence[Tensor],
    replaced: Mapping[int, Tensor],
    sparsity: float,
) -> dict[int, Tensor]:
    """Better values for some of the pruned `weights`, or none if the model does not allow it."""
    weights = [weight for weight in weights if replaced.get(id(weight), weight).any()]
    generator = torch.Generator().manual_seed(job.seed)
    for dtype in _precisions(weights[0].device) if weights else []:
        samples = _gather_samples(job, recorded, weights, replaced, dtype, generator)
        if samples is None:
            break
        start = {id(w): replaced.get(id(w), w) for w in weights if samples.tail.owns(w)}
        if _differentiable(samples, start):
            return _descend(samples, start, SCHEDULES[dtype], sparsity, job.progress)
    return {}


def _precisions(device: torch.device) -> list[torch.dtype]:
    return [torch.bfloat16] * backend_for(device).torch_gains_from_bfloat16 + [torch.float32]


def _differentiable(samples: SyntheticSamples, start: Mapping[int, Tensor]) -> bool:
    """The blocks may hold an operation that autograd, or the samples' precision, refuses."""
    try:
        samples.slopes({key: w.clone().requires_grad_() for key, w in start.items()}, pushed=True)
    except RuntimeError:
        return False
    return True


def _descend(
    samples: SyntheticSamples,
    start: dict[int, Tensor],
    schedule: DescentSchedule,
    sparsity: float,
    progress: Progress,
) -> dict[int, Tensor]:
    steps = round(interpolate(schedule.steps_by_sparsity, sparsity))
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
        slopes = samples.slopes(weights, pushed=step % 2 == 0)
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
