"""A back end for each kind of device. `base.py` says what one provides."""
