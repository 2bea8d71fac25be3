"""One portable file for an optimised model. docs/internals/file-format.md defines it."""
