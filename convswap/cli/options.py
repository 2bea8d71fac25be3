"""Options that several commands share. Each is checked as it is parsed, before any slow import."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from convswap.support.errors import InputError, unknown
from convswap.support.files import check_writable
from convswap.tuning.rules import implementation_names, load_rules
from convswap.tuning.rules.reading import check_options

DTYPES = ("float32", "float16", "bfloat16", "float64")

MODEL_PANEL = "Model and input"
MACHINE_PANEL = "Machine"
CHOICE_PANEL = "Choice of implementations"
PRUNING_PANEL = "Pruning and int8 (lossy)"
OUTPUT_PANEL = "Output"


class ImageSize(NamedTuple):
    channels: int | None  # None leaves them to the model
    height: int
    width: int


def parse_input_size(text: str) -> ImageSize:
    parts = re.split(r"\s*[x,\N{MULTIPLICATION SIGN}]\s*|\s+", text.strip().lower())
    if len(parts) > 3 or not all(re.fullmatch(r"0*[1-9][0-9]{0,8}", part) for part in parts):
        hint = " The batch goes in --batch-size." if len(parts) == 4 else ""
        raise InputError(
            f"--input-size takes 224, HxW or CxHxW in whole numbers above 0, got {text!r}.{hint}"
        )
    numbers = [int(part) for part in parts]
    return ImageSize(numbers[0] if len(numbers) == 3 else None, numbers[-2:][0], numbers[-1])


def _input_sizes(texts: list[str] | None) -> list[str]:
    for text in texts or ():
        parse_input_size(text)
    return texts or []


def _input_size(text: str | None) -> str | None:
    if text is not None:
        parse_input_size(text)
    return text


def _fraction(amount: float | None) -> float | None:
    if amount is None or 0 <= amount < 1:
        return amount
    hint = f" For {amount:g}%, write {amount / 100:g}." if 2 <= amount < 100 else ""
    raise InputError(
        f"--prune is the fraction of conv weights to zero, from 0 to below 1, got {amount:g}.{hint}"
    )


def _implementation(name: str | None) -> str | None:
    if name is not None and name not in implementation_names():
        raise InputError(f"--force: {unknown('implementation', name, implementation_names())}")
    return name


def _dtype(name: str) -> str:
    if name not in DTYPES:
        raise InputError(f"--dtype: {unknown('dtype', name, DTYPES)}")
    return name


def _device(name: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:[0-9]{1,3})?", name):
        raise InputError(f"--device takes cpu, cuda or cuda:N, got {name!r}")
    return name


def _rule_file(path: Path | None) -> Path | None:
    if path is not None:
        load_rules(path)
    return path


def _fft_option(name: str) -> Callable[[float | None], float | None]:
    def check(percent: float | None) -> float | None:
        try:
            check_options("fft", {} if percent is None else {name: percent})
        except InputError as error:
            raise InputError(str(error).replace(name, "--" + name.replace("_", "-"))) from None
        return percent

    return check


def existing_file(param: typer.CallbackParam, path: Path | None) -> Path | None:
    if path is not None and not path.expanduser().is_file():
        problem = "is a folder, not a file" if path.expanduser().is_dir() else "does not exist"
        raise InputError(f"{param.opts[-1]}: {path} {problem}")
    return path and path.expanduser()


def writable(path: Path | None) -> Path | None:
    if path is not None:
        path = path.expanduser()
        check_writable(path)
    return path


def output_option(*flags: str, help: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(
        *flags, help=help, metavar="PATH", callback=writable, rich_help_panel=OUTPUT_PANEL
    )
    return option


Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A timm or torchvision name, timm:NAME, torchvision:NAME, hf:ORG/NAME, "
        "file.py:factory or package.module:factory.",
    ),
]
Weights = Annotated[
    Path | None,
    typer.Option(
        "--weights",
        metavar="PATH",
        help="A safetensors or torch checkpoint to load.",
        callback=existing_file,
        rich_help_panel=MODEL_PANEL,
    ),
]
RandomWeights = Annotated[
    bool,
    typer.Option(
        "--random-weights",
        help="Download no weights. For trying speed only.",
        rich_help_panel=MODEL_PANEL,
    ),
]
BatchSize = Annotated[
    int,
    typer.Option(
        "--batch-size", min=1, metavar="N", help="Images per call.", rich_help_panel=MODEL_PANEL
    ),
]
InputSize = Annotated[
    list[str] | None,
    typer.Option(
        "--input-size",
        metavar="SIZE",
        help="224, HxW or CxHxW; by default the model's own. Repeat it for several sizes.",
        callback=_input_sizes,
        rich_help_panel=MODEL_PANEL,
    ),
]
OneInputSize = Annotated[
    str | None,
    typer.Option(
        "--input-size",
        metavar="SIZE",
        help="224, HxW or CxHxW; by default the model's own.",
        callback=_input_size,
        rich_help_panel=MODEL_PANEL,
    ),
]
Threads = Annotated[
    int | None,
    typer.Option(
        "--threads",
        min=1,
        max=1024,
        metavar="N",
        help="CPU threads; by default PyTorch's choice.",
        rich_help_panel=MACHINE_PANEL,
    ),
]
Device = Annotated[
    str,
    typer.Option(
        "--device",
        metavar="NAME",
        help="cpu, cuda or cuda:N.",
        callback=_device,
        rich_help_panel=MACHINE_PANEL,
    ),
]
Dtype = Annotated[
    str,
    typer.Option(
        "--dtype",
        metavar="NAME",
        help=f"{', '.join(DTYPES)}.",
        callback=_dtype,
        rich_help_panel=MACHINE_PANEL,
    ),
]
Force = Annotated[
    str | None,
    typer.Option(
        "--force",
        metavar="NAME",
        help="Use this implementation wherever it is valid, whatever the timing: "
        f"{', '.join(implementation_names())}.",
        callback=_implementation,
        rich_help_panel=CHOICE_PANEL,
    ),
]
Rules = Annotated[
    Path | None,
    typer.Option(
        "--rules",
        metavar="PATH",
        help="A TOML file that pins or excludes layers, or changes thresholds.",
        callback=_rule_file,
        rich_help_panel=CHOICE_PANEL,
    ),
]
CompressRate = Annotated[
    float | None,
    typer.Option(
        "--compress-rate",
        metavar="PERCENT",
        help="Lossy: FFT layers discard this much of the spectrum, high frequencies first.",
        callback=_fft_option("compress_rate"),
        rich_help_panel=CHOICE_PANEL,
    ),
]
PreserveEnergy = Annotated[
    float | None,
    typer.Option(
        "--preserve-energy",
        metavar="PERCENT",
        help="Lossy: FFT layers keep this much of each input's spectral energy.",
        callback=_fft_option("preserve_energy"),
        rich_help_panel=CHOICE_PANEL,
    ),
]
NextPower2 = Annotated[
    bool,
    typer.Option(
        "--next-power2",
        help="FFT layers round transform sizes up to a power of two.",
        rich_help_panel=CHOICE_PANEL,
    ),
]
Prune = Annotated[
    float | None,
    typer.Option(
        "--prune",
        metavar="FRACTION",
        help="Zero this fraction of all conv weights, such as 0.5.",
        callback=_fraction,
        rich_help_panel=PRUNING_PANEL,
    ),
]
Layers = Annotated[
    bool,
    typer.Option("--layers", help="Print every layer and detail.", rich_help_panel=OUTPUT_PANEL),
]
JsonPath = Annotated[Path | None, output_option("--json", help="Write the results as JSON.")]
CsvPath = Annotated[Path | None, output_option("--csv", help="Write the table as CSV.")]
HtmlPath = Annotated[Path | None, output_option("--html", help="Write the report as one web page.")]
