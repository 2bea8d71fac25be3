"""Outputs that any rewrite would reproduce, right or wrong, and what to compare in their place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from convswap.frontend.capture.inputs import Example
from convswap.frontend.capture.state import named_tensors, trial
from convswap.frontend.module.wrapper import plain_copy
from convswap.support.errors import some_of


def not_numbers(model: nn.Module, seen: Sequence[Sequence[Tensor]]) -> str:
    """The cause, if on every input some output holds NaN or infinity and nothing else."""

    def spoilt(values: Sequence[Tensor]) -> bool:
        lost = [each for each in values if each.numel() and not each.isfinite().any()]
        # A lone NaN or infinity beside real outputs is a placeholder, such as for a loss.
        return any(each.numel() > 1 for each in lost) or 0 < len(lost) == len(values)

    if not all(map(spoilt, seen)):
        return ""
    cause = "an output of the model is all NaN or infinite on every input, which proves nothing"
    broken = (name for name, tensor in named_tensors(model) if _holds_nan_or_infinity(tensor))
    return f"{cause}; {name} holds NaN or infinity" if (name := next(broken, "")) else cause


def _holds_nan_or_infinity(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.isfinite().all()


@torch.no_grad()
def with_lively_weights(model: nn.Module, example: Example) -> nn.Module:
    """A copy with random parameters, scaled so that each layer's output on `example` is near 1."""
    copy, generator = plain_copy(model), torch.Generator().manual_seed(0)
    for name, parameter in copy.named_parameters():
        if parameter.is_floating_point():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.dim() > 1:
                parameter.copy_(noise * (len(noise) / max(noise.numel(), 1)) ** 0.5)
            else:
                parameter.copy_(noise / 10 + (not name.endswith("bias")))

    def rescale(layer: Any, args: Any, output: Tensor) -> Tensor:
        if 0 < (size := output.float().square().mean().sqrt().item()) < float("inf"):
            for parameter in layer.parameters(recurse=False):
                parameter /= size
            return output / size
        return output

    kinds = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)
    hooks = [m.register_forward_hook(rescale) for m in copy.modules() if isinstance(m, kinds)]
    with trial(copy):
        example.run(copy)
    for hook in hooks:
        hook.remove()
    return copy


def fake_quantizer_advice(model: nn.Module) -> str:
    """Empty unless the model rounds values for quantisation-aware training."""
    names = [
        name
        for name, module in model.named_modules()
        if any("FakeQuantize" in kind.__name__ for kind in type(module).__mro__)
        and bool(getattr(module, "fake_quant_enabled", getattr(module, "enabled", True)))
    ]
    if not names:
        return ""
    return (
        f"The model has fake quantisers ({some_of(names)}), which run in PyTorch and turn any "
        "rounding difference into a whole step. Load its weights into the model as it was before "
        'prepare_qat, with strict=False, and optimise that with precision="int8"'
    )
