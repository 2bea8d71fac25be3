"""`convswap rules`."""

from __future__ import annotations

from collections.abc import Iterator

from rich.text import Text

from convswap.cli import options
from convswap.report.layout import labelled, paragraph
from convswap.report.text import Fact, console
from convswap.selection.rules import RuleSet, load_rules
from convswap.selection.rules_file import Options, Rule


def rules(rules: options.Rules = None) -> None:
    """List the rules in force: which implementations are timed on which layers."""
    screen = console()
    for line in _lines(load_rules(rules), screen.width):
        screen.print(line, soft_wrap=True)


def _lines(rule_set: RuleSet, width: int) -> Iterator[Text]:
    if rule_set.excluded:
        yield from labelled([Fact("excluded", ", ".join(rule_set.excluded))], width)
    for pin in rule_set.pins:
        text = f"{', '.join(pin.layers)} to {pin.implementation}{_options(pin.options)}"
        yield from labelled([Fact("pinned", text)], width)
    builtin = load_rules().rules
    for rule in sorted(rule_set.rules, key=lambda rule: rule.implementation):
        origin = "" if rule in builtin else f" (from {rule.source})"
        text = f"{_when(rule)}{_options(rule.options)}{origin}"
        yield from labelled([Fact(rule.implementation, text)], width)
        if rule.why:
            yield from (Text(line, "dim") for line in paragraph(" " * 15, rule.why, width))


def _when(rule: Rule) -> str:
    if not rule.enabled:
        return "only when forced or pinned"
    return ", ".join(map(str, rule.conditions)) or "always"


def _options(chosen: Options) -> str:
    settings = ", ".join(f"{name} = {str(value).lower()}" for name, value in chosen.items())
    return f"; with {settings}" if settings else ""
