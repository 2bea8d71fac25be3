"""The arguments that every lossy step takes, checked before any slow work."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from torch import nn

from convswap.compress.analysis.layers import PRUNABLE
from convswap.support.errors import InputError
from convswap.support.progress import Progress
from convswap.support.suggest import unknown


@dataclass(frozen=True, kw_only=True)
class CompressionOptions:
    example_inputs: Any = None
    precision: str | None = None
    calibration: Any = None
    keep: str | Iterable[str] | None = ()
    prune_layers: str | Iterable[str] | None = ()
    mean: Any = None
    std: Any = None
    seed: int = 0
    progress: Progress | None = None
    eval_data: Any = None
    classes: Any = None
    evaluate: Callable[[nn.Module], float] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.seed, Integral) or not 0 <= self.seed < 2**63:
            raise InputError(f"the seed must be a whole number from 0 up, got {self.seed!r}")
        if self.classes is not None and self.eval_data is None:
            raise InputError("classes are given without an evaluation folder (--eval)")
        for name in ("evaluate", "progress"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise InputError(f"{name} must be a function, got {getattr(self, name)!r}")

    def keep_globs(self) -> list[str]:
        several = isinstance(self.keep, Iterable) and not isinstance(self.keep, str)
        globs: list[Any] = list(self.keep or ()) if several or self.keep is None else [self.keep]
        if not all(isinstance(glob, str) for glob in globs):
            raise InputError(f"keep must be globs over layer names, got {self.keep!r}")
        return globs

    def chosen_kinds(self) -> list[str]:
        """Keys of PRUNABLE, from a list or from text with commas. Empty for the usual kind."""
        given = self.prune_layers
        names = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        typed = " ".join(str(name) for name in names if name is not None)
        kinds = typed.lower().replace(",", " ").split()
        for kind in kinds:
            if kind not in PRUNABLE:
                raise InputError(unknown("kind of layer", kind, list(PRUNABLE)))
        return list(dict.fromkeys(kinds))
