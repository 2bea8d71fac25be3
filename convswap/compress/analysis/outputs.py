"""Finding the tensors and the class scores in whatever a model returns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from convswap.frontend.capture.structure import flatten


def float_tensors(output: Any) -> list[Tensor]:
    return [tensor for tensor in flatten(output)[0] if tensor.is_floating_point()]


def class_scores(output: Any, images: int) -> Tensor | None:
    """A classifier's `[image, class]` log-probabilities, or None for any other kind of output."""
    if isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    tensors = float_tensors(output)
    if not tensors or tensors[0].dim() < 2:
        return None
    scores = tensors[0].detach().cpu().double()
    if len(scores) != images or scores.shape[1] < 2 or scores.numel() != images * scores.shape[1]:
        return None
    scores = scores.flatten(1)
    return (_log(scores) if _are_probabilities(scores) else scores).log_softmax(1)


def comparable(output: Any) -> list[Tensor]:
    """The output's tensors, with a final softmax undone: it hides all but the largest scores."""
    return [
        _log(tensor) - _log(tensor).mean(1, keepdim=True) if _are_probabilities(tensor) else tensor
        for tensor in float_tensors(output)
    ]


def _are_probabilities(scores: Tensor) -> bool:
    if scores.dim() != 2 or scores.shape[1] < 2:
        return False
    return bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-3).all())


def _log(probabilities: Tensor) -> Tensor:
    return probabilities.double().clamp_min(1e-30).log()
