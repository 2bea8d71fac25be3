"""Errors raised on purpose."""


class ConvswapError(Exception):
    """Base of every error that convswap raises on purpose."""


class InputError(ConvswapError, ValueError):
    """An argument, file or tensor that convswap cannot use."""


class ParityError(ConvswapError):
    """A rewritten layer or model does not compute what the original does."""
