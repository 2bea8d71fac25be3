"""Quantising to int8, with no labels and no training. `ir.quantization` defines the result."""
