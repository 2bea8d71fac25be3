"""One-shot pruning: model to model, with no labels and no training run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from convswap.compress.prune.pipeline import prune, prune_with_summary

__all__ = ["prune", "prune_with_summary"]


def __getattr__(name: str) -> Any:
    # Reading a saved report needs only `summary`, and should not wait for torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from convswap.compress.prune import pipeline

    return getattr(pipeline, name)
