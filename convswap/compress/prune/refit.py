"""Pruning one layer, so that on the pruned network's inputs it gives the original's outputs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from convswap.compress.calibration.layer_calls import (
    as_map,
    as_rows,
    as_weight,
    at_pixels,
    patches,
    sample_pixels,
)
from convswap.compress.calibration.regression import Regression, cosine_waves
from convswap.compress.calibration.sensitivity import Sensitivity
from convswap.compress.calibration.tape import Slot, Tape, aten
from convswap.compress.calibration.walk import LayerWalk, PausedBatch
from convswap.compress.prune.solver import Effort, Quota, reconstruct, survivors

_LARGEST_COVARIANCE = 6144**2
_SAMPLES_BY_FREQUENCY = 1 / 3  # of those that the exact covariance would take
_FEW_PIXELS, _FEW_PIXELS_PER_FILTER = 10000, 20
_LARGEST_RESCALING = 4.0
# Part of a residual sum's spread is drift that no weights can predict, so matching all of it would
# amplify noise. Chosen on held-out calibration photographs.
_RESCALING_POWER_FOR_SUMS = 0.3
_BATCH_NORMS = (aten.native_batch_norm.default, aten.cudnn_batch_norm.default)
_ADDITIONS = (aten.add.Tensor, aten.add_.Tensor)


def scarcity(filters: int, pixels: float) -> float:
    """From 1 up, a layer sees too few output pixels to be fitted on them alone.

    They are counted in distinct images: crops and collages add samples, but no new subjects.
    """
    return min(_FEW_PIXELS, _FEW_PIXELS_PER_FILTER * filters) / max(pixels, 1)


def by_magnitude(weight: Tensor, quota: Quota, sensitivity: Sensitivity) -> Tensor:
    rows = as_rows(weight, len(sensitivity.importance))
    scores = rows.abs() * sensitivity.input_variance.sqrt() * sensitivity.importance.sqrt()
    return as_weight(rows.where(survivors(scores, rows != 0, quota), 0), weight)


@dataclass(frozen=True)
class LayerFit:
    """What the walk saw at one layer. It serves any number of zeros."""

    weight: Tensor
    data: Regression
    offset: tuple[Tensor, int] | None
    aims_at_sum: bool
    doubt: float

    def prune(self, quota: Quota, sensitivity: Sensitivity, effort: Effort) -> dict[int, Tensor]:
        """The new weights, and the offset that goes with them, by the ids of the old."""
        rows = as_rows(self.weight, len(self.data.cross))
        rows = reconstruct(rows, self.data, sensitivity.importance, quota, effort, self.doubt)
        return self.matched(as_weight(rows, self.weight), rows)

    def matched(self, weight: Tensor, rows: Tensor) -> dict[int, Tensor]:
        """Give each output channel the mean and spread of its target; it is `rows` times inputs."""
        squares = (self.data.inputs.times(rows) * rows).sum(2, keepdim=True)
        scale = (self.data.target_squares / squares).sqrt().nan_to_num(1.0, 1.0)
        if self.aims_at_sum:
            scale = scale**_RESCALING_POWER_FOR_SUMS
        scale = scale.clamp(1 / _LARGEST_RESCALING, _LARGEST_RESCALING)
        replaced = {id(self.weight): weight.mul_(scale.view(-1, *[1] * (weight.dim() - 1)))}
        if self.offset is not None:
            tensor, sign = self.offset
            shift = self.data.target_mean - scale * (rows @ self.data.input_mean)
            replaced[id(tensor)] = tensor + sign * shift.flatten()
        return replaced


class Refit:
    def __init__(
        self,
        walk: LayerWalk,
        tape: Tape,
        weight: Tensor,
        effort: Effort,
        distinct_images: int,
        generator: torch.Generator,
    ) -> None:
        self._walk, self._weight, self._generator = walk, weight, generator
        calls = [tape.calls[position] for position in tape.convolutions(weight)]
        self._groups, self._offset = calls[0].args[8], _offset(tape, weight)
        self._aims_at_sum = False
        taps, channels = weight[0].numel(), weight.shape[1]
        self._by_frequency = self._groups == 1 and taps > max(effort.most_exact_taps, channels)
        entries = taps * (channels if self._by_frequency else self._groups * taps)
        self._too_wide = entries > _LARGEST_COVARIANCE
        pixels = sum(tape.shapes[call.results[0]][2:].numel() for call in calls if call.results[0])
        self._doubt = min(scarcity(len(weight), distinct_images * pixels), 1) ** 3
        samples = effort.samples_per_tap * taps
        if self._by_frequency:
            samples = math.ceil(samples * _SAMPLES_BY_FREQUENCY)
        samples = max(samples, effort.least_samples)
        images = min(max(math.ceil(samples / pixels), effort.images // 4), effort.images)
        self._share = min(samples / (pixels * max(walk.admit(weight, images), 1)), 1)

    def observe(self) -> LayerFit | None:
        """None if the layer is too wide to be fitted, or the data is of no use."""
        if self._too_wide:
            return None
        samples, centred = self._patches_and_targets(), self._offset is not None
        if self._by_frequency:
            waves = cosine_waves(*as_map(self._weight).shape[2:]).to(self._weight.device)
            data = Regression.by_frequency(samples, centred, as_rows(self._weight, 1), waves)
        else:
            data = Regression.exact(samples, centred)
        return None if data is None else self._fit(data)

    def without_fit(self, quota: Quota, sensitivity: Sensitivity) -> dict[int, Tensor]:
        """A mask by magnitude, and the original's statistics if they can be measured."""
        masked = by_magnitude(self._weight, quota, sensitivity)
        if self._too_wide:
            samples = self._outputs_and_targets(masked)
            if outputs := Regression.exact(samples, self._offset is not None):
                return self._fit(outputs).matched(masked, masked.new_ones(len(masked), 1, 1))
        return {id(self._weight): masked}

    def _fit(self, data: Regression) -> LayerFit:
        return LayerFit(self._weight, data, self._offset, self._aims_at_sum, self._doubt)

    def _patches_and_targets(self) -> Iterator[tuple[Tensor, Tensor]]:
        for paused in self._walk.visits(self._weight):
            call = paused.changed.tape.calls[paused.changed.position]
            pixels, targets = self._targets(paused)
            inputs = patches(paused.changed.resolve(call.args[0]), call.args, pixels)
            yield inputs, targets.unflatten(1, (self._groups, -1)).transpose(0, 1)

    def _outputs_and_targets(self, weight: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for paused in self._walk.visits(self._weight):
            x, _, _, *rest = paused.changed.resolve(
                paused.changed.tape.calls[paused.changed.position].args
            )
            pixels, targets = self._targets(paused)
            outputs = at_pixels(aten.convolution(x.float(), weight, None, *rest), pixels)
            yield outputs.T.unsqueeze(2), targets.T.unsqueeze(2)

    def _targets(self, paused: PausedBatch) -> tuple[Tensor, Tensor]:
        """Some of the output's pixels, and what the weights alone should produce there."""
        tape, position = paused.original.tape, paused.original.position
        bias = paused.original.resolve(tape.calls[position].args[2])
        y = paused.original.run_next()
        count = math.ceil(self._share * y.numel() / y.shape[1])
        pixels = sample_pixels(y, count, self._generator)
        targets = at_pixels(y, pixels).float() - (0 if bias is None else bias)
        if shortcut := _shortcut(tape, position):
            slot, gain = shortcut
            wanted, actual = paused.original.values[slot], paused.changed.values[slot]
            if actual.shape == wanted.shape:
                drift = at_pixels(wanted, pixels).float() - at_pixels(actual, pixels)
                targets += drift * gain
                self._aims_at_sum = True
        return pixels, targets


def _offset(tape: Tape, weight: Tensor) -> tuple[Tensor, int] | None:
    """A tensor that shifts this layer's output and nothing else, and the sign of its effect."""
    calls = [tape.calls[position] for position in tape.convolutions(weight)]
    biases = [call.args[2] for call in calls]
    means = [
        getattr(tape.norms.get(slot), "running_mean", None) if tape.only_reader(slot) else None
        for slot in (call.results[0] for call in calls)
        if slot
    ]
    for tensors, sign in ((biases, 1), (means, -1)):
        first = tensors[0]
        if (
            isinstance(first, Tensor)
            and first.shape == weight.shape[:1]
            and all(tensor is first for tensor in tensors)
            and len(tape.constant_readers[id(first)]) == len(calls)
        ):
            return first, sign
    return None


def _shortcut(tape: Tape, position: int) -> tuple[Slot, Tensor | float] | None:
    """The branch that this layer's output is added to, and how to undo any BatchNorm between.

    Aiming at the sum lets the layer make up for the error that the branch has gathered.
    """
    output = tape.calls[position].results[0]
    reader = tape.only_reader(output)
    undo: Tensor | float = 1.0
    if reader and reader.operator in _BATCH_NORMS:
        _, gamma, _, _, variance, training, _, epsilon = reader.args
        if training or isinstance(gamma, Slot) or not isinstance(variance, Tensor):
            return None
        gamma = torch.ones_like(variance) if gamma is None else gamma
        # A channel that BatchNorm all but mutes is not asked to speak up.
        inverse = gamma / (gamma.square() + 0.01 * gamma.square().mean() + 1e-20)
        undo, output = inverse * (variance + epsilon).sqrt(), reader.results[0]
        reader = tape.only_reader(output)
    if not output or not reader or reader.operator not in _ADDITIONS or reader.kwargs:
        return None
    branch = reader.args[1] if reader.args[0] == output else reader.args[0]
    ready = isinstance(branch, Slot) and tape.births[branch] < position
    return (branch, undo) if ready and tape.shapes[branch] == tape.shapes[output] else None
