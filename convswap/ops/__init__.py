"""One file for each operator. `base.py` says what it provides, and `registry.py` finds it."""
