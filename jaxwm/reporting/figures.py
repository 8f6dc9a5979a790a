"""The plots of one run, and where the pictures of its evaluations are kept."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxwm import files
from jaxwm.integers import ceil_div
from jaxwm.reporting.metrics import PHASE_MARK, History

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# A good prediction would otherwise hide the real line.
_LINES = {"real": "-", "predicted": "--"}
_KINDS = "-", "--", ":"
_MAX_FREE_RUN_ROWS = 2000
_LEGEND_COLUMNS = 4
_LEGEND_ROW_INCHES = 0.2
_RETURN_TITLES = {
    "eval/return": "Evaluation return, with its standard deviation",
    "train/return": "Return of training episodes, smoothed",
    "eval/length": "Length of evaluation episodes, in simulator steps",
    "eval/success": "Evaluation success rate",
    "eval/imitation_return": "Evaluation return from the discriminator",
}


def panels(
    titles: Sequence[str], x_label: str, x_is_count: bool = True, across: int = 3
) -> tuple[Figure, list[Axes]]:
    """A figure with one pair of axes per title. A count is labelled as in 10k."""
    # Importing takes up to a second, which a run spends while it compiles.
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    columns = min(across, len(titles))
    rows = ceil_div(len(titles), columns)
    width = 12.6 / across * columns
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
        axis.ticklabel_format(axis="y", scilimits=(-3, 5))  # Long labels would not fit.
        axis.grid(alpha=0.25)
        axis.spines[["top", "right"]].set_visible(False)
    return figure, figure.axes


def returns(history: History) -> list[Figure]:
    """Evaluation and training returns, beside predicted and random ones, lengths and success."""
    drawn = []
    for name, title in _RETURN_TITLES.items():
        if name in history.latest:
            figure, (axis,) = panels([title], history.x_label)
            _curve(axis, history, name, f"{name}_std", "real")
            if (predicted := name.replace("/", "/predicted_")) in history.latest:
                _curve(axis, history, predicted, "", "predicted")
            random = history.latest.get("eval/random_return")
            if random is not None and name in ("eval/return", "train/return"):
                axis.axhline(random, color="grey", linestyle=":", label="random actions")
            if len(axis.get_legend_handles_labels()[1]) > 1:
                _legend_below(figure, axis)
            drawn.append(figure)
    return drawn


def curve(history: History, name: str) -> Figure:
    """One metric, on a logarithmic scale if it spans much."""
    x_label = "updates in that phase" if PHASE_MARK in name else history.x_label
    figure, (axis,) = panels([name], x_label)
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
        points = history.curve(name)
        axis.plot(points.x, points.total.cumsum(), label=name.removeprefix("time/"))
    _legend_below(figure, axis)
    return figure


def traces(pairs: Mapping[str, tuple[np.ndarray, np.ndarray]], first: int = 0) -> Figure:
    """A real and a predicted value, each [T], by decision from `first`, for each title."""
    figure, axes = panels(list(pairs), "decision")
    for axis, pair in zip(axes, pairs.values(), strict=True):
        for values, label in zip(pair, ("real", "predicted"), strict=True):
            axis.plot(first + np.arange(len(values)), values, _LINES[label], label=label)
    _legend_below(figure, axes[0])
    return figure


def free_run(
    columns: Sequence[str],
    real: np.ndarray,
    predicted: Mapping[str, np.ndarray],
    interval: tuple[np.ndarray, np.ndarray] | None,
) -> Figure:
    """The first rows of a free run, [T, C], in a wide panel for each of the first `columns`."""
    figure, axes = panels(columns, "rows since the last reading", across=1)
    for i, axis in enumerate(axes):
        steps = 1 + np.arange(min(len(real), _MAX_FREE_RUN_ROWS))
        axis.plot(steps, real[: len(steps), i], color="black", linewidth=1, label="real")
        for number, (label, values) in enumerate(predicted.items()):
            axis.plot(steps, values[: len(steps), i], _KINDS[number], linewidth=1.2, label=label)
        if interval:
            low, high = (x[: len(steps), i] for x in interval)
            axis.fill_between(steps[: len(low)], low, high, alpha=0.2, label="90% interval")
    _legend_below(figure, axes[0])
    return figure


def horizons(columns: Sequence[str], errors: Mapping[str, np.ndarray]) -> Figure:
    """Each model's error, [H, C], by the rows that it looks ahead."""
    figure, axes = panels(columns, "rows ahead")
    for i, axis in enumerate(axes):
        for number, (label, values) in enumerate(errors.items()):
            axis.plot(1 + np.arange(len(values)), values[:, i], _KINDS[number], label=label)
        shown = np.concatenate([values[:, i] for values in errors.values()])
        if np.nanmin(shown) > 0 and np.nanmax(shown) > 20 * np.nanmedian(shown[: len(values)]):
            axis.set_yscale("log")
        else:
            axis.set_ylim(bottom=0)
    _legend_below(figure, axes[0])
    return figure


def histograms(samples: Mapping[str, np.ndarray]) -> Figure:
    """One panel for each name, of its finite values."""
    figure, axes = panels(list(samples), "", x_is_count=False)
    for axis, values in zip(axes, samples.values(), strict=True):
        axis.stairs(*np.histogram(values[np.isfinite(values)].astype(float), 40), fill=True)
    return figure


def smoothed(values: np.ndarray) -> np.ndarray:
    """The mean of each of `values`, [P], and its neighbours: about a tenth of all, in a window."""
    window = np.ones(2 * (len(values) // 20) + 1)
    return np.convolve(values, window, "same") / np.convolve(np.ones(len(values)), window, "same")


def _legend_below(figure: Figure, axis: Axes) -> None:
    """Names the lines of `axis` under all panels, where the names cover no curve."""
    lines, labels = axis.get_legend_handles_labels()
    room = _LEGEND_ROW_INCHES * ceil_div(len(labels), _LEGEND_COLUMNS) / figure.get_figheight()
    figure.subplots_adjust(bottom=figure.subplotpars.bottom + room)
    figure.legend(
        lines,
        labels,
        loc="lower center",
        ncols=_LEGEND_COLUMNS,
        frameon=False,
        fontsize=8,
        borderaxespad=0,
    )


def _curve(axis: Axes, history: History, name: str, spread: str, label: str) -> None:
    x, y, _ = history.curve(name)
    marker = "o" if len(x) < 20 else None
    is_per_episode = name.startswith("train/")
    shown = smoothed(y) if is_per_episode else y
    (line,) = axis.plot(x, shown, _LINES.get(label, "-"), label=label, marker=marker, markersize=3)
    if is_per_episode:
        axis.plot(x, y, color=line.get_color(), alpha=0.2, linewidth=0.8)
    if spread in history.latest:
        spreads = history.curve(spread)
        std = spreads.mean if len(spreads.x) == len(x) else np.interp(x, spreads.x, spreads.mean)
        axis.fill_between(x, y - std, y + std, color=line.get_color(), alpha=0.2, linewidth=0)


# The plots of a run that is given its goals.

_DISTANCE_BINS = 5


def success_by_distance(outcomes: Mapping[str, np.ndarray]) -> Figure:
    """For each player's distances and successes, [2, N], the rate in equally full bins."""
    figure, (axis,) = panels(["Share of the goals that are reached"], "distance", x_is_count=False)
    for kind, (label, table) in zip(_KINDS, outcomes.items(), strict=False):
        bins = np.array_split(table[:, table[0].argsort()], min(_DISTANCE_BINS, table.shape[1]), 1)
        axis.plot(*np.transpose([x.mean(1) for x in bins]), kind, marker="o", label=label)
    axis.set_ylim(-0.05, 1.05)
    _legend_below(figure, axis)
    return figure


def gaps_to_goals(name: str, gaps: Sequence[np.ndarray]) -> Figure:
    """For each episode, a vector less that of its goal, [T, D]."""
    figure, axes = panels(
        [f"Episode {i}: {name} less its goal" for i in range(len(gaps))], "decision"
    )
    for axis, gap in zip(axes, gaps, strict=True):
        axis.plot(gap)
        axis.axhline(0, color="grey", linestyle=":")
    return figure


# The plots of a run on several tasks.


def paths(episodes: Mapping[str, tuple[np.ndarray, ...]], view: tuple[float, float]) -> Figure:
    """For each title, positions, [T, 2], over a picture whose axes both span `view`."""
    figure, axes = panels(list(episodes), "", x_is_count=False)
    for axis, (scene, positions) in zip(axes, episodes.values(), strict=True):
        axis.imshow(scene, extent=2 * view)
        axis.plot(*positions.T, marker=".")
    return figure


def embedding_map(embeddings: np.ndarray, vectors: np.ndarray, is_held_out: np.ndarray) -> Figure:
    """`embeddings`, [N, D], on their first principal axes, coloured along that of their tasks."""
    titles = ["Training tasks", "Held-out tasks"]
    figure, axes = panels(titles, "first principal component", x_is_count=False)
    points = _principal(embeddings)
    colours = _principal(vectors)[:, 0]
    limits = {"vmin": colours.min(), "vmax": colours.max()}
    for axis, own in zip(axes, (~is_held_out, is_held_out), strict=True):
        axis.scatter(points[own, 0], points[own, 1], 12, colours[own], cmap="turbo", **limits)
        axis.update_datalim(points)
    return figure


def _principal(x: np.ndarray) -> np.ndarray:
    """The first two principal components: [N, D] to [N, 2]."""
    centred = np.pad(x - x.mean(0), ((0, 0), (0, 1)))
    return centred @ np.linalg.svd(centred, full_matrices=False).Vh[:2].T


# The pictures of a run's evaluations, in `videos/<step>`: their names, and their removal.

# Starts the name of a picture that has no caption of its own.
OWN_PREFIX = "agent-"
# By a regular expression for a file's stem, in the order of the report.
CAPTIONS = {
    "free_run": "Held-out rows, predicted from the inputs alone",
    "horizons": "The error (RMSE) by horizon, from many starts",
    "episode-[0-9]{3,}": "Evaluation episodes",
    "attempts": "Goals, and the attempts to reach them",
    "success_by_distance": "Success against the distance from the start to the goal",
    "paths": "Paths in held-out tasks, to the green goal",
    "embeddings": "Embeddings of logged contexts, coloured by task",
    "rewards": "Real against predicted reward, per decision",
    "evaluation": "Evaluation: the real frame above its reconstruction",
    "validation": "Evaluation episodes, as the agent sees them and expects them",
    "batch": "Sequences of a training batch",
    "histograms": "Values in a training batch",
    "open_loop": "Open-loop prediction: the real frame above the one predicted from actions alone",
    "open_loop_values": "Open-loop prediction of reward and vectors, from actions alone",
    "plan": "One plan: what it really did, above what the model imagined",
    "plan_values": "One plan: its real and imagined reward and vectors",
    rf"{OWN_PREFIX}\w+": "The agent's own pictures",
}
_STEM = f"({'|'.join(CAPTIONS)})"


def picture_folder(run: Path, step: int) -> Path:
    """Where the pictures of the evaluation at `step` go."""
    return run / "videos" / f"{step:010d}"


def picture_steps(run: Path) -> list[int]:
    """The steps that have a folder of pictures, rising."""
    return sorted(int(path.name) for path in files.children_named(run / "videos", "[0-9]{10,}"))


def with_stem(folder: Path, stem: str) -> list[Path]:
    """The pictures in an evaluation's folder that go under one caption."""
    return files.children_named(folder, rf"{stem}\.(png|mp4)")


def remove_pictures(run: Path, step: int) -> None:
    """Deletes the pictures of one evaluation, and nothing that a user has put beside them."""
    folder = picture_folder(run, step)
    for frames in files.children_named(folder, f"{_STEM}_frames"):
        files.remove_own(frames, r"[0-9]{4,}\.png")
    files.remove_own(folder, rf"{_STEM}\.(png|mp4)")
