"""CUDA graphs imitated on the CPU: a capture lists torch's operations, and a replay repeats them.

As on a GPU, a replay runs no Python of the caller's and writes to the captured tensors, and an
operation that would wait for the device fails the capture.
"""

import contextlib
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from convswap.runtime import cuda_graph
from convswap.support import gpu


def waits_for_device(operation, arguments):
    if operation is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    waiting = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
    return any(tag in waiting for tag in operation.tags)


class Graph(TorchDispatchMode):
    def capture_begin(self, capture_error_mode):
        self.operations = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if waits_for_device(operation, arguments):
            raise RuntimeError("operation not permitted when stream is capturing")
        result = operation(*arguments, **(keywords or {}))
        if not operation.is_view:
            self.operations.append((operation, arguments, keywords or {}, result))
        return result

    def replay(self):
        for operation, arguments, keywords, result in self.operations:
            fresh = operation(*arguments, **keywords)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if isinstance(old, torch.Tensor) and not old.is_set_to(new):
                    old.copy_(new)


def install(monkeypatch):
    def nothing(*_):
        return None

    idle = SimpleNamespace(wait_stream=nothing, synchronize=nothing, wait=nothing, record=nothing)
    stand_ins = {
        "CUDAGraph": Graph,
        "Event": lambda: idle,
        "current_stream": lambda: idle,
        "current_device": nothing,
        "stream": contextlib.nullcontext,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(cuda_graph, "_side_stream", lambda device: idle)
    monkeypatch.setattr(gpu, "can_capture", lambda device: True)
