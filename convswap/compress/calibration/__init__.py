"""The calibration engine: records a model on its data, and gathers statistics of each layer."""
