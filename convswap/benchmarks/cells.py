"""A cell is one measurement, or the reason why there is none. Rows are what JSON and CSV hold."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from convswap.support.errors import ConvswapError, ParityError
from convswap.support.gpu import TF32_EPSILON, uses_tf32
from convswap.support.progress import Progress
from convswap.support.timer import Spread

Row = dict[str, Any]

_LONGEST_REASON = 300


def percent_of(progress: Progress, stage: str) -> Callable[[float], None]:
    """`progress` in the form that the timer takes."""
    return lambda share: progress(stage, int(100 * share), 100)


@contextmanager
def reason_into(row: Row) -> Iterator[None]:
    """Record any failure as the row's reason, so that the sweep goes on."""
    try:
        yield
    except Exception as error:
        row["reason"] = _describe(error)
        if isinstance(error, ParityError):
            row["passed"] = False


def _describe(error: Exception) -> str:
    message = " ".join(str(error).split())[:_LONGEST_REASON]
    if isinstance(error, ConvswapError):
        return message
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in message:
        return "too large for memory"
    return f"{type(error).__name__}: {message}"


def require_close(error: float, tolerance: float) -> None:
    if not error <= tolerance:
        raise ParityError(f"wrong result: error {error:.1e}, above the tolerance {tolerance:.1e}")


def allowed_error(float32_tolerance: float, x: Tensor, eager_error: float) -> float:
    """Coarse arithmetic is held to twice what eager PyTorch loses in it."""
    if uses_tf32(x.dtype, x.device):  # which cuDNN leaves out on some layers
        float32_tolerance = max(float32_tolerance, TF32_EPSILON)
    return max(float32_tolerance, 2 * eager_error) if is_coarse(x) else float32_tolerance


def is_coarse(x: Tensor) -> bool:
    return x.dtype.itemsize < 4 or uses_tf32(x.dtype, x.device)


def quartiles(key: str, spread: Spread) -> Row:
    return {key: spread.median, f"{key}_low": spread.low, f"{key}_high": spread.high}


def timing_fields(seconds: Spread, baseline: Spread | None, batch: int) -> Row:
    fields = quartiles("seconds", seconds)
    fields |= {"rounds": len(seconds.samples), "samples_per_second": batch / seconds.median}
    return fields | (quartiles("speedup", seconds.speedup_over(baseline)) if baseline else {})


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def labelled(name: str, options: Mapping[str, object]) -> str:
    return " ".join([name, *(f"{key}={value}" for key, value in options.items())])
