"""Pruning one layer, so that on the pruned network's inputs it gives the original's outputs."""

import math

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
from convswap.compress.calibration.regression import Regression, Samples, cosine_waves
from convswap.compress.calibration.sensitivity import Sensitivity
from convswap.compress.calibration.tape import Slot, Tape, aten
from convswap.compress.calibration.walk import LayerWalk, PausedBatch
from convswap.compress.prune.solver import Effort, Quota, reconstruct, survivors

LARGEST_COVARIANCE = 6144**2
_SAMPLES_BY_FREQUENCY = 1 / 3  # of those that the exact covariance would take
_FEW_PIXELS, _FEW_PIXELS_PER_FILTER = 10000, 20
_LARGEST_RESCALING = 4.0
# Part of a residual sum's spread is drift that no weights can predict, so matching all of it would
# amplify noise. Chosen on held-out calibration photographs.
RESCALING_POWER_FOR_SUMS = 0.3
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


class LayerFit:
    """What a walk saw at one layer, from which the layer can be pruned by any number of zeros."""

    def __init__(
        self,
        tape: Tape,
        weight: Tensor,
        effort: Effort,
        distinct_images: int,
        generator: torch.Generator,
    ) -> None:
        self.weight, self._effort, self._generator = weight, effort, generator
        self.data: Regression | None = None
        self._groups = tape.calls[tape.convolutions(weight)[0]].args[8]
        self._offset, self._aims_at_sum = _offset(tape, weight), False
        self._pixels = sum(tape.output_pixels(weight))
        self._doubt = min(scarcity(len(weight), distinct_images * self._pixels), 1) ** 3
        taps, channels = weight[0].numel(), weight.shape[1]
        self._by_frequency = self._groups == 1 and taps > max(effort.most_exact_taps, channels)
        entries = taps * (channels if self._by_frequency else self._groups * taps)
        self._too_wide = entries > LARGEST_COVARIANCE

    def observe(self, walk: LayerWalk) -> None:
        """Set `data`, unless the layer is too wide to be fitted or the samples are of no use."""
        effort, weight = self._effort, self.weight
        count = effort.samples_per_tap * weight[0].numel()
        if self._by_frequency:
            count = math.ceil(count * _SAMPLES_BY_FREQUENCY)
        count = max(count, effort.least_samples)
        images = min(max(math.ceil(count / self._pixels), effort.images // 4), effort.images)
        self._share = min(count / (self._pixels * max(walk.admit(weight, images), 1)), 1)
        if self._too_wide:
            return
        samples, centred = self._patches_and_targets(walk), self._offset is not None
        if self._by_frequency:
            waves = cosine_waves(*as_map(weight).shape[2:]).to(weight.device)
            self.data = Regression.by_frequency(samples, centred, as_rows(weight, 1), waves)
        else:
            self.data = Regression.exact(samples, centred)

    def prune(self, quota: Quota, sensitivity: Sensitivity) -> dict[int, Tensor]:
        """The new weights, and the offset that goes with them, by the ids of the old."""
        assert self.data is not None
        rows, importance = as_rows(self.weight, self._groups), sensitivity.importance
        rows = reconstruct(rows, self.data, importance, quota, self._effort, self._doubt)
        return self._matched(self.data, as_weight(rows, self.weight), rows)

    def mask(self, walk: LayerWalk, quota: Quota, sensitivity: Sensitivity) -> dict[int, Tensor]:
        """Without `data`: prune by magnitude, and match the statistics if they can be measured."""
        masked = by_magnitude(self.weight, quota, sensitivity)
        if self._too_wide:
            samples = self._outputs_and_targets(walk, masked)
            if outputs := Regression.exact(samples, self._offset is not None):
                return self._matched(outputs, masked, masked.new_ones(len(masked), 1, 1))
        return {id(self.weight): masked}

    def _matched(self, data: Regression, weight: Tensor, rows: Tensor) -> dict[int, Tensor]:
        """Give each output channel the mean and spread of its target; it is `rows` times inputs."""
        squares = (data.inputs.times(rows) * rows).sum(2, keepdim=True)
        scale = (data.target_squares / squares).sqrt().nan_to_num(1.0, 1.0)
        if self._aims_at_sum:
            scale = scale**RESCALING_POWER_FOR_SUMS
        scale = scale.clamp(1 / _LARGEST_RESCALING, _LARGEST_RESCALING)
        replaced = {id(self.weight): weight.mul_(scale.view(-1, *[1] * (weight.dim() - 1)))}
        if self._offset is not None:
            tensor, sign = self._offset
            shift = data.target_mean - scale * (rows @ data.input_mean)
            replaced[id(tensor)] = tensor + sign * shift.flatten()
        return replaced

    def _patches_and_targets(self, walk: LayerWalk) -> Samples:
        for paused in walk.visits(self.weight):
            call = paused.changed.tape.calls[paused.changed.position]
            pixels, targets = self._targets(paused)
            inputs = patches(paused.changed.resolve(call.args[0]), call.args, pixels)
            yield inputs, targets.unflatten(1, (self._groups, -1)).transpose(0, 1)

    def _outputs_and_targets(self, walk: LayerWalk, weight: Tensor) -> Samples:
        for paused in walk.visits(self.weight):
            call = paused.changed.tape.calls[paused.changed.position]
            x, _, _, *rest = paused.changed.resolve(call.args)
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
