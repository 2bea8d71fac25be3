"""One portable file for an optimised model. docs/file-format.md defines it."""
