"""The function that slow work reports to, `progress(stage, done, total)`, and its display."""

import functools
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
)
from rich.progress import Progress as Bars

from convswap.support.text import console, printable

Progress = Callable[[str, int, int], None]


def silent(stage: str, done: int, total: int) -> None:
    pass


_BARS_SHOWN = 6
_SECONDS_BETWEEN_LINES, _PATIENCE = 15.0, 3.0


@contextmanager
def progress_bars(unasked: bool = False) -> Iterator[Progress]:
    """Bars in a terminal or notebook; a line now and then in a log.

    `unasked`, the bars wait a few seconds before they appear, and a log gets nothing.
    """
    screen = console(sys.stderr)
    if not (screen.is_interactive or screen.is_jupyter):
        yield silent if unasked else _as_lines(screen)
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    # No refresh thread: it would take the GIL in the middle of a measurement.
    bars = Bars(*columns, console=screen, transient=True, auto_refresh=False, redirect_stdout=False)
    try:
        yield _as_bars(bars, time.monotonic() + _PATIENCE * unasked)
    finally:
        if bars.live.is_started:
            bars.stop()


def announcer() -> Callable[[str], object]:
    """Prints each line once, to where the bars go."""
    return functools.cache(lambda text: console(sys.stderr).print(printable(text), soft_wrap=True))


def _as_bars(bars: Bars, shown_from: float) -> Progress:
    tasks: dict[str, TaskID] = {}
    drawn_at = 0.0

    def show(stage: str, done: int, total: int) -> None:
        nonlocal drawn_at
        if stage not in tasks:
            if len(tasks) == _BARS_SHOWN:
                bars.remove_task(tasks.pop(next(iter(tasks))))
            tasks[stage] = bars.add_task(printable(stage), total=total)
        bars.update(tasks[stage], completed=done, total=total)
        if time.monotonic() >= shown_from and (done >= total or time.monotonic() - drawn_at > 0.1):
            bars.start()
            bars.refresh()
            drawn_at = time.monotonic()

    return show


def _as_lines(screen: Console) -> Progress:
    printed_at: dict[str, float] = {}

    def show(stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        if total == 0:
            return
        if stage not in printed_at:
            screen.print(f"{printable(stage)} ...", soft_wrap=True)
        elif now - printed_at[stage] >= _SECONDS_BETWEEN_LINES and done < total:
            screen.print(f"{printable(stage)} {done / total:.0%}", soft_wrap=True)
        else:
            return
        printed_at[stage] = now

    return show
