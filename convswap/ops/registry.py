"""Finds every operator: any module of this package that lists `OPERATORS`."""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache

from convswap import ops
from convswap.ops.base import Operation


@cache
def operators() -> tuple[type[Operation], ...]:
    modules = pkgutil.iter_modules(ops.__path__, f"{ops.__name__}.")
    return tuple(
        operator
        for module in sorted(module.name for module in modules)
        for operator in getattr(importlib.import_module(module), "OPERATORS", ())
    )
