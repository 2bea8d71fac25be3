"""Everything that a caller can ask for, as one typed value that is checked before any slow work."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

from convswap.support.errors import InputError, unknown
from convswap.support.progress import Progress, silent
from convswap.support.text import option
from convswap.tuning.rules import RuleSet, implementation_names, load_rules
from convswap.tuning.rules.reading import check_options

if TYPE_CHECKING:  # the command line checks its options before it imports torch
    from torch import nn

    from convswap.ir.plan import LayerDecision, Tiling

PRECISION_CHOICES = ("int8", "bfloat16", "float16", "auto")
LAYER_KINDS = ("conv2d", "conv1d", "linear")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The keywords of `optimize`, which docs/python-api.md describes."""

    force: str | None = None
    rules: RuleSet | str | os.PathLike[str] | None = None
    compress_rate: float | None = None
    preserve_energy: float | None = None
    next_power2: bool | None = None

    precision: str | None = None
    prune: float | None = None
    pattern: str | None = None
    max_drop: float | None = None
    keep: str | Iterable[str] | None = ()
    prune_layers: str | Iterable[str] | None = ()

    calibration: Any = None
    mean: Any = None
    std: Any = None
    seed: int = 0
    eval_data: Any = None
    classes: Any = None
    evaluate: Callable[[nn.Module], float] | None = None
    baseline: Any = None  # a module or a checkpoint's path, which `follow` makes a module

    # Random weights give outputs that hardly vary, or explode, so most layers would seem sensitive.
    # With this, none stays in float32 for its accuracy.
    untrained: bool = False
    progress: Progress = silent
    announce: Callable[[str], object] = str  # is told early what the report will say later

    def __post_init__(self) -> None:
        if self.force is not None and self.force not in implementation_names():
            raise InputError(unknown("implementation", str(self.force), implementation_names()))
        check_options("fft", self.options.get("fft", {}))
        # Each may be read only once, and `replace` must not read it again.
        object.__setattr__(self, "rules", self.rule_set)
        object.__setattr__(self, "keep", self.keep_globs)
        object.__setattr__(self, "prune_layers", self.layer_kinds)
        self._check_precision()
        self._check_pruning()
        if not isinstance(self.seed, Integral) or not 0 <= self.seed < 2**63:
            raise InputError(f"the seed must be a whole number from 0 up, got {self.seed!r}")
        if self.classes is not None and self.eval_data is None:
            raise InputError("classes name the folders of eval_data, which is missing")
        if self.baseline is not None and not self.evaluates:
            raise InputError(
                f"{option('baseline')} compares accuracy, so it needs {option('eval_data')}"
            )
        for name, function in (("evaluate", self.evaluate), ("progress", self.progress)):
            if function is not None and not callable(function):
                raise InputError(f"{name} must be a function, got {function!r}")

    def _check_precision(self) -> None:
        if self.precision is None:
            if not self.prunes and (self.calibration is not None or self.keep):
                raise InputError(
                    "calibration and keep apply to pruning and precision: "
                    "give prune, pattern, max_drop or precision"
                )
        elif str(self.precision).removeprefix("torch.") == "float32":
            raise InputError("precision is for lossy modes: leave it out to stay in float32")
        elif self.precision not in PRECISION_CHOICES:
            raise InputError(unknown("precision", str(self.precision), PRECISION_CHOICES))
        elif (self.compress_rate, self.preserve_energy) != (None, None):
            raise InputError(
                f"{self.precision} has no FFT: give it or the lossy FFT options, not both"
            )

    def _check_pruning(self) -> None:
        if self.prune_layers and not self.prunes:
            raise InputError("prune_layers applies to pruning: give prune, pattern or max_drop")
        if (amount := self.prune) is not None and not (_is_number(amount) and 0 <= amount < 1):
            percent = _is_number(amount) and 2 <= amount < 100
            raise InputError(
                f"the amount to prune must be at least 0 and below 1, got {amount!r}"
                + (f"; for {amount:g}% give {amount / 100:g}" if percent else "")
            )
        if self.max_drop is None:
            return
        if not _is_number(self.max_drop) or self.max_drop < 0:
            raise InputError(f"max_drop must be a number from 0 up, got {self.max_drop!r}")
        if amount is not None or self.pattern is not None:
            raise InputError("max_drop chooses how much to prune, so give no amount or pattern")
        if not self.evaluates:
            raise InputError("max_drop needs evaluation data (eval_data) or an evaluate function")

    @property
    def prunes(self) -> bool:
        return not (self.prune is None and self.pattern is None and self.max_drop is None)

    @property
    def evaluates(self) -> bool:
        return self.eval_data is not None or self.evaluate is not None

    @cached_property
    def rule_set(self) -> RuleSet:
        return self.rules if isinstance(self.rules, RuleSet) else load_rules(self.rules)

    @property
    def options(self) -> dict[str, Tiling]:
        """What is added to the tilings of each implementation."""
        fft = {n: getattr(self, n) for n in ("compress_rate", "preserve_energy", "next_power2")}
        given = {name: value for name, value in fft.items() if value is not None}
        return {"fft": given} if given else {}

    @cached_property
    def keep_globs(self) -> tuple[str, ...]:
        globs = _as_tuple(self.keep)
        if not all(isinstance(glob, str) for glob in globs):
            raise InputError(f"keep must be globs over layer names, got {self.keep!r}")
        return globs

    @cached_property
    def layer_kinds(self) -> tuple[str, ...]:
        """Those to prune, from a list or from text with commas. Empty for the usual kind."""
        kinds = " ".join(map(str, _as_tuple(self.prune_layers))).lower().replace(",", " ").split()
        for kind in kinds:
            if kind not in LAYER_KINDS:
                raise InputError(unknown("kind of layer", kind, LAYER_KINDS))
        return tuple(dict.fromkeys(kinds))

    def pin(self, decision: LayerDecision) -> str | None:
        return self.rule_set.propose(decision.name, decision.spec, decision.sparsity).pinned

    def insists_on(self, decision: LayerDecision) -> bool:
        return decision.choice.implementation == (self.force or self.pin(decision))

    def without_fft_options(self) -> Recipe:
        return replace(self, compress_rate=None, preserve_energy=None, next_power2=None)

    def labelled(self, label: str) -> Recipe:
        """With `label` after the name of each stage that it reports."""

        def progress(stage: str, done: int, total: int) -> None:
            self.progress(f"{stage}, {label}", done, total)

        return replace(self, progress=progress) if label else self


def _as_tuple(given: Any) -> tuple[Any, ...]:
    if isinstance(given, Iterable) and not isinstance(given, str):
        return tuple(given)
    return () if given is None else (given,)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
