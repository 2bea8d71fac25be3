"""`convswap export`."""

from __future__ import annotations

import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from convswap.cli.outputs import announce
from convswap.report.columns import print_facts
from convswap.report.text import Fact, console, counted, printable
from convswap.standalone.names import check_name

Saved = Annotated[
    Path, typer.Argument(metavar="FILE", help="A file from optimize -o or convswap.save.")
]
Folder = Annotated[
    Path, typer.Option("--output", "-o", metavar="DIR", help="The folder, made if it is missing.")
]
Name = Annotated[str, typer.Option(help="Of the files, the C type and its functions.")]
TargetName = Annotated[
    str | None,
    typer.Option(help="avx2, avx512, avx512-vnni or aarch64.", show_default="this processor"),
]


def export(file: Saved, output: Folder, name: Name = "model", target: TargetName = None) -> None:
    """Write a saved model as an object file and a C header, which need no torch and no Python."""
    check_name(name)

    from convswap.exporting.writing import write
    from convswap.saving.reading import ADAPTED, load
    from convswap.standalone.processor import chosen_target

    chosen_target(target)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ADAPTED)  # its advice is for Python
        fast = load(file)
    written = write(fast, output.expanduser(), name, target)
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
