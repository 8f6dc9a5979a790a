"""The plots of one run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxwm.integers import ceil_div
from jaxwm.reporting.history import History
from jaxwm.reporting.metrics import PHASE_MARK

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# A good prediction would otherwise hide the real line.
_LINES = {"real": "-", "predicted": "--"}
_RETURN_TITLES = {
    "train/return": "Return of each training episode",
    "eval/return": "Evaluation return, with its standard deviation",
    "eval/success": "Evaluation success rate",
    "eval/imitation_return": "Evaluation return from the discriminator",
}


def panels(
    titles: Sequence[str], x_label: str, x_is_count: bool = True
) -> tuple[Figure, list[Axes]]:
    """A figure with one pair of axes per title. A count is labelled as in 10k."""
    # Importing takes up to a second, which a run spends while it compiles.
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    columns = min(3, len(titles))
    rows = ceil_div(len(titles), columns)
    width = 4.2 * columns
    height = 2.9 * rows
    figure = Figure(figsize=(width, height))
    # Fixed margins, in inches: an automatic layout takes longer than the drawing.
    margins = 0.8 / width, 0.55 / height, 1 - 0.15 / width, 1 - 0.35 / height
    figure.subplots_adjust(*margins, wspace=0.26, hspace=0.45)
    for index, title in enumerate(titles):
        axis = figure.add_subplot(rows, columns, index + 1)
        axis.set_title(title, fontsize=10, parse_math=False)
        axis.set_xlabel(x_label)
        if x_is_count:
            axis.xaxis.set_major_formatter(EngFormatter(sep=""))
        axis.grid(alpha=0.25)
        axis.spines[["top", "right"]].set_visible(False)
    return figure, figure.axes


def returns(history: History) -> Figure:
    """Training and evaluation returns, each beside what the model predicted, and success."""
    shown = {name: title for name, title in _RETURN_TITLES.items() if name in history.latest}
    figure, axes = panels(list(shown.values()), history.x_label)
    for axis, name in zip(axes, shown, strict=True):
        _curve(axis, history, name, f"{name}_std", "real")
        if (predicted := name.replace("/", "/predicted_")) in history.latest:
            _curve(axis, history, predicted, "", "predicted")
            axis.legend(frameon=False)
    return figure


def curves(history: History, names: Sequence[str]) -> Figure:
    """One panel for each metric."""
    figure, axes = panels(names, history.x_label)
    for axis, name in zip(axes, names, strict=True):
        if PHASE_MARK in name:
            axis.set_xlabel("updates in that phase")
        spread = name.replace("loss/", "loss_std/") if "loss/" in name else ""
        _curve(axis, history, name, spread, name)
        values = history.curve(name).mean
        if values.min() > 0 and values.max() > 20 * values.min():
            axis.set_yscale("log")
            axis.set_ylim(values.min() / 2, values.max() * 2)
    return figure


def times(history: History, names: Sequence[str]) -> Figure:
    """The seconds spent under each name so far."""
    figure, (axis,) = panels(["Seconds so far"], history.x_label)
    for name in names:
        curve = history.curve(name)
        axis.plot(curve.x, curve.total.cumsum(), label=name.removeprefix("time/"))
    axis.legend(frameon=False, fontsize=8)
    return figure


def traces(pairs: Mapping[str, tuple[np.ndarray, np.ndarray]], first: int = 0) -> Figure:
    """A real and a predicted value, each [T], by decision from `first`, for each title."""
    figure, axes = panels(list(pairs), "decision")
    for axis, pair in zip(axes, pairs.values(), strict=True):
        for values, label in zip(pair, ("real", "predicted"), strict=True):
            axis.plot(first + np.arange(len(values)), values, _LINES[label], label=label)
    axes[0].legend(frameon=False)
    return figure


def histograms(samples: Mapping[str, np.ndarray]) -> Figure:
    """One panel for each name, of its finite values."""
    figure, axes = panels(list(samples), "", x_is_count=False)
    for axis, values in zip(axes, samples.values(), strict=True):
        axis.stairs(*np.histogram(values[np.isfinite(values)].astype(float), 40), fill=True)
    return figure


def _curve(axis: Axes, history: History, name: str, spread: str, label: str) -> None:
    x, y, _ = history.curve(name)
    marker = "o" if len(x) < 20 else None
    (line,) = axis.plot(x, y, _LINES.get(label, "-"), label=label, marker=marker, markersize=3)
    if spread in history.latest:
        spreads = history.curve(spread)
        std = spreads.mean if len(spreads.x) == len(x) else np.interp(x, spreads.x, spreads.mean)
        axis.fill_between(x, y - std, y + std, color=line.get_color(), alpha=0.2, linewidth=0)
