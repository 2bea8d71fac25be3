"""From what the user typed, and perhaps a checkpoint, to a model."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from convswap.models import hubs
from convswap.models.checkpoints import read_checkpoint
from convswap.models.matching import load_weights
from convswap.support.errors import ConvswapError, InputError, did_you_mean, first_line

__all__ = ["LoadedModel", "load_model"]


_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar", ".safetensors")


@dataclass(frozen=True)
class LoadedModel:
    module: nn.Module  # on the CPU, in eval mode
    random_weights: bool
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def load_model(
    name: str, weights: str | os.PathLike[str] | None = None, random_weights: bool = False
) -> LoadedModel:
    """Named models get their pretrained weights, unless the caller supplies or waives them."""
    if weights is not None and random_weights:
        raise InputError("--weights and --random-weights exclude each other")
    checkpoint = None if weights is None else read_checkpoint(Path(weights))
    # Seeded, so that two runs on random weights see the same model.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        module, warnings = _build(name, weights is None and not random_weights, checkpoint or ())
    notes = ["The weights are random: speed is real, outputs mean nothing."] * random_weights
    if weights is None and not random_weights and _is_factory(name):
        notes = ["No --weights were given, so the weights are those that the factory set."]
    if checkpoint is not None:
        try:
            notes, unused = load_weights(module, checkpoint)
        except InputError as error:
            hint = hubs.other_library_hint(name)
            raise InputError(f"{weights} does not fit {name}: {error}{hint}") from None
        warnings += unused
        notes += [] if _is_factory(name) else hubs.form_notes(module)
    return LoadedModel(module.cpu().eval(), random_weights, tuple(notes), tuple(warnings))


def _is_factory(name: str) -> bool:
    source, colon, _ = name.partition(":")
    return bool(colon) and source not in ("hf", *hubs.LIBRARIES) and not os.path.exists(name)


def _build(name: str, pretrained: bool, keys: Collection[str]) -> tuple[nn.Module, list[str]]:
    source, colon, rest = name.partition(":")
    if colon and source == "hf":
        return hubs.from_hugging_face(rest, pretrained)
    if colon and source in hubs.LIBRARIES:
        return hubs.from_libraries(rest, [source], pretrained, keys), []
    if _is_factory(name):
        location, _, factory = name.rpartition(":")
        if not (location and factory):
            raise InputError(f"write a factory as file.py:NAME or module:NAME, got {name!r}")
        return from_factory(location, factory), []
    if name.endswith(".py"):
        raise InputError(f"name the function or class that builds the model: {name}:FACTORY")
    if name.endswith(_CHECKPOINT_SUFFIXES) or ("." in name and os.path.isfile(name)):
        raise InputError(
            f"{name} is a file, not a model's name. For a checkpoint, name the model "
            f"and add --weights {name}"
        )
    if "/" in name:
        raise InputError(f"unknown model {name!r}. For a Hugging Face model, write hf:{name}")
    return hubs.from_libraries(name, hubs.LIBRARIES, pretrained, keys), []


def from_factory(location: str, factory: str) -> nn.Module:
    """`factory` is a function or class that takes no arguments, or a model itself."""
    name = f"{location}:{factory}"
    with _users_code(f"importing {location}"):
        found: object = _import_file(location) if location.endswith(".py") else _import(location)
    for attribute in factory.split("."):
        if not hasattr(found, attribute):
            raise InputError(f"{location} has no {factory!r}.{did_you_mean(attribute, dir(found))}")
        found = getattr(found, attribute)
    if callable(found) and not isinstance(found, nn.Module):
        with _users_code(f"calling {name} with no arguments"):
            found = found()
    if not isinstance(found, nn.Module):
        raise InputError(f"{name} gave a {type(found).__name__}, not a torch.nn.Module")
    return found


def _import(name: str) -> ModuleType:
    _search_first(os.getcwd())  # as `python -m` does
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        hint = did_you_mean(name, ["timm", "torchvision", "hf"])
        raise InputError(f"no Python module or model source named {name!r}.{hint}") from None


def _import_file(location: str) -> ModuleType:
    path = Path(location).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"{location} does not exist")
    # A file inside a package may use relative imports, which need its full name.
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    _search_first(os.getcwd())
    _search_first(str(path.parent))  # as `python file.py` does, for the file's siblings
    _search_first(str(root))
    name = ".".join(parts) or path.stem
    loaded = sys.modules.get(name)
    if loaded is not None and getattr(loaded, "__file__", None) == str(path):
        return loaded
    if loaded is not None:
        name = f"{name}_from_file"  # a file called `random.py` must not replace that module
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _search_first(folder: str) -> None:
    if folder not in sys.path:
        sys.path.insert(0, folder)
    importlib.invalidate_caches()


@contextmanager
def _users_code(doing: str) -> Iterator[None]:
    """Turn a fault into one line that says where it happened."""
    try:
        yield
    except ConvswapError:
        raise
    except SystemExit as error:
        raise InputError(
            f'{doing} exited the program. Put its script part under if __name__ == "__main__":'
        ) from error
    except Exception as error:
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename != __file__ and "importlib" not in frame.filename
        ]
        place = f" at {frames[0].filename}, line {frames[0].lineno}" if frames else ""
        raise InputError(f"{doing} failed{place}: {first_line(error)}") from error
