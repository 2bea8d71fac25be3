"""Reads one rule file and refuses anything in it that would be misunderstood."""

from __future__ import annotations

import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from convswap.support.errors import InputError, unknown
from convswap.support.files import read_typed_file
from convswap.tuning.rules.conditions import CONDITION_KEYS, Condition, Range, parse_condition

if TYPE_CHECKING:
    from convswap.ir.spec import ConvSpec

RULES_VERSION = 1
Options = dict[str, int | float | str | bool]

_NUMBER = (int, float)
_FILE_KEYS = ("version", "exclude", "pin", "rule")
_RULE_KEYS = ("implementation", "why", "enabled", "options", *CONDITION_KEYS)
_PIN_KEYS = ("implementation", "layers", "options")
_OPTIONS: dict[str, dict[str, tuple[tuple[type, ...], Callable[[Any], bool], str]]] = {
    "fft": {
        "compress_rate": (_NUMBER, lambda n: 0 <= n < 100, "is a percentage from 0 to below 100"),
        "preserve_energy": (_NUMBER, lambda n: 0 < n <= 100, "is a percentage above 0, up to 100"),
        "next_power2": ((bool,), lambda _: True, "must be true or false"),
    }
}


@dataclass(frozen=True)
class Rule:
    """Proposes an implementation for the layers that meet all of its conditions."""

    implementation: str
    conditions: tuple[Condition, ...]
    options: Options
    enabled: bool
    why: str
    source: Path

    def unmet(self, spec: ConvSpec, sparsity: float) -> list[Condition]:
        return [each for each in self.conditions if not each.holds(spec, sparsity)]

    def distance(self, spec: ConvSpec, sparsity: float) -> tuple[int, int]:
        """A rule for another kind of layer is further away than one whose thresholds are missed."""
        unmet = self.unmet(spec, sparsity)
        return sum(not isinstance(each, Range) for each in unmet), len(unmet)


@dataclass(frozen=True)
class Pin:
    layers: tuple[str, ...]
    implementation: str
    options: Options


@dataclass(frozen=True)
class RuleFile:
    rules: tuple[Rule, ...]
    pins: tuple[Pin, ...]
    excluded: tuple[str, ...]


def read_rule_file(path: Path, implementations: Collection[str]) -> RuleFile:
    with _located(f"rule file {path}"):
        document = _read_toml(path)
        version = document.get("version", RULES_VERSION)
        if type(version) is not int or version != RULES_VERSION:
            raise InputError(f"this convswap reads version {RULES_VERSION}, not {version!r}")
        _check_keys(document, _FILE_KEYS)
        rules, pins = [], []
        for number, table in enumerate(_tables(document, "rule"), 1):
            with _located(f"rule {number}"):
                rules.append(_parse_rule(table, implementations, path))
        for number, table in enumerate(_tables(document, "pin"), 1):
            with _located(f"pin {number}"):
                pins.append(_parse_pin(table, implementations))
        return RuleFile(tuple(rules), tuple(pins), _patterns(document, "exclude"))


def check_options(
    implementation: str, options: Mapping[str, Any], spelt: Callable[[str], str] = str
) -> None:
    """Raise unless `implementation` takes these options with these values."""
    if options and implementation not in _OPTIONS:
        raise InputError(f"{implementation} takes no options")
    for name, value in options.items():
        if name not in _OPTIONS[implementation]:
            raise InputError(unknown("option", name, _OPTIONS[implementation]))
        types, holds, wanted = _OPTIONS[implementation][name]
        if type(value) not in types or not holds(value):
            raise InputError(f"{spelt(name)} {wanted}, got {value!r}")


@contextmanager
def _located(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_typed_file(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"not valid TOML: {error}") from None


def _check_keys(table: Mapping[str, Any], allowed: Collection[str]) -> None:
    for key in table:
        if key in allowed:
            continue
        if key in _FILE_KEYS:
            raise InputError(f"{key!r} belongs at the top of the file, above the first table")
        raise InputError(unknown("key", key, allowed))


def _tables(document: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
    tables = document.get(key, [])
    if not isinstance(tables, list) or not all(isinstance(each, dict) for each in tables):
        raise InputError(f"start each {key} with [[{key}]], in double brackets")
    return tables


def _patterns(table: Mapping[str, Any], key: str) -> tuple[str, ...]:
    value = table.get(key, [])
    patterns = value if isinstance(value, list) else [value]
    if not all(isinstance(pattern, str) and pattern for pattern in patterns):
        raise InputError(f'{key} must list layer names in quotes, as in {key} = ["layer1.*"]')
    return tuple(patterns)


def _implementation(table: Mapping[str, Any], known: Collection[str]) -> tuple[str, Options]:
    if "implementation" not in table:
        raise InputError("the key 'implementation' is missing")
    name, options = str(table["implementation"]), table.get("options", {})
    if name not in known:
        raise InputError(unknown("implementation", name, known))
    if not isinstance(options, dict):
        raise InputError("options must be a table, as in options = { next_power2 = true }")
    check_options(name, options)
    return name, options


def _parse_rule(table: Mapping[str, Any], known: Collection[str], source: Path) -> Rule:
    _check_keys(table, _RULE_KEYS)
    name, options = _implementation(table, known)
    conditions = tuple(parse_condition(k, v) for k, v in table.items() if k in CONDITION_KEYS)
    enabled = table.get("enabled", True)
    if not isinstance(enabled, bool):
        raise InputError(f"enabled must be true or false, got {enabled!r}")
    if conditions and not enabled:
        raise InputError(
            "a rule with enabled = false turns the implementation off; it takes no conditions"
        )
    if name == "torch" and (conditions or not enabled):
        raise InputError("torch always competes; use a [[pin]] to choose for a layer")
    return Rule(name, conditions, options, enabled, str(table.get("why", "")), source)


def _parse_pin(table: Mapping[str, Any], known: Collection[str]) -> Pin:
    _check_keys(table, _PIN_KEYS)
    layers = _patterns(table, "layers")
    if not layers:
        raise InputError("the key 'layers' is missing or empty")
    return Pin(layers, *_implementation(table, known))
