"""`jaxwm plot`: learning curves over seeds, and their interquartile mean over tasks."""

import logging
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import trim_mean

from jaxwm import files
from jaxwm.errors import UserError
from jaxwm.reporting import grouping
from jaxwm.reporting.figures import panels
from jaxwm.reporting.grouping import Curve, Groups
from jaxwm.reporting.tables import write_table

log = logging.getLogger(__name__)

_COLUMNS = {"steps": "env_steps", "seconds": "seconds", "updates": "updates"}
_X_LABELS = {
    "env_steps": "simulator steps",
    "seconds": "wall time in seconds",
    "updates": "updates",
}
# In a figure's metadata, where it tells jaxwm's own figures from a user's.
_CREATOR = "jaxwm plot"
_ALL_TASKS = "all tasks"
_BOOTSTRAP_SAMPLES = 2000
_MAX_TASKS = 300


class Point(NamedTuple):
    """One line of the CSV file."""

    task: str
    config: str
    x: float
    value: float
    low: float
    high: float
    runs: int


def plot(runs: Sequence[Path], out: Path, metric: str, x: str, bins: int) -> Path:
    """Writes the figure to `out`, and returns the path of the CSV file beside it."""
    if out.suffix.lower() not in (".png", ".pdf"):
        raise UserError(f"--out must end in .png or .pdf, not {out.name!r}")
    table = _table_beside(out)
    curves, column = grouping.read(runs, metric, _COLUMNS[x])
    groups = grouping.group(curves)
    points = summarise(groups, bins)
    figure = _draw(points, groups, metric, _X_LABELS[column])
    with files.replacing(out) as file:
        kind = out.suffix.lower().removeprefix(".")
        figure.savefig(file, format=kind, dpi=150, metadata={"Creator": _CREATOR})
    rows = [(_text(point.task), _text(point.config), *point[2:]) for point in points]
    write_table(table, [_header(column), *rows])
    return table


def _table_beside(out: Path) -> Path:
    """Where the points go. Neither they nor the figure replace a file that jaxwm did not write."""
    names = out.with_suffix(".csv"), out.with_name(f"{out.stem}-points.csv")
    if out.exists() and out.stat().st_size:
        # The first release did not sign its figures, but always wrote the table.
        is_own = out.is_file() and (
            _CREATOR.encode() in out.read_bytes() or _is_own_table(names[0])
        )
        if not is_own:
            raise UserError(f"{out} exists, and jaxwm did not draw it; choose another --out")
    for name in names:
        if not name.exists() or _is_own_table(name):
            return name
    raise UserError(f"{names[0]} and {names[1]} are both taken; choose another --out")


def _is_own_table(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.readline(200).rstrip("\n").split(",") in map(_header, _X_LABELS)


def _header(column: str) -> list[str]:
    return [column if name == "x" else name for name in Point._fields]


def summarise(groups: Groups, bins: int) -> list[Point]:
    """Per task, the mean over seeds and its standard deviation; over tasks, the IQM."""
    every_task = {task for tasks in groups.values() for task in tasks}
    if len(every_task) > _MAX_TASKS:
        raise UserError(f"a figure has at most {_MAX_TASKS} tasks, not {len(every_task)}")
    points = []
    for label, tasks in sorted(groups.items()):
        for task, seeds in sorted(tasks.items()):
            for x, values in _binned(seeds, bins):
                mean = np.nanmean(values)
                std = np.nanstd(values)
                count = int(np.isfinite(values).sum())
                points.append(Point(task, label, x, mean, mean - std, mean + std, count))
        if len(tasks) > 1:
            points += _across_tasks(label, list(tasks.values()), bins)
    if any(point.task == _ALL_TASKS for point in points):
        for label, tasks in sorted(groups.items()):
            if missing := sorted(every_task - tasks.keys()):
                fate = "covers only the others" if len(tasks) > 1 else "leaves it out"
                message = "%r has no run of %s, so the panel of all tasks %s."
                log.warning(message, label, " or ".join(missing), fate)
    return points


def interquartile_mean(tasks: Sequence[np.ndarray]) -> tuple[float, float, float]:
    """The mean of the middle half of all scores, and its 95% interval (Agarwal et al. 2021).

    The bootstrap is stratified: it draws seeds anew within each task's scores, [seeds].
    """
    rng = np.random.default_rng(0)
    draws = np.hstack([rng.choice(scores, (_BOOTSTRAP_SAMPLES, len(scores))) for scores in tasks])
    low, high = np.percentile(trim_mean(draws, 0.25, axis=1), [2.5, 97.5])
    return trim_mean(np.concatenate(tasks), 0.25), low, high


def _across_tasks(label: str, tasks: list[list[Curve]], bins: int) -> Iterator[Point]:
    ends = np.cumsum([len(seeds) for seeds in tasks])
    curves = [curve for seeds in tasks for curve in seeds]
    shortest = min(curves, key=lambda curve: curve.x.max())
    if shortest.x.max() < (1 - 1 / bins) * max(curve.x.max() for curve in curves):
        log.warning("Over all tasks, %r ends where %s does.", label, shortest.folder)
    for x, values in _binned(curves, bins):
        if np.isfinite(values).all():
            estimate = interquartile_mean(np.split(values, ends[:-1]))
            yield Point(_ALL_TASKS, label, x, *estimate, len(values))


def _binned(curves: Sequence[Curve], bins: int) -> Iterator[tuple[float, np.ndarray]]:
    """Each bin's last x, and each run's mean in it.

    A run with no point in a bin is interpolated, or is NaN before its start and after its end.
    """
    edges = np.linspace(0, max(curve.x.max() for curve in curves), bins + 1)[1:]
    indices = [np.searchsorted(edges, curve.x) for curve in curves]
    for index in np.unique(np.concatenate(indices)):
        members = [(curve, own == index) for curve, own in zip(curves, indices, strict=True)]
        x = max(float(curve.x[inside].max()) for curve, inside in members if inside.any())
        values = np.array([np.interp(x, curve.x, curve.y, np.nan, np.nan) for curve in curves])
        for run, (curve, inside) in enumerate(members):
            if inside.any():
                values[run] = curve.y[inside].mean()
        yield x, values


def _draw(points: Sequence[Point], groups: Groups, metric: str, x_label: str) -> Figure:
    tasks = sorted({point.task for point in points}, key=lambda task: (task == _ALL_TASKS, task))
    titles = [textwrap.fill(task, 48) for task in tasks]
    if _ALL_TASKS in tasks:
        titles[-1] += ": IQM, 95% interval"
    figure, axes = panels(titles, x_label)
    labels = sorted({point.config for point in points})
    for task, axis in zip(tasks, axes, strict=True):
        names = []
        for colour, label in enumerate(labels):
            if own := [point[2:] for point in points if point[:2] == (task, label)]:
                x, value, low, high, runs = np.array(own).T
                axis.plot(x, value, color=f"C{colour}", marker="o", markersize=3)
                axis.fill_between(x, low, high, color=f"C{colour}", alpha=0.2, linewidth=0)
                count = "-".join(f"{n:.0f}" for n in sorted({runs.min(), runs.max()}))
                if task == _ALL_TASKS:
                    count += f", {len(groups[label])} of {len(tasks) - 1} tasks"
                names.append(textwrap.fill(f"{label} (n={count})", 50))
        axis.set_ylabel(metric, parse_math=False)
        for text in axis.legend(axis.lines, names, frameon=False, fontsize=7).get_texts():
            text.set_parse_math(False)
    return figure


def _text(name: str) -> str:
    """Keeps a spreadsheet from reading a name as a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name
