"""What `convswap bench` and bench/peers.py measure, and how. Nothing here prints."""
