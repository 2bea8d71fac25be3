"""How much each layer's zeros or rounding would disturb the outputs, from a few backward passes.

Errors are small and independent, so their effects add up. The effect of one is its product with
the gradient of a random projection of the outputs.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from convswap.compress.calibration.layer_calls import (
    LayerCall,
    as_map,
    as_rows,
    at_pixels,
    patches,
    sample_pixels,
)
from convswap.compress.calibration.outputs import OutputSpread
from convswap.compress.calibration.recorded import RecordedModel
from convswap.compress.calibration.regression import product
from convswap.compress.calibration.tape import AtenCall, Playback
from convswap.compress.data.batches import Batch
from convswap.ir.precision import Quantization
from convswap.support.progress import Progress

LEVELS = np.linspace(0, 1, 201)  # the sparsities at which a layer's error is estimated
_SAMPLES_PER_BATCH = 1024
_MOST_CHANNELS = 1024  # whose correlations are measured
# A few images leave many channels silent, so no channel counts for less than these shares of the
# layer's average.
_LEAST_IMPORTANCE = 0.1
_LEAST_VARIANCE = 0.25
_UNPREDICTABLE = 0.1  # the share of an input's variance that its neighbours are never trusted with
_MOST_WORKERS = 4
_JITTER = 0.03  # of the weights, to see which outputs move far more than they vary


@dataclass(frozen=True)
class Sensitivity:
    importance: Tensor  # of an error in each output channel, `[group, channel, 1]`
    input_variance: Tensor  # `[group, 1, tap]`
    errors: np.ndarray  # in the model's outputs, at each of LEVELS


def from_weights(weight: Tensor, groups: int) -> Sensitivity:
    """Without data, a layer's error is the share of its weights' energy that goes."""
    rows = as_rows(weight, groups)
    errors = _removed(rows.square())
    ones = torch.ones_like(rows)
    return Sensitivity(ones[:, :, :1].clone(), ones[:, :1].clone(), errors / (errors[-1] or 1))


def measure(
    recorded: RecordedModel,
    names: Sequence[str],
    batches: Sequence[Batch],
    seed: int,
    progress: Progress,
) -> dict[str, Sensitivity]:
    """The sensitivities of those named layers that the batches reach."""
    generator = torch.Generator().manual_seed(seed)
    layers = {name: _LayerStatistics(recorded.weight(name), generator) for name in names}
    spread = _output_spread(recorded, [layer.weight for layer in layers.values()], batches, seed)
    for done, batch in enumerate(batches, 1):
        playback = recorded.playback(*recorded.start(batch), {})
        with torch.enable_grad():
            outputs = _watched_outputs(playback, layers.values())
            _backpropagate_noise(outputs, spread, len(batch), generator)
        progress("Measuring sensitivity", done, len(batches))
    reached = {name: layer for name, layer in layers.items() if layer.usable()}
    gains = [layer.gain() for layer in reached.values() if layer.gain() > 0]
    typical = float(np.median(gains)) if gains else 1.0
    # Sorting and eigenvalues use one thread each, so several layers go at once.
    with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_WORKERS)) as pool:
        results = pool.map(lambda layer: layer.sensitivity(typical), reached.values())
        return dict(zip(reached, results, strict=True))


def _output_spread(
    recorded: RecordedModel, weights: Sequence[Tensor], batches: Sequence[Batch], seed: int
) -> OutputSpread:
    generator = torch.Generator().manual_seed(seed)

    @functools.cache
    def jittered() -> dict[int, Tensor]:
        noise = (torch.randn(w.shape[1:], generator=generator).to(w.device) for w in weights)
        return {id(w): w * (1 + _JITTER * n) for w, n in zip(weights, noise, strict=True)}

    spread = OutputSpread()
    for batch in batches:
        tape, values = recorded.start(batch)
        outputs, moved = recorded.playback(tape, values, {}).finish(), []
        # After a ReLU, a channel that barely fires varies far less than an error would move it.
        if not all(output.all() for output in outputs):
            with contextlib.suppress(RuntimeError, IndexError):  # a path that depends on the data
                moved = recorded.playback(tape, values, jittered()).finish()
        spread.add(len(batch), outputs, moved)
    return spread


def _backpropagate_noise(
    outputs: Sequence[Tensor], spread: OutputSpread, images: int, generator: torch.Generator
) -> None:
    """The squared gradient of a random projection of the outputs estimates their curvature."""
    projection = torch.zeros(())
    for index, output in enumerate(outputs):
        if output.numel():
            standard = spread.standardise(index, output, images)
            noise = torch.randn(standard.shape, generator=generator).to(output.device)
            total = (standard * noise).where(standard.isfinite(), 0).sum()
            projection = projection + total / output.numel() ** 0.5
    # A layer that no gradient reaches is judged by its own relative error.
    with contextlib.suppress(RuntimeError):
        projection.backward()


def _watched_outputs(playback: Playback, layers: Iterable[_LayerStatistics]) -> list[Tensor]:
    """Finish the playback while each layer watches its calls. Empty if autograd refuses one."""
    tape = playback.tape
    watchers = {position: layer for layer in layers for position in tape.convolutions(layer.weight)}
    try:
        for position in sorted(watchers):
            playback.advance(position)
            call = tape.calls[position]
            x = playback.resolve(call.args[0]).detach()
            playback.run_next(functools.partial(watchers[position].watch, x, call))
        return playback.finish()
    except RuntimeError:
        return []


class _LayerStatistics:
    """Statistics of one layer's inputs, outputs and output gradients."""

    def __init__(self, weight: Tensor, generator: torch.Generator) -> None:
        self.weight, self._generator = weight, generator
        self._calls = 0
        self._input_variance = self._tap_covariance = self._covariance = weight.new_zeros(())
        self._output_variance = weight.new_zeros(len(weight))
        self._gradient_energy = weight.new_zeros(len(weight))
        self._coherent = self._incoherent = 0.0

    def watch(self, x: Tensor, call: AtenCall, y: Tensor) -> Tensor:
        if not y.numel():
            return y
        self._groups, self._calls = call.args[8], self._calls + 1
        channels = self.weight.shape[1]
        pixels = sample_pixels(y, _SAMPLES_PER_BATCH, self._generator)
        seen = patches(x, call.args, pixels).float()
        seen = seen - seen.mean(1, keepdim=True)
        variance = seen.square().mean(1, keepdim=True)
        self._input_variance = self._input_variance + variance
        outputs = at_pixels(y.detach(), pixels).float()
        self._output_variance += (outputs - outputs.mean(0)).square_().mean(0)
        # One group stands for all. Taps and channels are taken to correlate independently.
        by_tap = seen[0].unflatten(1, (-1, channels))
        centre = by_tap[:, by_tap.shape[1] // 2, :_MOST_CHANNELS].T[None]
        self._covariance = self._covariance + product(centre, centre)[0]
        taps = by_tap[:128].transpose(0, 1).flatten(1)
        self._tap_covariance = self._tap_covariance + taps @ taps.T
        error = as_map(self._typical_error(x.to(y.dtype), call))

        def note_gradient(gradient: Tensor) -> None:
            gradient = as_map(gradient)
            energy = gradient.square().sum((0, 2, 3)).float()
            self._gradient_energy += energy
            # Errors that agree across a map add up, and so do more damage than independent ones.
            self._coherent += float((gradient * error).sum((2, 3)).float().square().sum())
            self._incoherent += float(energy @ error.square().mean((0, 2, 3)).float())

        if not y.requires_grad:
            y = y + torch.zeros((), requires_grad=True)
        y.register_hook(note_gradient)
        return y

    def _typical_error(self, x: Tensor, call: AtenCall) -> Tensor:
        """What the output loses with the smaller weights, apart from its mean."""
        magnitude = self.weight.abs()
        smaller = (self.weight * (magnitude < magnitude.mean())).to(x.dtype)
        centred = x - x.mean((0, *range(2, x.dim())), keepdim=True)
        return call.operator(centred, smaller, None, *call.args[3:])

    def usable(self) -> bool:
        totals = (self._input_variance, self._output_variance, self._gradient_energy)
        return self._calls > 0 and all(total.isfinite().all() for total in totals)

    def gain(self) -> float:
        """The error in the model's outputs if this layer's output were all error."""
        return float((self._gradient_energy * self._output_variance).sum()) / self._calls

    def sensitivity(self, typical_gain: float) -> Sensitivity:
        variance = self._output_variance.double() / self._calls
        even = 1 / (variance + 0.01 * variance.mean() + 1e-30) / len(variance)
        gain = self.gain()
        importance = _LEAST_IMPORTANCE * gain * even + self._gradient_energy
        if gain <= 0:
            importance = typical_gain * even
        peak = float(importance.max())
        importance = (importance / peak).float().view(self._groups, -1, 1)
        inputs = self._input_variance / self._calls
        inputs = inputs + _LEAST_VARIANCE * inputs.mean() + 1e-20
        energy = as_rows(self.weight, self._groups).square() * inputs * importance
        coherence = self._coherent / self._incoherent if self._incoherent else 1.0
        errors = _removed(energy) * peak * self._irreplaceable() * coherence
        # Single channels are measured too roughly to be believed in full.
        return Sensitivity(importance.sqrt(), inputs, errors)

    def _irreplaceable(self) -> np.ndarray:
        """At each level, the share of a removed input's variance that the others cannot predict.

        Regressing on a random subset of the inputs acts like a ridge whose effective degrees of
        freedom equal the subset's size, so the eigenvalues of the correlations decide it.
        """
        spectrum = np.outer(_spectrum(self._covariance), _spectrum(self._tap_covariance)).ravel()
        spectrum = (1 - _UNPREDICTABLE) * spectrum + _UNPREDICTABLE
        ridges = np.geomspace(1e-4, 1e3, 64)
        sparsity = np.array([(ridge / (spectrum + ridge)).mean() for ridge in ridges])
        return np.interp(LEVELS, sparsity, ridges * (1 - sparsity) / sparsity)


def _spectrum(covariance: Tensor) -> np.ndarray:
    scale = covariance.diagonal().sqrt()
    varying = (scale > 0) & scale.isfinite()
    if not varying.any():
        return np.ones(1)
    correlation = (covariance / scale / scale[:, None])[varying][:, varying]
    return torch.linalg.eigvalsh(correlation).clamp_min(0).cpu().numpy()


def _removed(energy: Tensor) -> np.ndarray:
    """At each level, the sum of that share of the entries, smallest first."""
    ordered = np.sort(energy.cpu().numpy(), axis=None)
    sums = np.concatenate([[0], ordered.cumsum(dtype=np.float64)])
    return np.interp(LEVELS * len(ordered), np.arange(len(sums)), sums)


@dataclass
class RoundingSensitivity:
    """Mean squared errors of the model's outputs, in units of their spread."""

    of_input: float = 0.0
    of_weight: float = 0.0
    # For each channel of the input, from an error of one step in one value. None if unknown.
    of_one_step: Tensor | None = None


def measure_rounding(
    recorded: RecordedModel,
    rounded: Mapping[str, tuple[Tensor, Quantization]],
    batches: Sequence[Batch],
    spread: OutputSpread,
    generator: torch.Generator,
) -> tuple[dict[str, RoundingSensitivity], list[list[Tensor]]]:
    """Given rounded weights and their inputs' bytes by name. Also the float model's outputs."""
    model = recorded.model
    samples = {
        name: _RoundingEffects(weight - model.get_parameter(name), quantization)
        for name, (weight, quantization) in rounded.items()
    }
    handlers = {id(model.get_parameter(name)): each.watch for name, each in samples.items()}
    results = []
    for batch in batches:
        try:
            with torch.enable_grad():
                outputs = recorded.outputs(batch, handlers)
                shares = [output / len(outputs) ** 0.5 for output in outputs]
                _backpropagate_noise(shares, spread, len(batch), generator)
        except RuntimeError:  # an operation that autograd refuses
            outputs = recorded.outputs(batch, handlers)
        results.append([output.detach() for output in outputs])
    return {name: effects.error(len(batches)) for name, effects in samples.items()}, results


class _RoundingEffects:
    def __init__(self, error: Tensor, quantization: Quantization) -> None:
        self._error, self._quantization = error, quantization
        self._effects = {"input": 0.0, "weight": 0.0}
        self._local = RoundingSensitivity()
        self._of_one_step: list[Tensor] = []

    def watch(self, call: LayerCall) -> Tensor:
        # The sum is a new tensor, whose gradient leaves out the input's other readers.
        x = call.input + torch.zeros((), requires_grad=True)
        y, plain = call.run(input=x), x.detach()
        errors = {
            "input": self._quantization.round(plain, call.channel_axis).sub_(plain),
            "weight": call.run(input=plain, weight=self._error, bias=None),
        }
        self._local = RoundingSensitivity(
            _share(errors["input"], plain), _share(errors["weight"], y.detach())
        )
        for source, value in (("input", x), ("weight", y)):

            def note(gradient: Tensor, source: str = source) -> None:
                # Errors that agree across a map add up, but those of two channels are independent.
                effects = call.as_map(gradient * errors[source]).sum((2, 3))
                self._effects[source] += float(effects.square().sum())
                if source == "input":  # the projection is a mean over the batch
                    squares = call.as_map(gradient).square().mean((2, 3)).sum(0)
                    self._of_one_step.append(squares / self._quantization.gain.square())

            if value.requires_grad:
                value.register_hook(note)
        return y

    def error(self, batches: int) -> RoundingSensitivity:
        """A layer that no gradient reaches is judged by its own relative error."""
        if not 0 < sum(self._effects.values()) < torch.inf:
            return self._local
        of_one_step = torch.stack(self._of_one_step).mean(0) if self._of_one_step else None
        return RoundingSensitivity(
            self._effects["input"] / batches, self._effects["weight"] / batches, of_one_step
        )


def _share(error: Tensor, value: Tensor) -> float:
    return float((error.norm() / value.norm()).square().nan_to_num(0, 1))
