"""CUDA graphs imitated on the CPU: a capture lists torch's operations, and a replay repeats them.

As on a GPU, a replay runs no Python of the caller's and writes to the captured tensors, and an
operation that would wait for the device fails the capture. As in torch, the first
matrix product on the side stream takes a workspace for all later ones, and destroying any graph
frees it. A graph's own memory stays reserved for as long as the graph lives.
"""

from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from convswap.backends import cuda as gpu
from tests.cases.implementations import use_cuda_on_the_host


def waits_for_device(operation, arguments):
    if operation is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    waiting = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
    return any(tag in waiting for tag in operation.tags)


class SideStream(TorchDispatchMode):
    """Stands for `torch.cuda.stream(side)`."""

    workspace = None

    @classmethod
    def workspace_for(cls, operation, pool):
        if operation is not torch.ops.aten.mm.default:
            return None
        cls.workspace = cls.workspace or SimpleNamespace(pool=pool, freed=False)
        return cls.workspace

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        self.workspace_for(operation, pool=None)
        return operation(*arguments, **(keywords or {}))


class Graph(TorchDispatchMode):
    def capture_begin(self, capture_error_mode):
        self.operations, self.workspaces, self.pool = [], [], object()
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if waits_for_device(operation, arguments):
            raise RuntimeError("operation not permitted when stream is capturing")
        if workspace := SideStream.workspace_for(operation, self.pool):
            self.workspaces.append(workspace)
        result = operation(*arguments, **(keywords or {}))
        if not operation.is_view:
            self.operations.append((operation, arguments, keywords or {}, result))
        return result

    def reset(self):
        if SideStream.workspace:
            SideStream.workspace.freed, SideStream.workspace = True, None

    def replay(self):
        if any(each.freed and each.pool is not self.pool for each in self.workspaces):
            raise RuntimeError("an illegal memory access was encountered")
        for operation, arguments, keywords, result in self.operations:
            fresh = operation(*arguments, **keywords)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if isinstance(old, torch.Tensor) and not old.is_set_to(new):
                    old.copy_(new)


def install(monkeypatch):
    def nothing(*_):
        return None

    idle = SimpleNamespace(wait_stream=nothing, synchronize=nothing, wait=nothing, record=nothing)
    idle.device = "cpu"
    stand_ins = {
        "CUDAGraph": Graph,
        "Event": lambda: idle,
        "Stream": lambda device: idle,
        "current_stream": lambda: idle,
        "current_device": nothing,
        "stream": lambda stream: SideStream(),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(SideStream, "workspace", None)
    monkeypatch.setattr(gpu, "can_capture", lambda device: True)
    use_cuda_on_the_host(monkeypatch)
