"""From what the user typed, and perhaps a checkpoint, to a model."""

from convswap.models.loading import LoadedModel, load_model

__all__ = ["LoadedModel", "load_model"]
