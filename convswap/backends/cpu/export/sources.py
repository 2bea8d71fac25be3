"""The C header and the Python binding of an export, and the check of the name that they take."""

import ctypes
import keyword
import math
import os
import re
import sys
from collections.abc import Sequence

import jinja2

from convswap.backends.cpu.export.bundle import Bundle, fingerprint_symbol
from convswap.backends.cpu.export.interface import MOST_THREADS, OUT_OF_RANGE
from convswap.backends.cpu.export.machine import requirements
from convswap.ir.types import PORT_ELEMENTS, Port
from convswap.support.errors import InputError

# Near the start of both, so that a later export knows that it may replace them.
MARK = "Written by convswap export."


def header(bundle: Bundle) -> str:
    return _render("header.jinja", bundle)


def binding(bundle: Bundle) -> str:
    return _render("binding.jinja", bundle)


def _render(template: str, bundle: Bundle) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(literal=ascii, in_comment=_in_comment, product=math.prod)
    return environment.get_template(template).render(
        name=bundle.name,
        sizes=bundle.sizes,
        c_type=_c_type,
        fingerprint=bundle.fingerprint,
        fingerprint_symbol=fingerprint_symbol(bundle.name),
        requirements=requirements(bundle.target),
        most_threads=MOST_THREADS,
        out_of_range=OUT_OF_RANGE,
        mark=MARK,
    )


def _c_type(ports: Sequence[Port]) -> str:
    types = {PORT_ELEMENTS[port.dtype] for port in ports}
    return types.pop() if len(types) == 1 else "void"


def _in_comment(text: str) -> str:
    """With nothing that could end a C comment, join lines or form a trigraph."""
    return re.sub(r"[^\w .\[\]'-]", lambda found: f"<U+{ord(found[0]):04X}>", text, flags=re.ASCII)


_LONGEST = 64
# With what compilers and the commonest headers define, and the libraries that an export needs.
_C_WORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await
    co_return co_yield compl concept const const_cast consteval constexpr constinit continue
    decltype default delete do double dynamic_cast else enum explicit export extern false float for
    friend goto if inline int long mutable namespace new noexcept not not_eq nullptr operator or
    or_eq private protected public register reinterpret_cast requires restrict return short signed
    sizeof static static_assert static_cast struct switch template this thread_local throw true try
    typedef typeid typename typeof typeof_unqual union unsigned using virtual void volatile while
    xor xor_eq
    EOF FILE NULL c linux m main pthread sem std unix
"""


def check_name(name: object) -> None:
    pattern = rf"[A-Za-z][A-Za-z0-9_]{{0,{_LONGEST - 1}}}"
    if not isinstance(name, str) or not re.fullmatch(pattern, name):
        raise InputError(
            "an export's name must be an ASCII letter and then letters, digits or underscores, "
            f"{_LONGEST} in all at most; got {name!r:.80}"
        )
    if name in _C_WORDS.split() or name.endswith("_t") or _in_c_library(name):
        raise InputError(f"the name {name!r} is taken in C or C++: choose another")
    if keyword.iskeyword(name) or name in (*sys.stdlib_module_names, "numpy"):
        raise InputError(f"the name {name!r} is taken in Python: choose another")


def _in_c_library(name: str) -> bool:
    """Such as `timer`, whose `timer_create` would replace the library's for the whole program."""
    symbols = (name + suffix for suffix in ("", "_create", "_run", "_run_size", "_destroy"))
    return os.name == "posix" and any(hasattr(ctypes.CDLL(None), symbol) for symbol in symbols)
