"""`jaxwm plot`: learning curves over seeds, and their interquartile mean over tasks."""

import dataclasses
import logging
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator
from scipy.stats import trim_mean

from jaxwm import files
from jaxwm.errors import UserError, unknown
from jaxwm.integers import ceil_div
from jaxwm.plotting import scores
from jaxwm.plotting.curves import Curve, Groups, add_published, group, read_runs
from jaxwm.reporting.console import as_text, write_table

log = logging.getLogger(__name__)

# Draws the figure of `jaxwm plot`: a panel for each task, and one legend below them.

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
_PANEL_COLUMNS = 3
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
    columns = min(len(tasks), _PANEL_COLUMNS)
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


_COLUMNS = {"steps": "env_steps", "seconds": "seconds", "updates": "updates"}
_X_LABELS = {
    "env_steps": "simulator steps",
    "seconds": "wall time in seconds",
    "updates": "updates",
}
_BOOTSTRAP_SAMPLES = 2000
_MAX_TASKS = 300


@dataclasses.dataclass(frozen=True)
class Options:
    """The further options of `jaxwm plot`."""

    look: Look = Look()
    band: scores.Band = "std"
    labels: Mapping[str, str] = dataclasses.field(default_factory=dict)  # New names, by old ones.
    published: Sequence[Path] = ()
    scores: Path | None = None


class Plotted(NamedTuple):
    """What `plot` leaves beside its figure."""

    table: Path  # The CSV file of its points.
    scores: list[scores.Score]


def plot(
    runs: Sequence[Path], out: Path, metric: str, x: str, bins: int, options: Options | None = None
) -> Plotted:
    """Writes the figure to `out`, and its points beside it."""
    options = options or Options()
    if out.suffix.lower() not in SUFFIXES:
        raise UserError(f"--out must end in .png, .pdf or .svg, not {out.name!r}")
    table = _table_beside(out)
    if options.scores:
        scores.require_free(options.scores, table)
    curves, column = read_runs(runs, metric, _COLUMNS[x])
    groups = group(curves)
    if options.published and column != "env_steps":
        raise UserError(f"published curves go by simulator steps, and this figure by {column}")
    for path in options.published:
        add_published(groups, path, metric)
    groups = _relabelled(groups, options.labels)
    points = summarise(groups, bins, options.band)
    final = scores.final_scores(groups)
    if options.scores:
        scores.write(options.scores, final)
    look = options.look
    look = look._replace(x_label=look.x_label or _X_LABELS[column], y_label=look.y_label or metric)
    save_figure(out, points, groups, look)
    rows = [(as_text(point.task), as_text(point.config), *point[2:]) for point in points]
    write_table(table, [_header(column), *rows])
    return Plotted(table, final)


def _relabelled(groups: Groups, labels: Mapping[str, str]) -> Groups:
    """`groups`, with other names for some of its lines and panels."""
    tasks = {task for own in groups.values() for task in own}
    for old in labels.keys() - groups.keys() - tasks:
        raise unknown("line or task", old, [*groups, *tasks])
    for names in (groups, tasks):
        if len({labels.get(name, name) for name in names}) < len(names):
            raise UserError("--label would give two lines, or two panels, one name")
    return {
        labels.get(line, line): {labels.get(task, task): seeds for task, seeds in own.items()}
        for line, own in groups.items()
    }


def _table_beside(out: Path) -> Path:
    """Where the points go. Neither they nor the figure replace a file that jaxwm did not write."""
    names = out.with_suffix(".csv"), out.with_name(f"{out.stem}-points.csv")
    if out.exists() and out.stat().st_size:
        # The first release did not sign its figures, but always wrote the table.
        is_own = out.is_file() and (CREATOR.encode() in out.read_bytes() or _is_own_table(names[0]))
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


def summarise(groups: Groups, bins: int, band: scores.Band = "std") -> list[Point]:
    """Per task, the mean over seeds and a band around it; over tasks, the normalised IQM."""
    every_task = {task for tasks in groups.values() for task in tasks}
    if len(every_task) > _MAX_TASKS:
        raise UserError(f"a figure has at most {_MAX_TASKS} tasks, not {len(every_task)}")
    ranges = {task: _range(groups, task) for task in every_task}
    points = []
    for label, tasks in sorted(groups.items()):
        for task, seeds in sorted(tasks.items()):
            for x, values in _binned(seeds, bins):
                known = values[np.isfinite(values)]
                points.append(Point(task, label, x, *scores.spread(known, band), len(known)))
        if len(tasks) > 1:
            scaled = [[_normalised(x, *ranges[task]) for x in own] for task, own in tasks.items()]
            points += _across_tasks(label, scaled, bins)
    if any(point.task == ALL_TASKS for point in points):
        for label, tasks in sorted(groups.items()):
            if missing := sorted(every_task - tasks.keys()):
                fate = "covers only the others" if len(tasks) > 1 else "leaves it out"
                message = "%r has no run of %s, so the panel of all tasks %s."
                log.warning(message, label, " or ".join(missing), fate)
    return points


def _range(groups: Groups, task: str) -> tuple[float, float]:
    """The lowest and the highest value that any line has in a task."""
    values = np.concatenate([x.y for tasks in groups.values() for x in tasks.get(task, ())])
    return values.min(), values.max()


def _normalised(curve: Curve, low: float, high: float) -> Curve:
    return dataclasses.replace(curve, y=(curve.y - low) / ((high - low) or 1))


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
            yield Point(ALL_TASKS, label, x, *estimate, len(values))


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
