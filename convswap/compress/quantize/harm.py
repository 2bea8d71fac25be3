"""How much each layer's rounding disturbs the model's outputs, from a few backward passes.

Errors are small and independent, so their effects add up. The effect of one is its product with
the gradient of a random projection of the outputs.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from convswap.compress.analysis.outputs import comparable
from convswap.compress.analysis.spread import OutputSpread
from convswap.compress.data.batches import Batch
from convswap.compress.quantize.interception import Interception, LayerCall
from convswap.ir.quantization import Quantization
from convswap.support.errors import InputError


@dataclass
class Harm:
    """Mean squared errors of the model's outputs, in units of their spread."""

    of_input: float = 0.0
    of_weight: float = 0.0
    # For each channel of the input, from an error of one step in one value. None if unknown.
    of_one_step: Tensor | None = None


def measure_harm(
    model: nn.Module,
    rounded: Mapping[str, tuple[Tensor, Quantization]],
    batches: Sequence[Batch],
    spread: OutputSpread,
    generator: torch.Generator,
) -> tuple[dict[str, Harm], list[list[Tensor]]]:
    """Given rounded weights and their inputs' bytes by name. Also the float `model`'s outputs."""
    anchor = torch.zeros((), requires_grad=True)
    probes = {
        name: _Probe(weight - model.get_parameter(name), quantization, anchor)
        for name, (weight, quantization) in rounded.items()
    }
    watching = Interception({id(model.get_parameter(name)): p.watch for name, p in probes.items()})
    results = []
    for batch in batches:
        try:
            with torch.enable_grad():
                with watching:
                    outputs = comparable(batch.matching(model).call(model))
                projection = anchor * 0
                for index, output in enumerate(outputs):
                    if output.numel():
                        standard = spread.standardise(index, output, len(batch))
                        noise = torch.randn(standard.shape, generator=generator)
                        total = (standard * noise).where(standard.isfinite(), 0).sum()
                        projection = projection + total / (output.numel() * len(outputs)) ** 0.5
            with contextlib.suppress(RuntimeError):
                projection.backward()
        except InputError:  # the model does something that autograd refuses
            with watching:
                outputs = comparable(batch.matching(model).call(model))
        results.append([output.detach() for output in outputs])
    return {name: probe.harm(len(batches)) for name, probe in probes.items()}, results


class _Probe:
    def __init__(self, error: Tensor, quantization: Quantization, anchor: Tensor) -> None:
        self._error, self._quantization, self._anchor = error, quantization, anchor
        self._effects = {"input": 0.0, "weight": 0.0}
        self._local = Harm()
        self._of_one_step: list[Tensor] = []

    def watch(self, call: LayerCall) -> Tensor:
        x = call.input + self._anchor  # so that the gradient leaves out the tensor's other readers
        y, plain = call.run(input=x), x.detach()
        errors = {
            "input": self._quantization.round(plain, call.channel_axis).sub_(plain),
            "weight": call.run(input=plain, weight=self._error, bias=None),
        }
        self._local = Harm(_share(errors["input"], plain), _share(errors["weight"], y.detach()))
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

    def harm(self, batches: int) -> Harm:
        """A layer that no gradient reaches is judged by its own relative error."""
        if not 0 < sum(self._effects.values()) < torch.inf:
            return self._local
        of_one_step = torch.stack(self._of_one_step).mean(0) if self._of_one_step else None
        return Harm(
            self._effects["input"] / batches, self._effects["weight"] / batches, of_one_step
        )


def _share(error: Tensor, value: Tensor) -> float:
    return float((error.norm() / value.norm()).square().nan_to_num(0, 1))
