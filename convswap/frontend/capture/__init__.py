"""Turns a model into torch.fx graphs by running it."""
