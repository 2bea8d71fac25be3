"""Options that several commands share. Each is checked before any slow import.

What a `Recipe` checks is left to it: in a command its messages name the options by their flags.
"""

import math
import re
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from convswap.recipe import Recipe
from convswap.support.errors import InputError, unknown
from convswap.support.files import check_writable
from convswap.tuning.rules import implementation_names

DTYPES = ("float32", "float16", "bfloat16", "float64")
_CALIBRATION_WORDS = ("builtin", "none")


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


def recipe_of(context: typer.Context) -> Recipe:
    """From those of the command's parameters that are named as a recipe's fields."""
    names = {field.name for field in fields(Recipe)}
    given = {name: value for name, value in context.params.items() if name in names}
    given["next_power2"] = given.get("next_power2") or None
    if given["calibration"] not in (None, *_CALIBRATION_WORDS):
        given["calibration"] = _folder("--calibration", given["calibration"])
    if given["eval_data"] is not None:
        given["eval_data"] = _folder("--eval", given["eval_data"])
    given |= {name: _per_channel(f"--{name}", given[name]) for name in ("mean", "std")}
    recipe = Recipe(**given)
    if (recipe.mean or recipe.std) and not (recipe.prunes or recipe.precision or recipe.evaluates):
        raise InputError("--mean and --std have no effect without --prune, --precision or --eval")
    return recipe


def _folder(flag: str, typed: str | Path) -> Path:
    path = Path(typed).expanduser()
    if not typed or not path.is_dir():
        problem = "is a file, not a folder" if path.is_file() else "does not exist"
        raise InputError(f"{flag}: {str(typed)!r} {problem}")
    return path.absolute() if str(path) in _CALIBRATION_WORDS else path


def _per_channel(flag: str, text: str | None) -> tuple[float, ...] | None:
    if text is None:
        return None
    try:
        values = tuple(map(float, re.split(r"\s*,\s*|\s+", text.strip("[]() "))))
    except ValueError:
        values = ()
    if len(values) not in (1, 3) or not all(map(math.isfinite, values)):
        raise InputError(f"{flag} takes one number, or three with commas between, got {text!r}")
    return values


def _input_sizes(given: Any) -> Any:
    for text in [given] if isinstance(given, str) else given or ():
        parse_input_size(text)
    return given


def _dtype(name: str) -> str:
    if name not in DTYPES:
        raise InputError(f"--dtype: {unknown('dtype', name, DTYPES)}")
    return name


def _device(name: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:[0-9]{1,3})?", name):
        raise InputError(f"--device takes cpu, cuda or cuda:N, got {name!r}")
    return name


def _existing_file(param: typer.CallbackParam, path: Path | None) -> Path | None:
    if path is not None and not path.expanduser().is_file():
        problem = "is a folder, not a file" if path.expanduser().is_dir() else "does not exist"
        raise InputError(f"{param.opts[-1]}: {path} {problem}")
    return path and path.expanduser()


def _writable(path: Path | None) -> Path | None:
    if path is not None:
        check_writable(path := path.expanduser())
    return path


def in_panel(panel: str | None, usage: str, help: str, **settings: Any) -> Any:
    """An option. `usage` has its flags and its value's name, as in "-o --output PATH"."""
    flags = [word for word in usage.split() if word.startswith("-")]
    metavar = next((word for word in usage.split() if word not in flags), None)
    return typer.Option(*flags, metavar=metavar, help=help, rich_help_panel=panel, **settings)


model_option = partial(in_panel, "Model and input")
machine_option = partial(in_panel, "Machine")
choice_option = partial(in_panel, "Choice of implementations")
lossy_option = partial(in_panel, "Pruning and int8 (lossy)")
output_option = partial(in_panel, "Output", callback=_writable)
_size = partial(model_option, "--input-size SIZE", callback=_input_sizes)
_lossy_file = partial(lossy_option, callback=_existing_file)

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
    model_option("--weights PATH", "A safetensors or torch checkpoint.", callback=_existing_file),
]
RandomWeights = Annotated[
    bool, model_option("--random-weights", "Download no weights. For trying speed only.")
]
BatchSize = Annotated[int, model_option("--batch-size N", "Images per call.", min=1)]
InputSize = Annotated[
    list[str] | None,
    _size("224, HxW or CxHxW; by default the model's own. Repeat it for several sizes."),
]
OneInputSize = Annotated[str | None, _size("224, HxW or CxHxW; by default the model's own.")]

Threads = Annotated[
    int | None,
    machine_option("--threads N", "CPU threads; by default PyTorch's choice.", min=1, max=1024),
]
Device = Annotated[str, machine_option("--device NAME", "cpu, cuda or cuda:N.", callback=_device)]
Dtype = Annotated[str, machine_option("--dtype NAME", f"{', '.join(DTYPES)}.", callback=_dtype)]

Force = Annotated[
    str | None,
    choice_option(
        "--force NAME",
        "Use this implementation wherever it is valid, whatever the timing: "
        f"{', '.join(implementation_names())}.",
    ),
]
Rules = Annotated[
    Path | None,
    choice_option("--rules PATH", "A TOML file that pins or excludes layers, or sets thresholds."),
]
CompressRate = Annotated[
    float | None,
    choice_option(
        "--compress-rate PERCENT",
        "Lossy: FFT layers discard this much of the spectrum, high frequencies first.",
    ),
]
PreserveEnergy = Annotated[
    float | None,
    choice_option(
        "--preserve-energy PERCENT",
        "Lossy: FFT layers keep this much of each input's spectral energy.",
    ),
]
NextPower2 = Annotated[
    bool, choice_option("--next-power2", "FFT layers round transform sizes up to a power of two.")
]

Prune = Annotated[
    float | None,
    lossy_option("--prune FRACTION", "Zero this fraction of all conv weights, such as 0.5."),
]
Precision = Annotated[
    str | None,
    lossy_option(
        "--precision NAME",
        "int8, bfloat16, or float16 on CUDA, in the layers that gain from it. auto tries each.",
    ),
]
Pattern = Annotated[
    str | None, lossy_option("--pattern N:M", "Keep N of every M consecutive weights, such as 2:4.")
]
MaxDrop = Annotated[
    float | None,
    lossy_option(
        "--max-drop POINTS",
        "In place of --prune: find the fastest model that loses at most this much on --eval.",
    ),
]
Keep = Annotated[
    list[str] | None, lossy_option("--keep GLOB", "Leave these layers as they are. Repeatable.")
]
PruneLayers = Annotated[
    list[str] | None,
    lossy_option("--prune-layers KINDS", "Prune these, not conv2d alone: conv2d,conv1d,linear."),
]
Calibration = Annotated[
    str | None,
    lossy_option(
        "--calibration DIR",
        "Unlabelled images like those the model will see; or builtin, or none. "
        "By default the built-in photographs, if they suit the model.",
    ),
]
Eval = Annotated[
    Path | None, lossy_option("--eval DIR", "Images on which to measure accuracy before and after.")
]
Baseline = Annotated[
    Path | None,
    _lossy_file(
        "--baseline FILE",
        "Another checkpoint of the model, such as its dense parent, to compare with on --eval.",
    ),
]
Classes = Annotated[
    Path | None,
    _lossy_file("--classes FILE", "Each output's class, one a line, as the folders in --eval."),
]
Mean = Annotated[
    str | None,
    lossy_option("--mean R,G,B", "Subtracted from pixels in 0 to 1; by default the model's own."),
]
Std = Annotated[str | None, lossy_option("--std R,G,B", "Pixels are then divided by this.")]
Seed = Annotated[int, lossy_option("--seed N", "The same seed gives the same weights.")]

Layers = Annotated[bool, in_panel("Output", "--layers", "Print every layer and detail.")]
JsonPath = Annotated[Path | None, output_option("--json PATH", "Write the results as JSON.")]
CsvPath = Annotated[Path | None, output_option("--csv PATH", "Write the table as CSV.")]
HtmlPath = Annotated[Path | None, output_option("--html PATH", "Write the report as a web page.")]
