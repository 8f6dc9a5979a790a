"""Means over seeds with their spread, and the table of final scores."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from scipy import stats

from jaxwm import files
from jaxwm.errors import UserError
from jaxwm.plotting.curves import Groups
from jaxwm.reporting.console import as_latex, as_text, spelt_alike, write_table

log = logging.getLogger(__name__)

Band = Literal["std", "sem", "ci", "range", "none"]

_LATEX_START = "% Final scores from jaxwm plot: means over seeds, with 95% intervals."


class Score(NamedTuple):
    """The mean of the seeds' last values, and its 95% interval. One seed has no interval."""

    task: str
    config: str
    until: float  # Where the shortest seed ends, on the figure's x-axis.
    score: float
    low: float | None
    high: float | None
    runs: int


def spelt(scores: Sequence[Score], plus_minus: str) -> dict[Score, str]:
    """Each score with half the width of its interval. All of one task have the same decimals."""
    texts = {}
    for score in scores:
        peers = [other.score for other in scores if other.task == score.task]
        mean, reach, *_ = spelt_alike(
            score.score, 0 if score.high is None else score.high - score.score, *peers
        )
        texts[score] = mean if score.high is None else f"{mean}{plus_minus}{reach}"
    return texts


def spread(values: np.ndarray, band: Band) -> tuple[float, float, float]:
    """The mean of `values`, [seeds], and the two edges of a band. `ci` is Student's, at 95%."""
    mean, count = values.mean(), len(values)
    if band == "range":
        return mean, values.min(), values.max()
    if band == "none" or count == 1:
        return mean, mean, mean
    sem = stats.sem(values)
    reach = {"std": values.std(), "sem": sem, "ci": sem * stats.t.ppf(0.975, count - 1)}[band]
    return mean, mean - reach, mean + reach


def final_scores(groups: Groups) -> list[Score]:
    """The score of each line in each task, over the seeds that have finished its longest budget."""
    scores = []
    for line, tasks in groups.items():
        for task, curves in tasks.items():
            longest = max((x.budget for x in curves if x.is_finished), default=0)
            seeds = [x for x in curves if x.is_finished and x.budget == longest]
            for curve in (x for x in curves if not (x.is_finished and x.budget == longest)):
                reason = "has a shorter budget" if curve.is_finished else "has not finished"
                log.warning("%s %s, and is left out of the final scores.", curve.folder, reason)
            if not seeds:
                continue
            mean, *interval = spread(np.array([curve.y[-1] for curve in seeds]), "ci")
            low, high = interval if len(seeds) > 1 else (None, None)
            until = min(float(curve.x[-1]) for curve in seeds)
            scores.append(Score(task, line, until, mean, low, high, len(seeds)))
    return sorted(scores, key=lambda score: score[:2])


def require_free(path: Path, points: Path) -> None:
    """Refuses a file of another kind, and one that jaxwm did not write as a table of scores."""
    if path.suffix.lower() not in (".csv", ".tex"):
        raise UserError(f"--scores must end in .csv or .tex, not {path.name!r}")
    if path.resolve() == points.resolve():
        raise UserError(f"the figure's points go to {points}; choose another --scores")
    starts = tuple(x.encode() for x in (_LATEX_START, ",".join(Score._fields)))
    if path.exists() and not (path.is_file() and path.read_bytes().startswith(starts)):
        raise UserError(f"{path} exists, and is not jaxwm's table; choose another --scores")


def write(path: Path, scores: Sequence[Score]) -> None:
    """Writes a CSV file, or a LaTeX table with a row for each task."""
    if not scores:
        raise UserError(f"no run has finished, so there are no final scores for {path}")
    if path.suffix.lower() == ".csv":
        rows = [(as_text(score.task), as_text(score.config), *score[2:]) for score in scores]
        write_table(path, [Score._fields, *rows])
        return
    cells = {score[:2]: f"${text}$" for score, text in spelt(scores, r" \pm ").items()}
    tasks, lines = (sorted(set(names)) for names in zip(*cells, strict=True))
    table = [["Task", *map(as_latex, lines)]]
    table += [[as_latex(task), *(cells.get((task, x), "--") for x in lines)] for task in tasks]
    head, *body = (" & ".join(row) + r" \\" for row in table)
    begin = rf"\begin{{tabular}}{{l{'r' * len(lines)}}}"
    text = [_LATEX_START, begin, head, r"\hline", *body, r"\end{tabular}", ""]
    files.write_bytes(path, "\n".join(text).encode())
