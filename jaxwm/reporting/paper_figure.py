"""Draws the figure of `jaxwm plot`: a panel for each task, and one legend below them."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from jaxwm import files
from jaxwm.integers import ceil_div
from jaxwm.reporting.grouping import Groups

SUFFIXES = (".png", ".pdf", ".svg")
# In a figure's metadata, where it tells jaxwm's own figures from a user's.
CREATOR = "jaxwm plot"
ALL_TASKS = "all tasks"

_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,
    # TrueType, since many publishers refuse Type 3 fonts.
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
}
_PANEL_INCHES = (3.4, 2.6)
_COLUMNS = 3
_LETTER_INCHES = 0.075
_DPI = 200


class Point(NamedTuple):
    """One point of a line, and one line of the CSV file."""

    task: str
    config: str
    x: float
    value: float
    low: float
    high: float
    runs: int


class Look(NamedTuple):
    """The texts and the size of a figure. Each has a default."""

    title: str | None = None
    x_label: str | None = None
    y_label: str | None = None
    size: tuple[float, float] | None = None  # In inches.
    has_bands: bool = True


def save_figure(out: Path, points: Sequence[Point], groups: Groups, look: Look) -> None:
    """Writes the figure in the format of its suffix."""
    with mpl.rc_context(_STYLE), files.replacing(out) as file:
        kind = out.suffix.lower().removeprefix(".")
        figure = _draw(points, groups, look)
        figure.savefig(file, format=kind, dpi=_DPI, metadata={"Creator": CREATOR})


def _draw(points: Sequence[Point], groups: Groups, look: Look) -> Figure:
    tasks = sorted({point.task for point in points}, key=lambda task: (task == ALL_TASKS, task))
    columns = min(len(tasks), _COLUMNS)
    rows = ceil_div(len(tasks), columns)
    width, height = look.size or (_PANEL_INCHES[0] * columns, _PANEL_INCHES[1] * rows)
    figure = Figure(figsize=(width, height), layout="constrained")
    styles = {line: _style(index, groups[line]) for index, line in enumerate(sorted(groups))}
    for index, task in enumerate(tasks):
        axis = figure.add_subplot(rows, columns, index + 1)
        title = f"{task}: IQM, 95% interval" if task == ALL_TASKS else task
        axis.set_title(_wrapped(title, width / columns - 0.4))
        axis.set_xlabel(look.x_label or "")
        axis.set_ylabel(look.y_label if look.y_label and index % columns == 0 else "")
        if task == ALL_TASKS:
            axis.set_ylabel("normalised within each task")
        axis.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
        axis.xaxis.set_major_formatter(EngFormatter(sep=""))
        axis.grid(alpha=0.25)
        for line, style in styles.items():
            if own := [point[2:] for point in points if point[:2] == (task, line)]:
                x, value, low, high, _ = np.array(own).T
                axis.plot(x, value, marker="o" if len(x) < 10 else None, markersize=3, **style)
                if look.has_bands:
                    axis.fill_between(x, low, high, color=style["color"], alpha=0.2, linewidth=0)
    if look.title:
        figure.suptitle(look.title)

    task_count = len(tasks) - 1 if ALL_TASKS in tasks else None
    names = [_wrapped(_name(x, points, len(groups[x]), task_count), width - 0.6) for x in styles]
    widest = max(len(part) for name in names for part in name.splitlines())
    figure.legend(
        [Line2D([], [], **style) for style in styles.values()],
        names,
        loc="outside lower center",
        ncols=max(int(width / (widest * _LETTER_INCHES + 0.6)), 1),
        frameon=False,
    )
    if not look.size:  # The panels keep their size, however long the legend is.
        figure.set_figheight(height + figure.legends[0].get_window_extent().height / figure.dpi)
    return figure


def _style(index: int, tasks: dict) -> dict:
    """Published curves are dashed. The colours repeat after ten lines, and then have dots."""
    is_published = next(iter(tasks.values()))[0].is_published
    return {"color": f"C{index}", "linestyle": "--" if is_published else "-" if index < 10 else ":"}


def _name(line: str, points: Sequence[Point], covered: int, task_count: int | None) -> str:
    """A line's name, its count of seeds, and how many of the tasks it has if not all."""
    counts = [point.runs for point in points if point.config == line and point.task != ALL_TASKS]
    seeds = "-".join(map(str, sorted({min(counts), max(counts)})))
    tasks = f", {covered} of {task_count} tasks" if task_count and covered < task_count else ""
    return f"{line} (n={seeds}{tasks})"


def _wrapped(text: str, inches: float) -> str:
    return textwrap.fill(text, max(int(inches / _LETTER_INCHES), 10))
