"""Gathers a bundle's code and data into one relocatable object."""

from __future__ import annotations

from convswap.codegen.compiler import linked_object
from convswap.codegen.sequencer import sequencer_source
from convswap.standalone.bundle import Bundle, fingerprint_symbol
from convswap.standalone.interface import public_functions
from convswap.standalone.pool import SEQUENCER, worker_source
from convswap.standalone.processor import check_sources
from convswap.standalone.quota import usable_threads_source
from convswap.standalone.tables import Tables


def object_file(bundle: Bundle) -> bytearray:
    target, tables, public = bundle.target, Tables(bundle), public_functions(bundle)
    entry_points = {SEQUENCER.name: sequencer_source(target)}
    for launch in bundle.launches:
        entry_points |= {name: kernel.source for name, kernel in launch.program.kernels.items()}
    modules = [
        tables.source(),
        *public.values(),
        worker_source(bundle),
        usable_threads_source(target),
        *check_sources(target),
    ]
    visible = {*public, fingerprint_symbol(bundle.name)}
    contents = bytearray(linked_object(entry_points, modules, visible, target))
    tables.fill(contents)
    return contents
