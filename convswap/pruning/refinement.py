"""Refitting a classifier's last blocks together, by gradient descent under fixed masks.

These blocks hold the detectors of classes that the calibration images may never show. So they are
fitted on made-up feature maps: blends of two images' maps, half of them pushed towards a random
class. The unpruned blocks supply the targets.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.errors import InputError
from convswap.pruning.batches import Signature
from convswap.pruning.calibration import Calibration
from convswap.pruning.network import Network
from convswap.pruning.progress import Progress
from convswap.pruning.sweep import MEMORY
from convswap.pruning.tail import Tail, find_tail

_BATCH = 16
_MOST_IMAGES = 512
_STEPS = {torch.bfloat16: 600, torch.float32: 150}  # float32 steps take several times as long
_WARM_UP_STEPS = 10
_RATE = 0.006  # Adam's, as a share of the typical surviving weight
_PUSH = 0.2  # towards a class, as a share of the feature map's norm
_CHECKS = 4  # batches that decide whether the result is kept


def refine(
    network: Network,
    signature: Signature,
    calibration: Calibration,
    weights: Sequence[Tensor],
    replaced: Mapping[int, Tensor],
    generator: torch.Generator,
    progress: Progress,
) -> dict[int, Tensor]:
    """Better values for some of the pruned `weights`, or none if the model does not allow it."""
    tail, originals, pruneds = None, [], []
    for images in _image_batches(calibration):
        try:
            tape, values = network.start(signature.with_images(images))
        except InputError:  # the model takes only one batch size
            return {}
        tail = tail or find_tail(tape)
        if tail is None or not any(map(tail.owns, weights)):
            return {}
        originals.append(tail.entry_from(values, {}).bfloat16())
        pruneds.append(tail.entry_from(values, replaced).bfloat16())
        # Joining the batches briefly doubles them.
        if (
            len(originals) * _BATCH >= _MOST_IMAGES
            or 4 * len(originals) * pruneds[0].nbytes > MEMORY
        ):
            break
    if tail is None:
        return {}
    entries = torch.cat(originals), torch.cat(pruneds)
    del originals, pruneds
    owned = {id(w): replaced.get(id(w), w) for w in weights if tail.owns(w)}
    for dtype in _precisions(entries[0].device):
        # The blocks may hold an operation that autograd, or this precision, refuses.
        with contextlib.suppress(RuntimeError):
            return _descend(_Lessons(tail, entries, replaced, dtype, generator), owned, progress)
    return {}


def _image_batches(calibration: Calibration) -> Iterator[Tensor]:
    """Those images that have the first one's shape, regrouped."""
    waiting: list[Tensor] = []
    shape = None
    for load in calibration.batches:
        batch = load()
        shape = shape or batch.image.shape[1:]
        if len(batch.tensors) == 1 and batch.image.dim() == 4 and batch.image.shape[1:] == shape:
            waiting += batch.image
        while len(waiting) >= _BATCH:
            yield torch.stack(waiting[:_BATCH])
            del waiting[:_BATCH]


def _precisions(device: torch.device) -> list[torch.dtype]:
    native = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    return [torch.bfloat16] * (device.type == "cpu" and native()) + [torch.float32]


class _Lessons:
    """An endless supply of made-up inputs for the pruned blocks, and their targets."""

    def __init__(
        self,
        tail: Tail,
        entries: tuple[Tensor, Tensor],
        replaced: Mapping[int, Tensor],
        dtype: torch.dtype,
        generator: torch.Generator,
    ) -> None:
        self.dtype, self._tail, self._entries, self._generator = dtype, tail, entries, generator
        self._original, self._pruned = tail.constants({}, dtype), tail.constants(replaced, dtype)
        self._floor = entries[0].amin((0, 2, 3), keepdim=True)  # zero, after a ReLU

    def draw(self, pushed: bool) -> tuple[Tensor, Tensor, Tensor]:
        original, pruned = self._blend()
        if pushed:
            moved = (original + self._push(original)).maximum(self._floor)
            original, pruned = moved, (pruned + moved - original).maximum(self._floor)
        return pruned, *self._tail.run(original.to(self.dtype), self._original)

    def loss(self, lesson: tuple[Tensor, Tensor, Tensor], weights: Mapping[int, Tensor]) -> Tensor:
        entry, wanted_map, wanted_scores = lesson
        cast = {key: weight.to(self.dtype) for key, weight in weights.items()}
        last_map, scores = self._tail.run(entry.to(self.dtype), self._pruned | cast)
        return _distance(last_map, wanted_map) + _distance(
            _centred(scores), _centred(wanted_scores)
        )

    def _blend(self) -> list[Tensor]:
        count, _, height, width = self._entries[0].shape
        first, second = torch.randint(count, (2, _BATCH), generator=self._generator)
        regions = 4 * torch.randn(_BATCH, 1, 3, 3, generator=self._generator)
        share = F.interpolate(regions, (height, width), mode="bilinear").sigmoid()
        share = share.to(self._floor.device)
        gain = (share**2 + (1 - share) ** 2) ** -0.25  # averaging two maps weakens both
        return [(maps[first] * share + maps[second] * (1 - share)) * gain for maps in self._entries]

    def _push(self, entry: Tensor) -> Tensor:
        with torch.enable_grad():
            leaf = entry.detach().to(self.dtype).requires_grad_()
            scores = _centred(self._tail.run(leaf, self._original)[1])
            classes = torch.randint(scores.shape[1], (_BATCH, 1), generator=self._generator)
            (slope,) = torch.autograd.grad(scores.gather(1, classes.to(leaf.device)).sum(), leaf)
        return _PUSH * _norms(entry) / _norms(slope.float()).clamp_min(1e-20) * slope


def _descend(lessons: _Lessons, start: dict[int, Tensor], progress: Progress) -> dict[int, Tensor]:
    masks = {key: weight != 0 for key, weight in start.items() if weight.any()}
    if not masks:
        return {}
    weights = {key: start[key].clone().requires_grad_() for key in masks}
    groups = [
        {"params": [weights[key]], "lr": _RATE * float(start[key][mask].square().mean().sqrt())}
        for key, mask in masks.items()
    ]
    steps = _STEPS[lessons.dtype]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / _WARM_UP_STEPS, 1 - step / steps)
    )
    for step in range(steps):
        progress("Refining", step, steps)
        lesson = lessons.draw(pushed=step % 2 == 0)
        with torch.enable_grad():
            loss = lessons.loss(lesson, weights)
            slopes = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
        for (key, weight), slope in zip(weights.items(), slopes, strict=True):
            # The fused optimiser needs each gradient laid out like its weight.
            weight.grad = torch.mul(slope, masks[key], out=torch.empty_like(weight))
        optimizer.step()
        schedule.step()
    progress("Refining", steps, steps)

    # A survivor that came out as exactly zero would break the count.
    refined = {key: w.detach().where(w != 0, start[key]) for key, w in weights.items()}
    checks = (lessons.draw(pushed=check % 2 == 0) for check in range(_CHECKS))
    gain = sum(lessons.loss(one, start) - lessons.loss(one, refined) for one in checks)
    return refined if gain > 0 else {}


def _distance(actual: Tensor, wanted: Tensor) -> Tensor:
    """In angle and in length apart, because squared error shrinks the margins between classes."""
    angle = 1 - F.cosine_similarity(actual.flatten(1), wanted.flatten(1)).mean()
    return angle + (actual.norm() / wanted.norm() - 1).square()


def _centred(scores: Tensor) -> Tensor:
    return scores - scores.mean(1, keepdim=True)


def _norms(maps: Tensor) -> Tensor:
    return torch.linalg.vector_norm(maps, dim=(1, 2, 3), keepdim=True)
