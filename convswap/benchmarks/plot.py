"""The benchmarks' plots."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from convswap.benchmarks.cells import Row
from convswap.support.errors import InputError
from convswap.support.files import atomic_path

_AXES = {"sparsity": "share of weights that are zero", "kernel": "kernel size"}


def new_figure(path: Path) -> Any:
    """Made before the sweep, so that a missing library or an unknown format costs no time."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise InputError("--plot needs matplotlib; install convswap's `bench` extra") from error
    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    if _format(path) not in figure.canvas.get_supported_filetypes():
        raise InputError(f"cannot tell the format of {path}: end its name in .png, .svg or .pdf")
    return figure


def draw_sweep(figure: Any, rows: Sequence[Row], axis: str, title: str, path: Path) -> None:
    from matplotlib.ticker import LogLocator, NullFormatter

    plot = figure.subplots()
    timed = [row for row in rows if "speedup" in row and "method" in row]  # no baselines
    several_dtypes = len({row["dtype"] for row in timed}) > 1
    for name, dtype in dict.fromkeys((row["implementation"], row["dtype"]) for row in timed):
        line = [row for row in timed if (row["implementation"], row["dtype"]) == (name, dtype)]
        x, median, low, high = (
            [row[key] for row in line] for key in (axis, "speedup", "speedup_low", "speedup_high")
        )
        (drawn,) = plot.plot(x, median, ".-", label=f"{name}, {dtype}" if several_dtypes else name)
        plot.fill_between(x, low, high, color=drawn.get_color(), alpha=0.2, linewidth=0)
    plot.axhline(1, color="black", linewidth=0.8)
    plot.set(xlabel=_AXES[axis], ylabel="speedup over the faster F.conv2d", yscale="log")
    plot.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    plot.yaxis.set_major_formatter("{x:g}x")
    plot.yaxis.set_minor_formatter(NullFormatter())
    plot.grid(alpha=0.3)
    figure.suptitle(title, fontsize="medium")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    _save(figure, path)


def draw_tradeoff(figure: Any, rows: Sequence[Row], title: str, path: Path) -> None:
    """Each engine's time beside its loss, fastest last."""
    rows = sorted(rows, key=lambda row: row["seconds"])
    names = [row["engine"] if row["peer"] else f"convswap {row['engine']}" for row in rows]
    colours = ["tab:gray" if row["peer"] else "tab:blue" for row in rows]
    panels = (("seconds", 1000, "ms", "%.1f"), ("kl_divergence", 1, "mean KL divergence", "%.3f"))
    for plot, (key, scale, label, form) in zip(
        figure.subplots(1, 2, sharey=True), panels, strict=True
    ):
        plot.bar_label(
            plot.barh(names, [scale * row[key] for row in rows], color=colours), fmt=form, padding=3
        )
        plot.set(xlabel=label, xticks=[])
        plot.margins(x=0.3)
    figure.suptitle(title, fontsize="medium")
    _save(figure, path)


def _save(figure: Any, path: Path) -> None:
    with atomic_path(path) as partial:
        figure.savefig(partial, format=_format(path), dpi=130)


def _format(path: Path) -> str:
    return path.suffix.lower().removeprefix(".")
