"""Reads and writes checkpoint files. Reading never runs code from the file."""

import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import safetensors.torch
import torch
from torch import Tensor, nn

from convswap.models.sieve import DEEPEST_NESTING, NotFromTorchSave, sieve
from convswap.support.errors import InputError, first_line
from convswap.support.files import atomic_path
from convswap.support.torch_internals import write_torch_file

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
        if start[8:9] == b"{":
            stored, foreign = safetensors.torch.load_file(path), list[str]()
        else:
            stored, foreign = _unpickle(path)
    except Exception as error:
        raise InputError(_explain(path, error)) from error
    tensors = dict(_flatten(stored, "", DEEPEST_NESTING))
    if not tensors and foreign:
        raise InputError(_holds_pickled(path, foreign[0]))
    if not tensors:
        raise InputError(f"{path} holds no named tensors. {_SAVE_STATE_DICT}")
    return tensors


def write_checkpoint(model: nn.Module, path: Path) -> None:
    """The model's `state_dict`, as safetensors if `path` ends so, else for `torch.load`."""
    state = model.state_dict()
    with atomic_path(path) as partial:
        if path.suffix.lower() == ".safetensors":
            # Cloned, because the format refuses tensors that share memory.
            tensors = {key: tensor.cpu().contiguous().clone() for key, tensor in state.items()}
            partial.write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))
        else:
            # In place, to keep the layer versions that the dictionary carries as an attribute.
            state.update({k: v.cpu() for k, v in state.items() if isinstance(v, Tensor)})
            write_torch_file(state, partial)


def _unpickle(path: Path) -> tuple[Any, list[str]]:
    """What the file holds, and the names of the foreign objects that were left out."""
    with path.open("rb") as file:  # given a name, torch would choose the format by its suffix
        try:
            return _load_weights_only(file), []
        except (pickle.UnpicklingError, UnicodeDecodeError):
            file.seek(0)
            sieved = sieve(file)
    return _load_weights_only(sieved.file)[0], sieved.foreign


def _load_weights_only(file: IO[bytes]) -> Any:
    # Making a sparse tensor dense trusts its indices.
    with torch.sparse.check_sparse_tensor_invariants(), warnings.catch_warnings(action="ignore"):
        return torch.load(file, map_location="cpu", weights_only=True)


def _holds_pickled(path: Path, name: str) -> str:
    return f"{path} holds a pickled {name}, and loading that could run code. {_SAVE_STATE_DICT}"


def _explain(path: Path, error: Exception) -> str:
    pickled = re.search(r"GLOBAL (\S+)", str(error))
    if isinstance(error, pickle.UnpicklingError) and pickled:
        return _holds_pickled(path, pickled[1])
    if isinstance(error, NotFromTorchSave):
        return (
            f"{path} was written by pickle, not torch.save, and loading it could run code. "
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
