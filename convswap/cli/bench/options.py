"""Options of the bench commands, and the lists that they take."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from convswap.benchmarks import DEFAULT_LIMIT
from convswap.cli.options import ImageSize, choice_option, in_panel, model_option
from convswap.recipe import Recipe
from convswap.support.errors import InputError, unknown
from convswap.tuning.rules import implementation_names

PEERS = (
    "eager",
    "folded",
    "torch.compile",
    "onnxruntime",
    "openvino",
    "openvino-default",
    "jittor",
)
INT8_PEERS = ("onnxruntime-int8", "onnxruntime-int8-per-channel", "openvino-int8")


def split_list(flag: str, text: str) -> list[str]:
    if items := list(dict.fromkeys(text.replace(",", " ").split())):
        return items
    raise InputError(f"{flag} needs at least one value")


def names_among(flag: str, kind: str, text: str, known: Collection[str]) -> list[str]:
    names = split_list(flag, text)
    for name in names:
        if name not in known:
            raise InputError(f"{flag}: {unknown(kind, name, known)}")
    return names


def chosen_implementations(text: str | None) -> list[str]:
    known = list(implementation_names())
    if text is None:
        return known
    return names_among("--implementations", "implementation", text, known)


def whole_numbers(flag: str, text: str) -> list[int]:
    items = split_list(flag, text)
    if not all(item.isdecimal() and len(item) < 10 and int(item) > 0 for item in items):
        raise InputError(f"{flag} takes whole numbers above 0, such as 1,3,8; got {text!r}")
    return sorted(set(map(int, items)))


def fractions(flag: str, text: str) -> list[float]:
    items = split_list(flag, text)
    try:
        values = sorted(set(map(float, items)))
    except ValueError:
        values = [math.nan]
    if not all(0 <= value <= 1 for value in values):
        raise InputError(f"{flag} takes fractions from 0 to 1, such as 0.5; got {text!r}")
    return values


def check_share(param: typer.CallbackParam, share: float | None) -> float | None:
    return None if share is None else fractions(param.opts[0], str(share))[0]


def lossy_options(compress_rate: float | None, preserve_energy: float | None) -> dict[str, Any]:
    recipe = Recipe(compress_rate=compress_rate, preserve_energy=preserve_energy)
    return dict(recipe.options.get("fft", {}))


def _check_budget(seconds: float | None) -> float | None:
    if seconds is not None and not 0 < seconds < math.inf:
        raise InputError(f"--budget takes a number of seconds above 0, got {seconds:g}")
    return seconds


_budget = partial(in_panel, None, "--budget SECONDS", callback=_check_budget)
Budget = Annotated[float, _budget("Time spent timing each table.")]
WholeBudget = Annotated[
    float | None,
    _budget(
        "Time for each table or point of a sweep, tuning included. By default as long as "
        f"five rounds and a second of timing need, up to {DEFAULT_LIMIT:.0f}."
    ),
]
CellBudget = Annotated[
    float,
    _budget(
        "Time spent timing each model and batch size. A batch that would take longer than "
        "this for one eager call is skipped."
    ),
]
Implementations = Annotated[
    str | None, choice_option("--implementations LIST", "Such as ellr,winograd; by default all.")
]
BatchSizes = Annotated[str, model_option("--batch-sizes LIST", "Images per call.")]


@dataclass(frozen=True)
class ModelSweep:
    """What to do to each model. It is loaded and pruned once, and planned for each batch size."""

    names: Sequence[str]
    batch_sizes: Sequence[int]
    peers: Sequence[str]
    budget: float
    weights: Path | None = None
    random_weights: bool = False
    size: ImageSize | None = None
    device: str = "cpu"
    dtype: str | None = None
    prune: float | None = None
    calibration: str | None = None
    uniform: float | None = None
    exact: dict[str, Any] = field(default_factory=dict)  # arguments of `optimize`
    lossy: dict[str, Any] = field(default_factory=dict)  # more of them, for a second engine
    # With either of these the peers get the original weights, and convswap's result is lossy.
    precision: str | None = None
    max_drop: float | None = None
    eval_folder: Path | None = None
    cache: Path | None = None  # for the int8 peers

    @property
    def compresses(self) -> bool:
        return self.precision is not None or self.max_drop is not None

    @property
    def has_int8_peers(self) -> bool:
        return not set(self.peers).isdisjoint(INT8_PEERS)

    @property
    def calibrates(self) -> bool:
        return self.prune is not None or self.compresses or self.has_int8_peers

    def __post_init__(self) -> None:
        if self.weights and len(self.names) != 1:
            raise InputError("--weights fits one model: name exactly one")
        if self.weights and self.random_weights:
            raise InputError("--weights and --random-weights exclude each other")
        if self.prune is not None and self.uniform is not None:
            raise InputError("--prune and --uniform exclude each other")
        if self.calibration is not None and not self.calibrates:
            raise InputError("--calibration needs --prune")
        if self.calibration == "none" and self.has_int8_peers:
            raise InputError("the int8 peers need images: give --calibration DIR or builtin")
        if self.max_drop is not None and self.uniform is not None:
            raise InputError("--max-drop chooses how much to prune; leave out --uniform")
        Recipe(  # which checks the rest
            **self.exact,
            **self.lossy,
            prune=self.prune,
            max_drop=self.max_drop,
            eval_data=self.eval_folder,
        )
