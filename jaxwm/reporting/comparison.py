"""`jaxwm plot`: learning curves over seeds, and their interquartile mean over tasks."""

import collections
import csv
import dataclasses
import fnmatch
import itertools
import logging
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import trim_mean

from jaxwm import files
from jaxwm.errors import UserError, unknown
from jaxwm.reporting.figures import panels
from jaxwm.reporting.metrics import axis_of, read_metrics, series

log = logging.getLogger(__name__)

_AXES = {
    "steps": ("env_steps", "simulator steps"),
    "seconds": ("seconds", "wall time in seconds"),
    "updates": ("updates", "updates"),
}
# Runs that differ only in these are seeds of one experiment.
_INCIDENTAL = (
    "seed", "steps", "*_every", "keep_checkpoints", "device", "report.*", "evaluation.envs",
    "evaluation.episodes", "env.workers", "env.timeout", "env.repeatable", "quick_compile",
    "format_version", "versions.*", "git_commit", "spec.*",
)  # fmt: skip
_ALL_TASKS = "all tasks"
_BOOTSTRAP_SAMPLES = 2000


@dataclasses.dataclass
class Curve:
    """One run's metric."""

    settings: dict[str, Any]
    x: np.ndarray
    y: np.ndarray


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
    column, x_label = _AXES[x]
    if x == "steps":  # Runs that collect nothing have only their updates to go by.
        column, x_label = axis_of([row for run in runs for row in read_metrics(run)])
    points = summarise(_read(runs, metric, column), bins)
    out.parent.mkdir(parents=True, exist_ok=True)
    _draw(points, metric, x_label, out)
    with out.with_suffix(".csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(column if name == "x" else name for name in Point._fields)
        writer.writerows((_text(p.task), _text(p.config), *p[2:]) for p in points)
    return out.with_suffix(".csv")


def summarise(curves: Sequence[Curve], bins: int) -> list[Point]:
    """Per task, the mean over seeds and its standard deviation; over tasks, the IQM."""
    groups: dict[str, dict[str, list[Curve]]] = collections.defaultdict(dict)
    for curve, label in zip(curves, _labels(curves), strict=True):
        groups[label].setdefault(curve.settings["env.name"], []).append(curve)
    points = []
    for label, tasks in sorted(groups.items()):
        for task, seeds in sorted(tasks.items()):
            for x, values in _binned(seeds, bins):
                mean, std, count = np.nanmean(values), np.nanstd(values), np.isfinite(values).sum()
                points.append(Point(task, label, x, mean, mean - std, mean + std, int(count)))
        if len(tasks) > 1:
            points += _across_tasks(label, list(tasks.values()), bins)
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
    for x, values in _binned([curve for seeds in tasks for curve in seeds], bins):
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
        values = [
            curve.y[inside].mean()
            if inside.any()
            else np.interp(x, curve.x, curve.y, np.nan, np.nan)
            for curve, inside in members
        ]
        yield x, np.array(values)


def _read(runs: Sequence[Path], metric: str, column: str) -> list[Curve]:
    curves, names, left_out = [], set[str](), {}
    for folder in {run.resolve() if files.is_local(run) else run: run for run in runs}.values():
        rows = read_metrics(folder)
        names.update(name for row in rows for name in row)
        settings = dict(_flatten(files.read_json(folder / "config.json")))
        x, y = series(rows, metric, column)
        if not len(x):
            left_out[folder] = f"has no {metric}"
        elif column == "env_steps" and axis_of(rows)[0] != column:
            left_out[folder] = "took no steps, so it needs --x updates"
        else:
            curves.append(Curve(settings, x, y))
    if not curves:
        raise unknown("metric", metric, names) if names else UserError("no run has logged anything")
    for folder, reason in left_out.items():
        log.warning("%s %s, and is left out.", folder, reason)
    return curves


def _flatten(content: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in content.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        elif not any(fnmatch.fnmatch(prefix + name, pattern) for pattern in _INCIDENTAL):
            yield prefix + name, value


def _labels(curves: Sequence[Curve]) -> list[str]:
    """Each run's config name, and the settings that tell runs of that name apart.

    Settings that differ only between tasks are taken for task defaults, except what is observed.
    """
    varied: dict[str, set[str]] = collections.defaultdict(set)
    for a, b in itertools.combinations((curve.settings for curve in curves), 2):
        if a["name"] == b["name"]:
            keys = a.keys() | b.keys() if a["env.name"] == b["env.name"] else {"env.observation"}
            varied[a["name"]] |= {key for key in keys if a.get(key) != b.get(key)}
    return [
        ", ".join(
            [own["name"] or "run", *(f"{k}={own.get(k)}" for k in sorted(varied[own["name"]]))]
        )
        for own in (curve.settings for curve in curves)
    ]


def _draw(points: Sequence[Point], metric: str, x_label: str, out: Path) -> None:
    tasks = sorted({point.task for point in points}, key=lambda task: (task == _ALL_TASKS, task))
    titles = [f"{task}: IQM, 95% interval" if task == _ALL_TASKS else task for task in tasks]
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
                names.append(textwrap.fill(f"{label} (n={count})", 50))
        axis.set_ylabel(metric, parse_math=False)
        for text in axis.legend(axis.lines, names, frameon=False, fontsize=7).get_texts():
            text.set_parse_math(False)
    figure.savefig(out, dpi=150)


def _text(name: str) -> str:
    """Keeps a spreadsheet from reading a name as a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name
