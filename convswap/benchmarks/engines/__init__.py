"""Ways to run a whole model: convswap, and the peers that it is compared with."""
