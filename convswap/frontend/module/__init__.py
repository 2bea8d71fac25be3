"""The module that `optimize` returns."""
