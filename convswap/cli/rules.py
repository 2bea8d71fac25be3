"""`convswap rules`."""

from __future__ import annotations

from collections.abc import Iterator

from convswap.cli import options
from convswap.report.columns import print_facts
from convswap.report.text import Fact
from convswap.tuning.rules.reading import Options, Rule
from convswap.tuning.rules.ruleset import RuleSet, load_rules


def rules(rules: options.Rules = None) -> None:
    """List the rules in force: which implementations are timed on which layers."""
    print_facts(list(_facts(load_rules(rules))))


def _facts(rule_set: RuleSet) -> Iterator[Fact]:
    if rule_set.excluded:
        yield Fact("excluded", ", ".join(rule_set.excluded))
    for pin in rule_set.pins:
        layers = ", ".join(pin.layers)
        yield Fact("pinned", f"{layers} to {pin.implementation}{_options(pin.options)}")
    builtin = load_rules().rules
    for rule in sorted(rule_set.rules, key=lambda rule: rule.implementation):
        origin = "" if rule in builtin else f" (from {rule.source})"
        yield Fact(rule.implementation, f"{_when(rule)}{_options(rule.options)}{origin}")
        if rule.why:
            yield Fact("", rule.why)


def _when(rule: Rule) -> str:
    if not rule.enabled:
        return "only when forced or pinned"
    return ", ".join(map(str, rule.conditions)) or "always"


def _options(chosen: Options) -> str:
    settings = ", ".join(f"{name} = {str(value).lower()}" for name, value in chosen.items())
    return f"; with {settings}" if settings else ""
