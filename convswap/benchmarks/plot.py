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
    """Speed against loss, with a labelled point for each engine."""
    plot = figure.subplots()
    for peer, label, marker in ((False, "convswap", "o"), (True, "peers", "s")):
        own = [row for row in rows if row["peer"] == peer]
        points = [(row["kl_divergence"], row["batch"] / row["seconds"]) for row in own]
        plot.scatter([x for x, _ in points], [y for _, y in points], label=label, marker=marker)
        names: dict[tuple[float, float], list[str]] = {}  # points that overlap share a label
        for row, (x, y) in zip(own, points, strict=True):
            near = (at for at in names if abs(at[0] - x) < 1e-3 and abs(at[1] / y - 1) < 0.1)
            names.setdefault(next(near, (x, y)), []).append(row["engine"])
        for number, (point, engines) in enumerate(sorted(names.items())):
            offset = (-4, 6 if (number + peer) % 2 == 0 else -13)  # neighbours take opposite sides
            plot.annotate(
                ", ".join(engines), point, offset, textcoords="offset points", size="small"
            )
    plot.set_xscale("symlog", linthresh=0.1, linscale=3)
    plot.xaxis.set_major_formatter("{x:g}")
    plot.set_xticks([0, 0.02, 0.04, 0.06, 0.08, 0.1, 1])
    plot.set(xlabel="mean KL divergence from the original", ylabel="images per second")
    plot.set(xlim=(-0.004, 30 * max(row["kl_divergence"] for row in rows) or 1), ylim=(0, None))
    plot.grid(alpha=0.3)
    plot.legend(loc="lower right", frameon=False)
    figure.suptitle(title, fontsize="medium")
    _save(figure, path)


def _save(figure: Any, path: Path) -> None:
    with atomic_path(path) as partial:
        figure.savefig(partial, format=_format(path), dpi=130)


def _format(path: Path) -> str:
    return path.suffix.lower().removeprefix(".")
