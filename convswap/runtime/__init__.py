"""Running a plan: buffers, shape guards and fallback."""
