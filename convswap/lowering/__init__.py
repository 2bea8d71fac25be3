"""From a plan to a program: liveness, the arena and the offset table."""
