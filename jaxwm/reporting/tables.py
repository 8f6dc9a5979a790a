"""An evaluation's results as tables: one to analyse, and one to paste into a paper."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxwm import files
from jaxwm.reporting.console import spelt_alike

_LATEX_WORDS = {
    "\\": "textbackslash",
    "~": "textasciitilde",
    "^": "textasciicircum",
    "<": "textless",
    ">": "textgreater",
    "|": "textbar",
}


def write_results(
    folder: Path, seeds: Sequence[int], columns: Mapping[str, Sequence[float | None]]
) -> None:
    """Writes `episodes.csv`, a row per episode, and `summary.tsv`, a row per metric."""
    episodes = zip(range(len(seeds)), seeds, *columns.values(), strict=True)
    write_table(folder / "episodes.csv", [("episode", "seed", *map(as_text, columns)), *episodes])
    known = {name: [x for x in values if x is not None] for name, values in columns.items()}
    summary = [
        (as_latex(name), r" $\pm$ ".join(spelt_alike(float(np.mean(x)), float(np.std(x)))))
        for name, x in known.items()
    ]
    write_table(folder / "summary.tsv", summary, "\t")


def write_table(path: Path, rows: Iterable[Iterable[object]], delimiter: str = ",") -> None:
    """Writes a whole CSV file."""
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    files.write_bytes(path, text.getvalue().encode())


def as_latex(name: str) -> str:
    """Keeps LaTeX from reading any part of a name as a command."""

    def escaped(match: re.Match) -> str:
        return rf"\{_LATEX_WORDS[match[0]]}{{}}" if match[0] in _LATEX_WORDS else rf"\{match[0]}"

    text = re.sub(r"[\\~^<>|&%$#_{}]", escaped, " ".join(name.split()))
    # Without braces, a leading bracket or star would be an option of the line break before it.
    return text if text[:1].isalnum() else f"{{{text}}}"


def as_text(name: str) -> str:
    """Keeps a spreadsheet from reading a name as a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name
