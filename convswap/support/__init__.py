"""What every other package needs, such as errors, files, the cache and the timer."""

import importlib
import pkgutil
from typing import Any

__version__ = "0.1.0"


def listed(package: str, name: str) -> list[Any]:
    """The items of every list called `name` in the package's public modules, in their order."""
    modules = pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}.")
    names = sorted(module.name for module in modules if "._" not in module.name)
    return [item for each in names for item in getattr(importlib.import_module(each), name, ())]
