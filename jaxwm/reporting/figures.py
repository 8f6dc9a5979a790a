"""The plots of one run."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from jaxwm.reporting.metrics import Row, series

# A good prediction would otherwise hide the real line.
_LINES = {"real": "-", "predicted": "--"}


def panels(titles: Sequence[str], x_label: str, columns: int = 3) -> tuple[Figure, list[Any]]:
    """A figure with one pair of axes per title."""
    columns = min(columns, len(titles))
    rows = math.ceil(len(titles) / columns)
    figure, axes = Figure(figsize=(4.2 * columns, 2.9 * rows), layout="constrained"), []
    for index, title in enumerate(titles):
        axis = figure.add_subplot(rows, columns, index + 1)
        axis.set_title(title, fontsize=10, parse_math=False)
        axis.set_xlabel(x_label)
        axis.xaxis.set_major_formatter(EngFormatter(sep=""))
        axis.grid(alpha=0.25)
        axis.spines[["top", "right"]].set_visible(False)
        axes.append(axis)
    return figure, axes


def returns(rows: Sequence[Row]) -> Figure:
    """Training and evaluation returns, each beside what the model predicted."""
    titles = ["Return of each training episode", "Evaluation return, with its standard deviation"]
    figure, axes = panels(titles, "simulator steps")
    for axis, group in zip(axes, ("train", "eval"), strict=True):
        for name, label in (("return", "real"), ("predicted_return", "predicted")):
            _curve(axis, rows, f"{group}/{name}", f"{group}/{name}_std", label)
        if axis.lines:
            axis.legend(frameon=False)
    return figure


def curves(rows: Sequence[Row], groups: Sequence[str]) -> Figure | None:
    """One panel for each metric in `groups`, or nothing if there is none."""
    names = sorted({name for row in rows for name in row if name.partition("/")[0] in groups})
    if not names:
        return None
    figure, axes = panels(names, "simulator steps")
    for axis, name in zip(axes, names, strict=True):
        _curve(axis, rows, name, name.replace("/", "_std/", 1), name)
        values = series(rows, name)[1]
        if values.min() > 0 and values.max() > 20 * values.min():
            axis.set_yscale("log")
            axis.set_ylim(values.min() / 2, values.max() * 2)
    return figure


def traces(pairs: Mapping[str, tuple[np.ndarray, np.ndarray]], first: int = 0) -> Figure:
    """A real and a predicted value, each [T], by decision from `first`, for each title."""
    figure, axes = panels(list(pairs), "decision")
    for axis, pair in zip(axes, pairs.values(), strict=True):
        for values, label in zip(pair, ("real", "predicted"), strict=True):
            axis.plot(first + np.arange(len(values)), values, _LINES[label], label=label)
    axes[0].legend(frameon=False)
    return figure


def _curve(axis: Any, rows: Sequence[Row], name: str, spread: str, label: str) -> None:
    x, y = series(rows, name)
    if len(x):
        (line,) = axis.plot(
            x,
            y,
            _LINES.get(label, "-"),
            label=label,
            marker="o" if len(x) < 20 else None,
            markersize=3,
        )
        std = np.array([row.get(spread, 0) for row in rows if name in row])
        axis.fill_between(x, y - std, y + std, color=line.get_color(), alpha=0.2, linewidth=0)
