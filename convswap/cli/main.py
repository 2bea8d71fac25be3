"""The `convswap` command: its subcommands, and errors as short messages."""

import io
import sys
from functools import partial
from typing import Annotated, Any

import typer
from rich.text import Text
from typer.core import TyperGroup

import convswap
from convswap.cli import bench, optimize, tools
from convswap.support.errors import ConvswapError
from convswap.support.text import IN_COMMAND, console, printable


class _Commands(TyperGroup):
    """Bad input gets a message. Any other exception is a fault, and keeps its traceback."""

    def invoke(self, ctx: Any) -> Any:
        ctx.call_on_close(partial(IN_COMMAND.reset, IN_COMMAND.set(True)))
        try:
            return super().invoke(ctx)
        except ConvswapError as error:
            message = str(error)
        except (MemoryError, RuntimeError) as error:
            if not _out_of_memory(error):
                raise
            message = "out of memory; try a smaller --batch-size or --input-size"
        lines = "\n".join(map(printable, message.split("\n")))
        console(sys.stderr).print(Text.assemble(("Error: ", "bold red"), lines), soft_wrap=True)
        raise typer.Exit(1)


def _out_of_memory(error: Exception) -> bool:
    signs = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"convswap {convswap.__version__}")
        raise typer.Exit


app = typer.Typer(
    name="convswap",
    cls=_Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Start with: convswap optimize resnet50 --prune 0.5",
)


@app.callback(help=convswap.__doc__)
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    # A layer's name may hold letters that the terminal's encoding lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


for command in (
    optimize.optimize,
    optimize.prune,
    tools.inspect,
    tools.export,
    tools.rules,
    tools.cache,
):
    app.command()(command)
app.add_typer(bench.app, name="bench")
