"""Capture of a model as torch.fx graphs, and their rewriting around regions."""
