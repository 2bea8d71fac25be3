"""The commands that need no model: `cache` and `rules`, and `inspect` and `export` for a file."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from json import loads
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from convswap.cli import options
from convswap.cli.outputs import announce, check_distinct, file_facts, write_reports
from convswap.report.terminal import print_facts, print_report
from convswap.support.cache import MOST_BYTES, SECTIONS, cache_folder, entries
from convswap.support.errors import InputError
from convswap.support.files import trying_to
from convswap.support.text import Fact, console, counted, printable
from convswap.tuning.rules import RuleSet, load_rules
from convswap.tuning.rules.reading import Options, Rule

if TYPE_CHECKING:
    from convswap.report.public import Report


def cache(
    clear: Annotated[
        bool, typer.Option("--clear", help="Delete every entry. The next run measures afresh.")
    ] = False,
) -> None:
    """Show the cache of timings and compiled kernels, or clear it."""
    facts = [Fact("folder", str(cache_folder())), Fact("limit", decimal(MOST_BYTES))]
    for section in SECTIONS:
        sizes = {path: stat.st_size for path, stat in entries(section).items()}
        if clear:
            for path in sizes:
                with trying_to(f"delete {path}"):
                    path.unlink(missing_ok=True)
        summary = f"{counted(len(sizes), 'file')}, {decimal(sum(sizes.values()))}"
        facts.append(Fact(section, f"deleted {summary}" if clear else summary))
    print_facts(facts)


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


def inspect(
    path: Annotated[
        Path,
        typer.Argument(metavar="PATH", help="A file from optimize -o, convswap.save or --json."),
    ],
    layers: options.Layers = False,
    json: options.JsonPath = None,
    html: options.HtmlPath = None,
    csv: options.CsvPath = None,
) -> None:
    """Print the report of a saved model."""
    check_distinct({"PATH": path, "--json": json, "--html": html, "--csv": csv})
    report, file = _read(path)
    try:
        print_report(report, layers, file)
    finally:
        write_reports(report, json, html, csv)


def _read(path: Path) -> tuple[Report, list[Fact]]:
    from convswap.report.public import Report

    with trying_to(f"read {path}"), path.open("rb") as file:
        start = file.read(8)
        # A saved model starts with a length, whose upper bytes are zero; text has no zeros.
        text = start + file.read() if b"{" in start and b"\0" not in start else None
    if text is None:
        from convswap.formats.saving.reading import read_report

        return read_report(path), file_facts(path)
    try:
        return Report.from_dict(loads(text)), []
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a report from convswap optimize: {error}") from error


def export(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A file from optimize -o or convswap.save.")
    ],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="DIR", help="The folder, made if it is missing."),
    ],
    name: Annotated[
        str, typer.Option(help="Of the files, the C type and its functions.")
    ] = "model",
    target: Annotated[
        str | None,
        typer.Option(help="avx2, avx512, avx512-vnni or aarch64.", show_default="this processor"),
    ] = None,
    outputs: Annotated[
        list[str] | None,
        typer.Option(
            metavar="LIST", help="Keep only these outputs, by place or name, with commas."
        ),
    ] = None,
) -> None:
    """Write a saved model as an object file and a C header, which need no torch and no Python."""
    from convswap.backends.cpu.export.sources import check_name

    check_name(name)

    from convswap.backends.cpu.export.machine import chosen_target
    from convswap.formats.exporting.writing import write
    from convswap.formats.saving.reading import ADAPTED, load

    chosen_target(target)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ADAPTED)  # its advice is for Python
        fast = load(file)
    words = [word.strip() for each in outputs or () for word in each.split(",")]
    wanted = [int(word) if word.isdecimal() else word for word in words] or None
    written = write(fast, output.expanduser(), name, target, wanted)
    facts = [Fact("Needs", f"Linux, {', '.join(written.requirements)}")]
    if written.replaced:
        layers = f"{counted(len(written.replaced), 'layer')}, such as {written.replaced[0]}"
        facts.append(Fact("Plan", f"another implementation for {layers}"))
    if written.error is not None:
        facts.append(Fact("Parity", f"passed, largest error {written.error:.1e}"))
    print_facts(facts)
    for path in written.files:
        announce(path, decimal(path.stat().st_size))
    if written.warning:
        console(sys.stderr).print(printable(written.warning), soft_wrap=True)
