"""Models built by the user's own code: `file.py:factory` and `package.module:factory`."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from torch import nn

from convswap.support.errors import ConvswapError, InputError, did_you_mean, first_line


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
