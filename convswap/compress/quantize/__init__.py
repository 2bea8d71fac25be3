"""Quantising to int8, with no labels and no training. `ir.precision` defines the result."""
