"""Reads and writes checkpoint files. Reading never runs code from the file."""

from __future__ import annotations

import io
import pickle
import re
import shutil
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.serialization import MAGIC_NUMBER

from convswap.support.errors import InputError, first_line
from convswap.support.files import atomic_path, trying_to
from convswap.support.torch_internals import write_torch_file

_SAVE_STATE_DICT = "Save it again as torch.save(model.state_dict(), path)."


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Every tensor in the file. Nested dictionaries become dotted keys."""
    with trying_to(f"read {path}"), path.open("rb") as file:
        start = file.read(64)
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
            sieve = _sieve_archive if file.read(2) == b"PK" else _sieve_stream
        file.seek(0)
        sieved = io.BytesIO()
        foreign = sieve(file, sieved)
    sieved.seek(0)
    tensors, _storages = _load_weights_only(sieved)
    return tensors, foreign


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


# `torch.load(weights_only=True)` refuses a whole file for one foreign object or a newer pickle
# protocol. Here each name in the pickle gets a stand-in that only records how it was used: nothing
# is imported, called or made a tensor. The result still has to pass `weights_only`.

DEEPEST_NESTING = 4


class NotFromTorchSave(Exception):
    """The file is an ordinary pickle."""


def _sieve_archive(file: IO[bytes], result: IO[bytes]) -> list[str]:
    foreign = []
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(result, "w") as target:
        for name in source.namelist():
            with source.open(name) as old, target.open(name, "w", force_zip64=True) as new:
                if name.endswith("/data.pkl"):
                    foreign = _sieve_pickle(old, new)
                else:
                    shutil.copyfileobj(old, new)
    return foreign


def _sieve_stream(file: IO[bytes], result: IO[bytes]) -> list[str]:
    """Before torch 1.6: pickles of a magic number, a version, the system, the data and its keys."""
    if _Reader(file).load() != MAGIC_NUMBER:
        raise NotFromTorchSave
    for header in (MAGIC_NUMBER, _Reader(file).load(), _Reader(file).load()):
        result.write(_pickled(header))
    foreign = _sieve_pickle(file, result)
    result.write(_pickled(_Reader(file).load()))
    shutil.copyfileobj(file, result)
    return foreign


def _sieve_pickle(file: IO[bytes], result: IO[bytes]) -> list[str]:
    """Write the dictionaries of tensors and every storage as a pair, and name what is left out."""
    reader = _Reader(file)
    tensors = _tensors_in(reader.load(), DEEPEST_NESTING)
    result.write(_pickled((tensors, reader.storages)))
    return [
        name for name in reader.names if not name.startswith("torch._") and "Storage" not in name
    ]


class _StandIn(dict[Any, Any]):
    """A subclass stands for a class or function, and an instance for the result of calling it."""

    origin: tuple[str, str]
    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any, **_: Any) -> _StandIn:
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def _ignore(self, *_: Any, **__: Any) -> None:
        pass

    __init__ = __call__ = __setstate__ = append = extend = add = _ignore
    __hash__ = object.__hash__  # type: ignore[assignment]


class _Storage(NamedTuple):
    identifier: Any


class _Reader(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")  # takes any string of Python 2
        self.names: list[str] = []
        self.storages: list[_Storage] = []

    def find_class(self, module: str, name: str) -> type:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        self.names.append(f"{module}.{name}")
        return type("StandIn", (_StandIn,), {"origin": (module, name)})

    def persistent_load(self, identifier: Any) -> Any:
        if identifier[0] == "module":  # old files hold the source of each pickled layer's class
            return identifier[1]
        self.storages.append(_Storage(identifier))
        return self.storages[-1]


def _tensors_in(value: Any, depth: int) -> Any:
    """The call that makes a plain tensor, or a dictionary of such, which may be empty."""
    module, name = value.origin if isinstance(value, _StandIn) else ("", "")
    if module.startswith("torch") and name == "_rebuild_from_type_v2":  # a subclass, or attributes
        rebuild, _, arguments, _ = value.arguments
        return _tensors_in(rebuild(*arguments), depth)
    if module == "torch._utils" and name.startswith("_rebuild_parameter"):
        return _tensors_in(value.arguments[0], depth)
    if module == "torch._utils" and name.startswith("_rebuild"):
        return value
    if not isinstance(value, dict) or depth == 0:
        return {}
    named = ((key, item) for key, item in value.items() if isinstance(key, str | int))
    return {key: _tensors_in(item, depth - 1) for key, item in named}


def _pickled(value: Any) -> bytes:
    return pickle.PROTO + b"\2" + _opcodes(value) + pickle.STOP


def _opcodes(value: Any) -> bytes:
    """`pickle.dumps` would import each name to check it."""
    if isinstance(value, type) and issubclass(value, _StandIn):
        module, name = cast(type[_StandIn], value).origin
        return pickle.GLOBAL + f"{module}\n{name}\n".encode()
    if isinstance(value, _StandIn):
        return _opcodes(type(value)) + _opcodes(value.arguments) + pickle.REDUCE
    if isinstance(value, _Storage):
        return _opcodes(value.identifier) + pickle.BINPERSID
    if isinstance(value, tuple | list):
        return pickle.MARK + b"".join(map(_opcodes, value)) + pickle.TUPLE
    if isinstance(value, dict):
        items = b"".join(_opcodes(key) + _opcodes(item) for key, item in value.items())
        return pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS
    return pickle.dumps(value, protocol=2)[2:-1]
