"""Applies the lossy steps of a recipe, and searches among them by measured speed and loss."""
