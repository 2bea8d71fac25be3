"""One portable file for an optimised model. docs/file-format.md defines it."""

from convswap.saving.reading import load, read_report
from convswap.saving.writing import save

__all__ = ["load", "read_report", "save"]
