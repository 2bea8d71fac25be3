"""From an optimised model to the files that run it with no torch and no Python."""
