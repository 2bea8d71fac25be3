"""Lets the Triton implementations run on CPU tensors, with every access checked for bounds."""

from dataclasses import replace

import numpy as np
import torch
from triton.runtime.interpreter import InterpreterBuilder, interpreter_builder

from convswap.backends.cuda import _triton as kernels
from convswap.backends.cuda import launch
from tests.cases.implementations import use_cuda_on_the_host


def install(monkeypatch):
    spans = []

    def note_tensors(*arguments, **_):
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        spans[:] = [(each.data_ptr(), each.data_ptr() + each.nbytes) for each in tensors]

    def check(pointers, mask):
        touched = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if touched.size:
            first, last = touched.min(), touched.max()
            assert any(start <= first and last < end for start, end in spans), "out of bounds"

    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def checked_load(self, pointers, mask, *rest):
        check(pointers, mask)
        return load(self, pointers, mask, *rest)

    def checked_store(self, pointers, value, mask, *rest):
        check(pointers, mask)
        return store(self, pointers, value, mask, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", checked_load)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_store", checked_store)
    for kernel in (
        kernels.shift_conv,
        kernels.ellr_conv,
        kernels.epilogue,
        kernels.pool,
        kernels.normalise,
    ):
        monkeypatch.setattr(kernel, "pre_run_hooks", [note_tensors])
    # Outside debug mode the overflow checks assert nothing, and take a third of the time.
    options = replace(interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter_builder, "options", options)
    monkeypatch.setattr(launch, "unavailable", lambda device: None)
    use_cuda_on_the_host(monkeypatch)
