"""Finds what the modules of a package list, so that adding a module is enough to register it."""

import importlib
import pkgutil
from typing import Any


def listed(package: str, name: str) -> list[Any]:
    """The items of every list called `name` in the package's public modules, in their order."""
    modules = pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}.")
    names = sorted(module.name for module in modules if "._" not in module.name)
    return [item for each in names for item in getattr(importlib.import_module(each), name, ())]
