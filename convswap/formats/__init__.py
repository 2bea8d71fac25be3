"""Files for an optimised model: one that convswap loads, and exports that need no torch."""
