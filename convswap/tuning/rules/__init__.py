"""Which implementations are worth timing on a layer. Imports no torch."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from convswap.support.errors import ConvswapError
from convswap.support.text import names_layer
from convswap.tuning.rules.reading import Options, Pin, Rule, read_rule_file

if TYPE_CHECKING:
    from convswap.ir.spec import ConvSpec


@dataclass(frozen=True)
class Proposal:
    """What the rules say about one layer. A pinned or excluded layer has one implementation."""

    implementations: dict[str, Options]
    ruled_out: dict[str, str] = field(default_factory=dict)
    pinned: str | None = None
    excluded: bool = False


@dataclass(frozen=True)
class RuleSet:
    rules: tuple[Rule, ...]
    pins: tuple[Pin, ...] = ()
    excluded: tuple[str, ...] = ()

    def propose(self, layer_name: str, spec: ConvSpec, sparsity: float) -> Proposal:
        """Exclusions come first, then the first pin that matches, then the rules."""
        if self.excludes(layer_name):
            return Proposal({"torch": {}}, excluded=True)
        for pin in self.pins:
            if any(names_layer(pattern, layer_name) for pattern in pin.layers):
                return Proposal({pin.implementation: dict(pin.options)}, pinned=pin.implementation)
        proposed: dict[str, Options] = {}
        ruled_out: dict[str, str] = {}
        for name in dict.fromkeys(rule.implementation for rule in self.rules):
            enabled = [r for r in self.rules if r.implementation == name and r.enabled]
            nearest = min(enabled, key=lambda rule: rule.distance(spec, sparsity), default=None)
            if nearest is None:
                ruled_out[name] = "runs only when forced or pinned"
            elif unmet := nearest.unmet(spec, sparsity):
                ruled_out[name] = f"its rule needs {unmet[0]}"
            else:
                proposed[name] = dict(nearest.options)
        return Proposal(proposed, ruled_out)

    def excludes(self, layer_name: str) -> bool:
        return any(names_layer(pattern, layer_name) for pattern in self.excluded)

    def unmatched(self, layer_names: Iterable[str]) -> list[str]:
        """Patterns of pins and exclusions that name no layer: most likely typing mistakes."""
        names = list(layer_names)
        patterns = [*self.excluded, *(pattern for pin in self.pins for pattern in pin.layers)]
        return [p for p in patterns if not any(names_layer(p, name) for name in names)]


def load_rules(path: str | os.PathLike[str] | None = None) -> RuleSet:
    """The built-in rules. Those in `path` replace them, implementation by implementation."""
    builtin = _builtin_rules()
    if path is None:
        return RuleSet(builtin)
    own = read_rule_file(Path(path).expanduser(), implementation_names())
    replaced = {rule.implementation for rule in own.rules}
    kept = tuple(rule for rule in builtin if rule.implementation not in replaced)
    return RuleSet(kept + own.rules, own.pins, own.excluded)


def implementation_names() -> list[str]:
    """The names that users may force or pin: one for each built-in rule file."""
    return [path.stem for path in _builtin_files()]


def _builtin_files() -> list[Path]:
    package = Path(__file__).resolve().parents[2]
    # A wheel carries the files inside the package; a checkout keeps them beside it.
    for folder in (package / "builtin_rules", package.parent / "rules"):
        if (folder / "torch.toml").is_file():
            return sorted(folder.glob("*.toml"))
    raise ConvswapError("the built-in rule files are missing; reinstall convswap")


@cache
def _builtin_rules() -> tuple[Rule, ...]:
    names = implementation_names()
    return tuple(rule for path in _builtin_files() for rule in read_rule_file(path, names).rules)
