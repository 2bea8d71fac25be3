"""`convswap bench`. Nothing here imports torch until a command runs."""

import typer

from convswap.cli.bench.conv import conv, layers
from convswap.cli.bench.models import models

app = typer.Typer(
    help="Measure what wins on this machine: one convolution, single layers or whole models.",
    no_args_is_help=True,
)
for command in (conv, layers, models):
    app.command()(command)
