"""One-shot pruning: model to model, with no labels and no training run."""
