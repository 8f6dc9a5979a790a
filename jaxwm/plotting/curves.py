"""Reads the runs and the published curves of a figure, and sorts them into panels and lines.

No run is joined with a different one, or left out, without a message.
"""

import collections
import csv
import dataclasses
import io
import logging
import math
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxwm import files, redaction
from jaxwm.aliases import Json, Settings
from jaxwm.errors import UserError, unknown
from jaxwm.reporting import metrics
from jaxwm.runs.status import runs_in
from jaxwm.settings import key_matches

log = logging.getLogger(__name__)

# Runs that differ only in these are seeds of one experiment.
_INCIDENTAL = (
    "seed", "steps", "log_every", "eval_every", "checkpoint_every", "keep_checkpoints", "device",
    "report.*", "evaluation.envs", "evaluation.episodes", "env.workers", "env.timeout",
    "env.repeatable", "replay.on_device", "quick_compile", "format_version", "defaults",
    "versions.*", "git_commit", "config_code", "earlier", "places.*", "spec.*", "made_by",
    "env_code.*", "env.images", "env.allow_edits", "env.stateful_wrappers", "dataset.strict",
    "warm_start.trust",
)  # fmt: skip
_IMAGE_KEYS = ("*.crop", "*.padding", "*.keep_edges")
# With `env.name`, these say which task it is.
_TASK_KEYS = ("env.options.*", "env.task_vector")
# These change what a return means, so they are shown even between configs of different names.
_SCORING_KEYS = ("env.time_limit", "env.distraction.difficulty", "evaluation.max_steps")


@dataclasses.dataclass
class Curve:
    """One run's metric."""

    folder: Path
    seed: int | None
    code: Sequence[str]  # Fingerprints of the user's own agent and environment.
    settings: Settings
    places: dict[str, str]  # What each setting that is a path names.
    points: dict[str, np.ndarray]  # By counter, [P].
    y: np.ndarray
    collects: bool
    x: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))
    is_published: bool = False
    budget: int = 0
    is_finished: bool = True


# By the line's label and then by the panel's task, the seeds.
Groups = dict[str, dict[str, list[Curve]]]


def read_runs(paths: Sequence[Path], metric: str, column: str) -> tuple[list[Curve], str]:
    """The curves of the runs at or inside `paths`, and the counter that they are drawn against."""
    names: set[str] = set()
    left_out: dict[Path, str] = {}
    curves = [_curve(run, metric, names) for run in _runs(paths, left_out)]
    if column == "env_steps" and not any(curve.collects for curve in curves):
        column = "updates"  # Runs that collect nothing have only their updates to go by.
    for curve in curves:
        curve.x = curve.points[column]
        if not len(curve.y):
            left_out[curve.folder] = f"has no {metric}"
        elif column == "env_steps" and not curve.collects:
            left_out[curve.folder] = "took no steps, so it needs --x updates"
    kept = [curve for curve in curves if curve.folder not in left_out]
    if not curves:
        raise UserError(f"{paths[0]} is not a run folder: it has no {metrics.FILE_NAME}")
    if not kept and metric not in names:
        raise unknown("metric", metric, names) if names else UserError("no run has logged anything")
    for folder, reason in left_out.items():
        log.warning("%s %s, and is left out.", folder, reason)
    if not kept:
        raise UserError("no run is left to plot")
    return kept, column


def group(curves: Sequence[Curve]) -> Groups:
    """Sorts curves into lines and panels. What differs only between tasks is a task's default."""
    _respell_paths(curves)
    tasks = _tasks(curves)
    groups: Groups = collections.defaultdict(dict)
    for curve, task, label in zip(curves, tasks, _labels(curves, tasks), strict=True):
        groups[label].setdefault(task, []).append(curve)
    for label, by_task in groups.items():
        for task, seeds in by_task.items():
            by_task[task] = _distinct(seeds)
        keys = _varying([curve for seeds in by_task.values() for curve in seeds])
        if others := [
            key for key in keys if key != "env.name" and not key_matches(key, _TASK_KEYS)
        ]:
            log.info("Over its tasks, %r joins runs that differ in %s.", label, ", ".join(others))
    return groups


def _runs(paths: Sequence[Path], left_out: dict[Path, str]) -> list[Path]:
    by_place: dict[str, Path] = {}
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist")
        if not (runs := runs_in(path)):
            left_out[path] = "is not a run folder"
        for run in runs:
            if (run / metrics.FILE_NAME).is_file():
                by_place[files.place_of(run)] = run
            else:
                left_out[run] = "has logged nothing"
    return list(by_place.values())


def _curve(folder: Path, metric: str, names: set[str]) -> Curve:
    """Keeps one metric of each row, and adds the others' `names`."""
    content = files.read_json(folder / "config.json")
    rows = []
    collects = False
    counter = "env_steps" if content.get("steps") else "updates"
    evaluated = 0.0
    for row in metrics.each_row(folder):
        names.update(row)
        collects = collects or bool(row["env_steps"])
        evaluated = row[counter] if any(x.startswith("eval/") for x in row) else evaluated
        if metric in row:
            rows.append([row[name] for name in (*metrics.COUNTERS, metric)])
    table = np.array(rows, float).reshape(-1, len(metrics.COUNTERS) + 1)
    is_finite = np.isfinite(table).all(1)
    if not is_finite.all():
        log.warning("%s: left out %d values that are not finite.", folder, (~is_finite).sum())
    *counters, y = table[is_finite].T
    settings = _settings(folder, content)
    code = [*settings.pop("agent_code", ()), *content.get("env_code", {}).values()]
    places = dict(_flatten(content.get("places", {})))
    points = dict(zip(metrics.COUNTERS, counters, strict=True))
    budget = content.get("steps") or content.get("updates", 0)
    curve = Curve(folder, content.get("seed"), code, settings, places, points, y, collects)
    return dataclasses.replace(curve, budget=budget, is_finished=evaluated >= budget)


def _settings(folder: Path, content: Mapping[str, Json]) -> Settings:
    flat = dict(_flatten(redaction.redacted(content)))
    if not {"name", "env.name"} <= flat.keys():
        raise UserError(f"{folder / 'config.json'} is incomplete: it has no name or env.name")
    has_images = any(entry["kind"] == "image" for entry in flat.get("spec.entries", ()))
    ignored = _INCIDENTAL + (() if has_images else _IMAGE_KEYS)
    return {
        key: flat[key]
        for key in flat
        if key_matches(key, _TASK_KEYS) or not key_matches(key, ignored)
    }


def _respell_paths(curves: Sequence[Curve]) -> None:
    """Gives each place one spelling: as it was typed, unless that also names another place."""
    paths = [(x, key, place) for x in curves for key, place in x.places.items()]
    typed = {place: curve.settings[key] for curve, key, place in paths}
    uses = collections.Counter(typed.values())
    for curve, key, place in paths:
        curve.settings[key] = typed[place] if uses[typed[place]] == 1 else place


def _flatten(content: Mapping[str, Json], prefix: str = "") -> Iterator[tuple[str, Json]]:
    for name, value in content.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _tasks(curves: Sequence[Curve]) -> list[str]:
    """Each run's `env.name`, and the options that tell tasks of that name apart."""
    varied = _varying_within(curves, [curve.settings["env.name"] for curve in curves])
    return [
        _named(curve, curve.settings["env.name"], (x for x in keys if key_matches(x, _TASK_KEYS)))
        for curve, keys in zip(curves, varied, strict=True)
    ]


def _labels(curves: Sequence[Curve], tasks: Sequence[str]) -> list[str]:
    """Each run's config name, and the settings that tell runs of that name apart."""
    names = [curve.settings["name"] or "run" for curve in curves]
    shown: dict[str, set[str]] = collections.defaultdict(set)
    by_both = _varying_within(curves, list(zip(names, tasks, strict=True)))
    by_name = _varying_within(curves, names)
    by_task = _varying_within(curves, tasks)
    for name, of_both, of_name, of_task in zip(names, by_both, by_name, by_task, strict=True):
        shown[name].update(of_both, {"env.observation"} & set(of_name))
        shown[name].update(set(_SCORING_KEYS) & set(of_task))
    pairs = zip(curves, names, strict=True)
    return [_named(curve, name, sorted(shown[name])) for curve, name in pairs]


def _named(curve: Curve, name: str, keys: Iterable[str]) -> str:
    return ", ".join([name, *(f"{key}={curve.settings.get(key)}" for key in keys)])


def _varying_within(curves: Sequence[Curve], kinds: Sequence[Hashable]) -> list[list[str]]:
    """For each curve, the keys that vary among the curves of its kind."""
    members = collections.defaultdict(list)
    for curve, kind in zip(curves, kinds, strict=True):
        members[kind].append(curve)
    varied = {kind: _varying(own) for kind, own in members.items()}
    return [varied[kind] for kind in kinds]


def _varying(curves: Sequence[Curve]) -> list[str]:
    """The keys whose values differ. One that a run lacks is newer, unless it is a dict's entry."""
    varied = []
    for key in sorted({key for curve in curves for key in curve.settings}):
        is_entry = key.startswith(("env.options.", "warm_start.parts."))
        values = [curve.settings.get(key) for curve in curves if is_entry or key in curve.settings]
        if any(value != values[0] for value in values):
            varied.append(key)
    return varied


def _distinct(curves: Sequence[Curve]) -> list[Curve]:
    """The longest run of each seed."""
    by_seed: dict[int | None, Curve] = {}
    first = curves[0]
    for curve in sorted(curves, key=lambda curve: -curve.x.max()):
        if (twin := by_seed.setdefault(curve.seed, curve)) is not curve:
            log.warning("%s has the seed of %s, and is left out.", curve.folder, twin.folder)
        elif curve.code and first.code and curve.code != first.code:
            log.warning(
                "%s and %s share a line, but their code differs.", first.folder, curve.folder
            )
    return [curve for curve in curves if by_seed[curve.seed] is curve]


# Reads other people's learning curves from a CSV file, to draw beside one's own runs.

# The names under which each column is found, in any case.
_PUBLISHED_COLUMNS = {
    "step": ("step", "steps", "env_steps", "frame", "frames"),
    "seed": ("seed",),
    "task": ("task", "env"),
    "label": ("label", "method", "config", "agent"),
}
# The names of a metric's column, beside its own and "value".
_OTHER_NAMES = {
    "return": ("reward", "score", "episode_reward", "episode_return"),
    "success": ("success_rate", "episode_success"),
}
# Spreadsheets in many countries write 25,000 so.
_GROUPED_DIGITS = re.compile(r"[1-9][0-9]{0,2}(\.[0-9]{3})+")
_MAX_BYTES = 100 * 2**20


def add_published(groups: Groups, path: Path, metric: str) -> None:
    """Adds the file's curves of the tasks in `groups`, as far as the longest run of each goes."""
    ends: dict[str, float] = collections.defaultdict(float)
    for tasks in groups.values():
        for task, seeds in tasks.items():
            ends[task] = max(ends[task], *(curve.x.max() for curve in seeds))
    by_words = collections.defaultdict(list)
    for task in ends:
        by_words[_words(task)].append(task)

    # A file without tasks is of the task that it is named after, or else of the only one.
    is_named_for_task = _words(path.stem) in by_words
    usual_label = path.resolve().parent.name if is_named_for_task else path.stem
    points = collections.defaultdict(list)
    for row, step, value in _published_rows(path, metric):
        if "task" in row or is_named_for_task:
            tasks_meant = by_words.get(_words(row.get("task", path.stem)), [])
        elif len(tasks_meant := list(ends)) > 1:
            raise UserError(f"the figure has several tasks, so {path} needs a task column")
        for task in tasks_meant:
            if step <= ends[task]:
                points[row.get("label") or usual_label, task, row.get("seed")].append((step, value))
    if not points:
        raise UserError(f"{path} has no point of {' or '.join(ends)} within the steps of the runs")

    for label, task in {key[:2] for key in points}:
        if task in groups.get(label, ()):
            raise UserError(f"{path} would add a second line {label!r} to {task}; rename it")
    for (label, task, _), pairs in points.items():
        x, y = np.array(sorted(pairs)).T
        if len(np.unique(x)) < len(x):
            raise UserError(f"{path} repeats a step of {task}; tell its seeds apart in a column")
        curve = Curve(path, None, (), {}, {}, {}, y, True, x, is_published=True)
        groups.setdefault(label, {}).setdefault(task, []).append(curve)


def _words(task: str) -> str:
    """A task's name without its family or punctuation, as others may spell it."""
    plain = re.sub(r"[\W_]", "", re.sub(r"^(dmc|gym|atari)[/_]", "", task.strip().lower()))
    return plain.removeprefix("ballin")


def _published_rows(path: Path, metric: str) -> Iterator[tuple[dict[str, str], float, float]]:
    """Each row's known columns, its step and its value."""
    if not path.is_file():
        raise UserError(f"{path} is not a file")
    if path.stat().st_size > _MAX_BYTES:
        raise UserError(f"{path} is larger than the limit of {_MAX_BYTES // 2**20} MiB")
    try:
        text = path.read_bytes().decode("utf-8-sig")
        delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
        source = io.StringIO(text, newline="")
        lines = list(csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=True))
    except (UnicodeDecodeError, csv.Error) as error:
        raise UserError(f"{path} is not a CSV file in UTF-8: {error}") from error
    filled = [
        (n, [x.strip() for x in cells])
        for n, cells in enumerate(lines, 1)
        if "".join(cells).strip()
    ]
    header = [name.lower() for name in filled[0][1]] if filled else []
    places = _places(path, header, metric)
    row: dict[str, str] = {}
    for number, cells in filled[1:]:
        if len(cells) != len(header):
            raise UserError(f"{path}, row {number}: expected {len(header)} cells, got {len(cells)}")
        above, row = row, {column: cells[place] for column, place in places.items()}
        for column in row.keys() & {"task", "seed", "label"}:
            # Merged cells are saved with their text in the first row alone.
            row[column] = row[column] or above.get(column, "")
            if above and row[column] and not above[column]:
                raise UserError(f"{path}, row {number}: the rows above it have no {column}")
        if _GROUPED_DIGITS.fullmatch(row["step"]):
            raise UserError(
                f"{path}, row {number}: the step {row['step']} is ambiguous; write it with no dot"
            )
        try:
            step, value = float(row["step"]), float(row["value"])
        except ValueError as error:
            raise UserError(f"{path}, row {number}: {error}") from error
        if not (0 <= step < math.inf and math.isfinite(value)):
            raise UserError(f"{path}, row {number}: {step} and {value} are no step and value")
        yield row, step, value


def _places(path: Path, header: list[str], metric: str) -> dict[str, int]:
    places = {}
    name = metric.rpartition("/")[2].lower()
    columns = _PUBLISHED_COLUMNS | {
        "value": (name, *_OTHER_NAMES.get(name, ()), metric.lower(), "value")
    }
    if "frame" in header:  # DrQ-v2's `step` counts decisions.
        columns["step"] = ("frame",)
    for column, names in columns.items():
        found = [place for place, name in enumerate(header) if name in names]
        if len(found) > 1 or (not found and column in ("step", "value")):
            raise UserError(
                f"{path} needs one column named {' or '.join(names)} in its first row; "
                f"that has {header[:10]}"
            )
        if found:
            places[column] = found[0]
    return places
