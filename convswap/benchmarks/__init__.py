"""What `convswap bench` and bench/peers.py measure, and how. Nothing here prints."""

DEFAULT_LIMIT = 120.0  # seconds for one measurement
