"""Code that counts the processors which a process may use: `support/threads.py`, for exports."""

from collections.abc import Iterator

from convswap.backends.cpu.codegen.target import Target
from convswap.backends.cpu.codegen.values import Int
from convswap.backends.cpu.export.function import Callee, Function

USABLE_THREADS = Callee("convswap.usable_threads", "i64")
_MASK_WORDS = 128  # a bit for each of the most processors that Linux supports
_PATH = 4096
_LINE = 2 * _PATH
_BUFFER_BYTES = 32 * _PATH


class _WithMappedBuffers(Function):
    """Paths and lines are too large for the stack of a small thread."""

    def __init__(self, target: Target) -> None:
        super().__init__(target, USABLE_THREADS)
        self.mapping, self._used = self.map_memory(_BUFFER_BYTES), 0

    def buffer(self, size: int) -> Int:
        self._used += size
        assert self._used <= _BUFFER_BYTES
        return self.mapping + (self._used - size)


def usable_threads_source(target: Target) -> str:
    f = _WithMappedBuffers(target)
    f.leave_if(f.mapping.equals(-1), 1)
    threads = f.variable(_allowed_processors(f))
    for unified in (True, False):
        for group in _control_groups(f, unified):
            quota, period = _quota(f, group, unified)
            with f.when((quota > 0) & (period > 0)):
                threads.value = f.integer(f.min(threads.value, (quota + period - 1) // period))
    f.run("munmap", f.mapping, _BUFFER_BYTES)
    f.leave_if(True, f.max(threads.value, 1))
    return f.source()


def _allowed_processors(f: Function) -> Int:
    mask, count = f.stack("i64", _MASK_WORDS), f.variable(f.integer(0))
    with f.when(f.run("sched_getaffinity", 0, 8 * _MASK_WORDS, mask).equals(0)):
        for word in f.range(_MASK_WORDS):
            count.value += f.call(Int, "i64", "llvm.ctpop.i64", mask[word])
    return count.value


def _control_groups(f: Function, unified: bool) -> Iterator[Int]:
    """Loop over the folders of this process's group and its parents, as far as they are mounted."""
    own, root, mount_point, group = *(f.buffer(_PATH) for _ in range(3)), f.buffer(_LINE)
    _own_group(f, own, unified)
    fields = f"%*s %*s %*s %{_PATH - 1}s %{_PATH - 1}s"
    for line in _lines(f, "/proc/self/mountinfo"):
        of_kind = f.run("strstr", line, " - cgroup2 " if unified else " - cgroup ") > 0
        with f.when(of_kind & f.run("sscanf", line, fields, root, mount_point).equals(2)):
            # A container may have just its own group mounted, under a name that it cannot see.
            length = f.run("strlen", root)
            length = f.select(length.equals(1), f.integer(0), length)
            below = f.run("strncmp", own, root, length).equals(0)
            inside = own + f.select(below, length, f.run("strlen", own))
            f.run("snprintf", group, _LINE, "%s%s", mount_point, inside)
            with f.loop() as stop_if:
                yield group
                slash = f.run("strrchr", group, ord("/"))
                stop_if(slash < group + f.run("strlen", mount_point))
                _end_text(f, slash)


def _own_group(f: Function, path: Int, unified: bool) -> None:
    rest, controllers, listed = f"%{_PATH - 1}[^\n]", f.buffer(_PATH), f.buffer(_LINE)
    _end_text(f, path)
    for line in _lines(f, "/proc/self/cgroup"):
        if unified:
            f.run("sscanf", line, f"0::{rest}", path)
            continue
        with f.when(f.run("sscanf", line, f"%*d:%{_PATH - 1}[^:]", controllers).equals(1)):
            f.run("snprintf", listed, _LINE, ",%s,", controllers)
            with f.when(f.run("strstr", listed, ",cpu,") > 0):
                f.run("sscanf", line, f"%*d:%*[^:]:{rest}", path)


def _quota(f: Function, group: Int, unified: bool) -> tuple[Int, Int]:
    """The group's quota and its period. Neither is positive where there is none."""
    numbers, path = f.stack("i64", 2), f.buffer(_LINE)
    numbers[0] = numbers[1] = 0
    for first, name in enumerate(
        ["cpu.max"] if unified else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    ):
        f.run("snprintf", path, _LINE, f"%s/{name}", group)
        for file in _opened(f, path):
            f.run("fscanf", file, "%ld %ld" if unified else "%ld", numbers + first, numbers + 1)
    return numbers[0], numbers[1]


def _lines(f: Function, path: str) -> Iterator[Int]:
    line = f.buffer(_LINE)
    for file in _opened(f, path):
        with f.loop() as stop_if:
            stop_if(f.run("fgets", line, _LINE, file).equals(0))
            yield line


def _opened(f: Function, path: Int | str) -> Iterator[Int]:
    """Once, or not at all if the file cannot be read."""
    file = f.run("fopen", path, "re")
    with f.when(file > 0):
        yield file
        f.run("fclose", file)


def _end_text(f: Function, at: Int) -> None:
    f.do(f"store i8 0, {at.pointer()}")
