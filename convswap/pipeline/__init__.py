"""`optimize` from top to bottom, with parity and acceptance."""
