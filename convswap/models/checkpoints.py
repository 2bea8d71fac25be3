"""Reads and writes checkpoint files. Reading never runs code from the file."""

from __future__ import annotations

import argparse
import contextlib
import pickle
import re
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from convswap.support.errors import InputError
from convswap.support.files import atomic_path
from convswap.support.suggest import first_line

_DEEPEST_NESTING = 4
_SAVE_STATE_DICT = "Save it again as torch.save(model.state_dict(), path)."


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Every tensor in the file. Nested dictionaries become dotted keys."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the weights; run git lfs pull")
    try:
        # By content, not by suffix: a safetensors file is a length, then a JSON object.
        stored = safetensors.torch.load_file(path) if start[8:9] == b"{" else _unpickle(path)
    except Exception as error:
        raise InputError(_explain(path, error)) from error
    tensors = dict(_flatten(stored, "", _DEEPEST_NESTING))
    if not tensors:
        raise InputError(f"{path} holds no named tensors. {_SAVE_STATE_DICT}")
    return tensors


def write_checkpoint(model: nn.Module, path: Path) -> None:
    """The model's `state_dict`, as safetensors if `path` ends so, else for `torch.load`."""
    state = model.state_dict()
    with atomic_path(path) as partial, partial.open("wb") as file:
        if path.suffix.lower() == ".safetensors":
            # Cloned, because the format refuses tensors that share memory.
            tensors = {key: tensor.cpu().contiguous().clone() for key, tensor in state.items()}
            file.write(safetensors.torch.save(tensors, {"format": "pt"}))
        else:
            # In place, to keep the layer versions that the dictionary carries as an attribute.
            state.update({k: v.cpu() for k, v in state.items() if isinstance(v, Tensor)})
            torch.save(state, file)


def _unpickle(path: Path) -> object:
    # Training scripts store their arguments and best score beside the weights.
    scalar = np.float64(0).__reduce__()[0]
    harmless: list[Any] = [
        argparse.Namespace,
        type(path),
        scalar,
        (scalar, "numpy.core.multiarray.scalar"),  # its name before NumPy 2
        np.dtype,
        *(type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64", "bool")),
    ]
    with torch.serialization.safe_globals(harmless), warnings.catch_warnings(action="ignore"):
        try:
            return _load_weights_only(path)
        except pickle.UnpicklingError as refusal:
            # Often the refused class is only a framework's settings, which need not be read.
            with contextlib.suppress(Exception):
                foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path)
                with torch.serialization.safe_globals([(_Inert, name) for name in foreign]):
                    stored = _load_weights_only(path)
                if any(_flatten(stored, "", _DEEPEST_NESTING)):
                    return stored
            raise refusal


def _load_weights_only(path: Path) -> object:
    with path.open("rb") as file:  # given a name, torch would choose the format by its suffix
        return torch.load(file, map_location="cpu", weights_only=True)


class _Inert:
    """Stands in for a class or function that a pickle names, which is never imported or run."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()  # the one type that torch lets a pickle give items and attributes


def _explain(path: Path, error: Exception) -> str:
    pickled = re.search(r"GLOBAL (\S+)", str(error))
    if isinstance(error, pickle.UnpicklingError) and pickled:
        return (
            f"{path} holds a pickled {pickled[1]}, and loading that could run code. "
            + _SAVE_STATE_DICT
        )
    if "TorchScript" in str(error):
        return f"{path} is a TorchScript archive, not a checkpoint. {_SAVE_STATE_DICT}"
    # torch's own words here advise turning `weights_only` off.
    detail = "" if isinstance(error, pickle.UnpicklingError) else f" ({first_line(error)})"
    return f"{path} is damaged, or is neither a safetensors file nor a torch checkpoint{detail}"


def _flatten(stored: object, prefix: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    if not isinstance(stored, Mapping) or depth == 0:
        return
    for key, value in stored.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value.detach()
        else:
            yield from _flatten(value, f"{prefix}{key}.", depth - 1)
