"""The C header and the Python binding of an export."""

from __future__ import annotations

import math
import re

import jinja2

from convswap.standalone.bundle import Bundle, fingerprint_symbol
from convswap.standalone.interface import MOST_THREADS, OUT_OF_RANGE
from convswap.standalone.processor import requirements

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
        inputs=bundle.inputs,
        outputs=bundle.outputs,
        fingerprint=bundle.fingerprint,
        fingerprint_symbol=fingerprint_symbol(bundle.name),
        requirements=requirements(bundle.target),
        most_threads=MOST_THREADS,
        out_of_range=OUT_OF_RANGE,
        mark=MARK,
    )


def _in_comment(text: str) -> str:
    """With nothing that could end a C comment, join lines or form a trigraph."""
    return re.sub(r"[^\w .\[\]'-]", lambda found: f"<U+{ord(found[0]):04X}>", text, flags=re.ASCII)
