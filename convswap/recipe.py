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
from convswap.support.text import IN_COMMAND, dtype_name, option
from convswap.tuning.rules import RuleSet, implementation_names, load_rules
from convswap.tuning.rules.reading import check_options

if TYPE_CHECKING:  # the command line checks its options before it imports torch
    from torch import nn

    from convswap.ir.plan import LayerDecision, Tiling

PRECISION_CHOICES = ("int8", "bfloat16", "float16", "auto")
LAYER_KINDS = ("conv2d", "conv1d", "linear")


_PRUNING, _EVALUATION = ("prune", "pattern", "max_drop"), ("eval_data", "evaluate")
_NEEDS_ONE_OF = {
    "calibration": (*_PRUNING, "precision"),
    "keep": (*_PRUNING, "precision"),
    "prune_layers": _PRUNING,
    "max_drop": _EVALUATION,
    "baseline": _EVALUATION,
    "classes": ("eval_data",),
}
# `max_drop` chooses how much to prune, and narrow layers have no FFT.
_EXCLUSIVE = [
    *(("max_drop", other) for other in ("prune", "pattern")),
    *(("precision", other) for other in ("compress_rate", "preserve_energy")),
]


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
        if dtype_name(self.precision) == "float32":
            raise InputError("precision is for lossy modes: leave it out to stay in float32")
        if self.precision not in (None, *PRECISION_CHOICES):
            kind = option("precision").rstrip("=")
            raise InputError(unknown(kind, str(self.precision), PRECISION_CHOICES))
        check_options("fft", self.options.get("fft", {}), option)
        # Each may be read only once, and `replace` must not read it again.
        object.__setattr__(self, "rules", self.rule_set)
        object.__setattr__(self, "keep", self.keep_globs)
        object.__setattr__(self, "prune_layers", self.layer_kinds)
        self._check_values()
        self._check_combination()

    def _check_values(self) -> None:
        if (amount := self.prune) is not None and not (_is_number(amount) and 0 <= amount < 1):
            percent = _is_number(amount) and 2 <= amount < 100
            raise InputError(
                f"the amount to prune must be at least 0 and below 1, got {amount!r}"
                + (f"; for {amount:g}%, write {amount / 100:g}" if percent else "")
            )
        if (drop := self.max_drop) is not None and not (_is_number(drop) and drop >= 0):
            raise InputError(f"{option('max_drop')} must be a number from 0 up, got {drop!r}")
        if not isinstance(self.seed, Integral) or not 0 <= self.seed < 2**63:
            raise InputError(f"the seed must be a whole number from 0 up, got {self.seed!r}")
        for name, function in (("evaluate", self.evaluate), ("progress", self.progress)):
            if function is not None and not callable(function):
                raise InputError(f"{name} must be a function, got {function!r}")

    def _check_combination(self) -> None:
        for keyword, partners in _NEEDS_ONE_OF.items():
            if self._gives(keyword) and not any(map(self._gives, partners)):
                typed = [each for each in partners if each != "evaluate" or not IN_COMMAND.get()]
                *others, last = map(option, typed)
                either = f"{', '.join(others)} or {last}" if others else last
                raise InputError(f"{option(keyword)} needs {either}")
        for keyword, other in _EXCLUSIVE:
            if self._gives(keyword) and self._gives(other):
                raise InputError(f"with {option(keyword)}, leave out {option(other)}")

    def _gives(self, keyword: str) -> bool:
        value = getattr(self, keyword)
        return bool(value) if keyword in ("keep", "prune_layers") else value is not None

    @property
    def prunes(self) -> bool:
        return any(map(self._gives, _PRUNING))

    @property
    def evaluates(self) -> bool:
        return any(map(self._gives, _EVALUATION))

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
