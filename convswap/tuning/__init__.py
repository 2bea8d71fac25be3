"""Choosing how each convolution runs: rules, timer and planner."""
