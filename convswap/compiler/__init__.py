"""From a model whose weights are final, and a recipe, to a checked and faster module."""
