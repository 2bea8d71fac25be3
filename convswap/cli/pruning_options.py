"""The options of the lossy steps, most of which `optimize` and `prune` share."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from convswap.cli.options import PRUNING_PANEL, existing_file
from convswap.recipe import PRECISION_CHOICES
from convswap.support.errors import InputError

_CALIBRATION_WORDS = ("builtin", "none")


def _option(flag: str, metavar: str, help: str, **settings: Any) -> Any:
    return typer.Option(flag, metavar=metavar, help=help, rich_help_panel=PRUNING_PANEL, **settings)


Precision = Annotated[
    str | None,
    _option(
        "--precision",
        "NAME",
        "int8, bfloat16, or float16 on CUDA, in the layers that gain from it. auto tries each.",
    ),
]
Pattern = Annotated[
    str | None, _option("--pattern", "N:M", "Keep N of every M consecutive weights, such as 2:4.")
]
MaxDrop = Annotated[
    float | None,
    _option(
        "--max-drop",
        "POINTS",
        "In place of --prune: find the fastest model that loses at most this much on --eval.",
    ),
]
Keep = Annotated[
    list[str] | None, _option("--keep", "GLOB", "Leave these layers as they are. Repeatable.")
]
PruneLayers = Annotated[
    list[str] | None,
    _option("--prune-layers", "KINDS", "Prune these, not conv2d alone: conv2d,conv1d,linear."),
]
Calibration = Annotated[
    str | None,
    _option(
        "--calibration",
        "DIR",
        "Unlabelled images like those the model will see; or builtin, or none. "
        "By default the built-in photographs, if they suit the model.",
    ),
]
Eval = Annotated[
    Path | None, _option("--eval", "DIR", "Images on which to measure accuracy before and after.")
]
Baseline = Annotated[
    Path | None,
    _option(
        "--baseline",
        "FILE",
        "Another checkpoint of the model, such as its dense parent, to compare with on --eval.",
        callback=existing_file,
    ),
]
Classes = Annotated[
    Path | None,
    _option(
        "--classes",
        "FILE",
        "The class of each output, one a line, named as the folders in --eval.",
        callback=existing_file,
    ),
]
Mean = Annotated[
    str | None,
    _option("--mean", "R,G,B", "Subtracted from pixels in 0 to 1; by default the model's own."),
]
Std = Annotated[str | None, _option("--std", "R,G,B", "Pixels are then divided by this.")]
Seed = Annotated[int, _option("--seed", "N", "The same seed gives the same weights.")]


@dataclass(frozen=True)
class PruningFlags:
    """The options as typed."""

    amount: float | None
    pattern: str | None
    max_drop: float | None
    keep: list[str] | None
    prune_layers: list[str] | None
    calibration: str | None
    eval_folder: Path | None
    classes: Path | None
    mean: str | None
    std: str | None
    seed: int
    precision: str | None = None

    @property
    def prunes(self) -> bool:
        return (self.amount, self.pattern, self.max_drop) != (None, None, None)

    def arguments(self) -> dict[str, Any]:
        """As keywords, all but amount and precision. Mistakes that need no model show here."""
        self._check_combination()
        calibration: str | Path | None = self.calibration
        if calibration is not None and calibration not in _CALIBRATION_WORDS:
            calibration = _folder("--calibration", calibration)
        return {
            "pattern": self.pattern,
            "max_drop": self.max_drop,
            "keep": tuple(self.keep or ()),
            "prune_layers": tuple(self.prune_layers or ()),
            "calibration": calibration,
            "eval_data": self.eval_folder and _folder("--eval", self.eval_folder),
            "classes": self.classes,
            "mean": _per_channel("--mean", self.mean),
            "std": _per_channel("--std", self.std),
            "seed": self.seed,
        }

    def _check_combination(self) -> None:
        if self.precision not in (None, *PRECISION_CHOICES):
            raise InputError(
                f"--precision takes {', '.join(PRECISION_CHOICES)}; got {self.precision!r}"
            )
        if self.max_drop is not None and self.amount is not None:
            raise InputError("--max-drop chooses how much to prune; leave out --prune")
        if self.max_drop is not None and self.eval_folder is None:
            raise InputError("--max-drop needs --eval DIR, the images on which to measure the drop")
        if self.classes is not None and self.eval_folder is None:
            raise InputError("--classes names the folders in --eval DIR, which is missing")
        if self.prune_layers and not self.prunes:
            raise InputError(
                "--prune-layers has no effect without --prune, --pattern or --max-drop"
            )
        idle = {"--calibration": self.calibration, "--keep": self.keep}
        if self.eval_folder is None:
            idle |= {"--mean": self.mean, "--std": self.std}
        for flag, value in idle.items():
            if value and not self.prunes and self.precision is None:
                raise InputError(
                    f"{flag} has no effect without --prune, --pattern, --max-drop or --precision"
                )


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
