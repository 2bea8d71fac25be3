"""Make PyTorch CNNs faster by swapping each convolution for the fastest correct one."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from convswap.support import __version__ as __version__
from convswap.support.errors import ConvswapError

if TYPE_CHECKING:
    from convswap import functional
    from convswap.api import optimize, prune
    from convswap.compress.prune.fine_tuning import keep_zeros
    from convswap.formats.exporting.writing import export
    from convswap.formats.saving.reading import load
    from convswap.formats.saving.writing import save
    from convswap.ir.ellr import ELLR

__all__ = [
    "ELLR",
    "ConvswapError",
    "export",
    "functional",
    "keep_zeros",
    "load",
    "optimize",
    "prune",
    "save",
]

# Imported on first use, so that the command line can answer --help without loading torch.
_HOMES = {
    "ELLR": "convswap.ir.ellr",
    "export": "convswap.formats.exporting.writing",
    "keep_zeros": "convswap.compress.prune.fine_tuning",
    "load": "convswap.formats.saving.reading",
    "optimize": "convswap.api",
    "prune": "convswap.api",
    "save": "convswap.formats.saving.writing",
}

if not TYPE_CHECKING:  # hidden, so that type checkers still catch a misspelt name

    def __getattr__(name: str) -> object:
        if name == "functional":
            return importlib.import_module("convswap.functional")
        if name in _HOMES:
            return getattr(importlib.import_module(_HOMES[name]), name)
        raise AttributeError(f"module 'convswap' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
