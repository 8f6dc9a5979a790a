"""An evaluation's results as tables: one to analyse, and one to paste into a paper."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxwm import files


def write_results(
    folder: Path, seeds: Sequence[int], columns: Mapping[str, Sequence[float | None]]
) -> None:
    """Writes `episodes.csv`, a row per episode, and `summary.tsv`, a row per metric."""
    episodes = zip(range(len(seeds)), seeds, *columns.values(), strict=True)
    write_table(folder / "episodes.csv", [("episode", "seed", *columns), *episodes])
    known = {name: [x for x in values if x is not None] for name, values in columns.items()}
    summary = [(name, rf"{np.mean(x):.3f} $\pm$ {np.std(x):.3f}") for name, x in known.items()]
    write_table(folder / "summary.tsv", summary, "\t")


def write_table(path: Path, rows: Iterable[Iterable[object]], delimiter: str = ",") -> None:
    """Writes a whole CSV file."""
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    files.write_bytes(path, text.getvalue().encode())


def as_text(name: str) -> str:
    """Keeps a spreadsheet from reading a name as a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name
