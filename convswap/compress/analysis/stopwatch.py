"""What a search needs to know of this machine's speed. The pipeline measures it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import nn


@dataclass(frozen=True)
class LayerSeconds:
    """All calls of one layer, timed in turns. Infinite where no such kernel may run it."""

    sparse: float
    dense: float


class Stopwatch(Protocol):
    def layers(self, model: nn.Module) -> dict[int, LayerSeconds]:
        """By the id of each weight whose layer would be swapped."""

    def models(self, models: Sequence[nn.Module]) -> list[float]:
        """The seconds of a call of each once it is optimised, timed in turns."""
