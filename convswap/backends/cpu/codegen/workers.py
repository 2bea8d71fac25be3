"""Compiles kernels before they are needed. Whatever fails here is compiled on first use.

llvmlite lets one thread in at a time, so compiling several at once takes processes. They only fill
the cache of object files.
"""

from __future__ import annotations

import contextlib
import json
import os
import queue
import subprocess
import sys
import threading
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING

from convswap.backends.cpu.codegen.compiler import (
    MachineCode,
    Processor,
    cached_object,
    compile_source,
    is_compiled,
)

if TYPE_CHECKING:
    from convswap.backends.cpu.codegen.target import Target

_MOST_WORKERS = 7
# Starting a worker costs about as much as compiling two kernels.
_KERNELS_PER_WORKER = 6


class CompilerPool:
    """Uses up to `threads` processors, the caller's included."""

    def __init__(self, threads: int) -> None:
        self._most = min(threads - 1, _MOST_WORKERS) if _has_interpreter() else 0
        self._waiting: queue.Queue[tuple[str, Target] | None] = queue.Queue()
        self._seen: set[str] = set()
        self._workers: list[tuple[subprocess.Popen[str], threading.Thread]] = []

    @property
    def busy(self) -> bool:
        return self._waiting.unfinished_tasks > 0

    def close(self) -> None:
        for process, _feeder in self._workers:
            process.kill()
            self._waiting.put(None)
        for process, feeder in self._workers:
            feeder.join()
            with contextlib.suppress(OSError):
                process.communicate()

    def submit(self, source: str, target: Target) -> None:
        if source in self._seen or is_compiled(source, target):
            return
        self._seen.add(source)
        self._waiting.put((source, target))
        if len(self._workers) < min(len(self._seen) // _KERNELS_PER_WORKER, self._most):
            with contextlib.suppress(OSError):
                self._start_worker()

    def finish(self) -> None:
        """Help with what is waiting, and return once the processors are quiet again."""
        with contextlib.suppress(queue.Empty):
            while job := self._waiting.get_nowait():
                with contextlib.suppress(RuntimeError):  # whoever needs it will meet this again
                    compile_source(*job)
                self._waiting.task_done()
        self._waiting.join()

    def _start_worker(self) -> None:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            encoding="utf-8",
        )
        feeder = threading.Thread(target=self._feed, args=(process,), daemon=True)
        feeder.start()
        self._workers.append((process, feeder))

    def _feed(self, process: subprocess.Popen[str]) -> None:
        assert process.stdin and process.stdout
        while process.stdout.readline() and (job := self._waiting.get()):
            source, target = job
            try:
                print(json.dumps([source, Processor.of(target)]), file=process.stdin, flush=True)
                process.stdout.readline()
            except OSError:
                return
            finally:
                self._waiting.task_done()


class CompilerThread:
    """Compiles beside the caller, as LLVM releases the interpreter lock. Its code stays loaded."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[str, Target]] = deque()
        self._loaded: list[MachineCode] = []
        self._thread = threading.Thread()

    @property
    def busy(self) -> bool:
        """False in a forked child, which has no such thread."""
        return self._thread.is_alive()

    def submit(self, source: str, target: Target) -> None:
        self._waiting.append((source, target))
        if not self.busy:
            self._thread = threading.Thread(None, self._work, "convswap compiler", daemon=True)
            with contextlib.suppress(RuntimeError):  # the system has no thread to spare
                self._thread.start()

    def finish(self) -> None:
        if self.busy:
            self._thread.join()

    def close(self) -> None:
        self._waiting.clear()

    def _work(self) -> None:
        with contextlib.suppress(IndexError, RuntimeError):
            while True:
                self._loaded.append(compile_source(*self._waiting.popleft()))


def _has_interpreter() -> bool:
    """In a frozen or embedding application, `sys.executable` would start that application."""
    named_python = Path(sys.executable or "").name.lower().startswith("python")
    return named_python and not getattr(sys, "frozen", False)


def _work() -> None:
    print("ready", flush=True)
    for line in sys.stdin:
        source, processor = json.loads(line)
        cached_object(source, Processor(*processor))
        print("done\nready", flush=True)


if __name__ == "__main__":
    _work()
