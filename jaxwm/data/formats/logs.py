"""A machine's log: named columns of one or more tables, cut into stretches without a gap.

A row holds the outputs that were read, and the inputs that were applied from then on.
"""

import collections
import dataclasses
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxwm.data import recording, stored
from jaxwm.data.config import DatasetConfig
from jaxwm.data.formats import lerobot_videos, tables
from jaxwm.data.formats.tables import Table
from jaxwm.data.recording import Contents, Recording, some_of
from jaxwm.envs.spec import Columns
from jaxwm.errors import UserError, nearest_names

MAX_ROWS = 10_000_000
# The key of a log's observation.
OUTPUTS = "outputs"

_TIME_NAME = re.compile(r"(date[ _]?)?time([ _]?stamp)?([ _]*[(\[].*|_m?s|_sec)?", re.IGNORECASE)
_EPISODE_NAME = re.compile(r"episode([ _]?(index|id|number))?", re.IGNORECASE)
# A step that differs from the usual one by this share of it is a gap.
_JITTER = 0.5
_MAX_UNEVEN_SHARE = 0.25
# Two logs whose periods differ by this share are not of one rate.
RATE_TOLERANCE = 0.05
_NO_CLOCK = "If it is not the log's clock, set dataset.time=rows"


@dataclasses.dataclass(frozen=True)
class Piece:
    """N rows of some of the columns, in order of time."""

    source: str
    values: dict[str, np.ndarray]  # [N, K], with NaN for a blank.
    is_first: np.ndarray  # [N]: whether a file or an episode starts here.
    time: np.ndarray | None  # [N].

    def only(self, rows: np.ndarray) -> "Piece":
        """These rows. Where a start is left out, the next row takes its place."""
        is_first = np.diff(np.cumsum(self.is_first)[rows], prepend=-1) != 0
        values = {name: x[rows] for name, x in self.values.items()}
        return Piece(self.source, values, is_first, None if self.time is None else self.time[rows])

    @property
    def period(self) -> float | None:
        """The usual time between two rows."""
        steps = () if self.time is None else np.diff(self.time)[~self.is_first[1:]]
        return float(np.median(steps)) if len(steps) else None


def is_lerobot(path: Path) -> bool:
    """Whether a folder is a dataset of LeRobot's."""
    return (path / lerobot_videos.INFO).is_file()


def read_lerobot(folder: Path, config: DatasetConfig) -> Contents:
    """Reads its tables, by default as the state that each action leads to, or else its videos."""
    if config.image_size and not config.value_columns:
        return lerobot_videos.read(folder, config.image_size)
    with stored.reading(info := folder / lerobot_videos.INFO):
        features = json.loads(info.read_bytes())["features"]
        parts = {k: x["names"] for k, x in features.items() if isinstance(x.get("names"), list)}
    named = dataclasses.replace(
        config,
        inputs=config.inputs or ("action",),
        outputs=config.outputs or ("observation.state",),
    )
    paths = sorted((folder / "data").rglob("*.parquet"))
    return read(folder, paths, named, parts)._replace(format="LeRobot")


def read(
    path: Path,
    paths: Sequence[Path],
    config: DatasetConfig,
    part_names: dict[str, list[str]] | None = None,
) -> Contents:
    """Reads the tables at `paths`, which `path` names. `part_names` are those within lists."""
    reader = _Reader(config)
    piece = reader.read(path, paths)

    def joined(names: Sequence[str]) -> np.ndarray:
        return np.hstack([piece.values[name] for name in names])

    def titles(names: Sequence[str]) -> tuple[str, ...]:
        found: list[str] = []
        for name in names:
            size, own = piece.values[name].shape[1], (part_names or {}).get(name, [])
            parts = own if len(own) == size else range(size)
            title = reader.titles[name]
            found += [title] if size == 1 else [f"{title}[{part}]" for part in parts]
        return tuple(found)

    # A row's inputs, and the reward that they earn, lead to the next row.
    action = np.roll(joined([*config.inputs, *config.disturbances]), 1, 0)
    reward = np.roll(joined([config.reward])[:, 0], 1) if config.reward else np.zeros(len(action))
    is_terminal = np.zeros(len(action), bool)
    observation = {OUTPUTS: joined(config.outputs)}
    rows = recording.stream(observation, action, reward, piece.is_first, is_terminal)
    whole = Recording(str(path), rows, "inputs", first_episode=0, has_rewards=bool(config.reward))
    names = map(titles, (config.outputs, config.inputs, config.disturbances))
    return Contents(
        "table",
        [lambda: whole],
        strays=reader.strays,
        columns=Columns(*names, period=piece.period),  # type: ignore[misc, arg-type]
        counts=dict(reader.counts),
    )


class _Reader:
    """Turns tables into one piece, and counts what it cannot use."""

    def __init__(self, config: DatasetConfig) -> None:
        self._config = config
        self._names = config.value_columns
        self.counts = dict.fromkeys(("rows", "blank_cells", "dropped_rows", "gaps"), 0)
        self.titles: dict[str, str] = {}
        self.strays: list[str] = []
        self._headers: list[list[str]] = []

    def read(self, path: Path, paths: Sequence[Path]) -> Piece:
        by_columns: dict[tuple[str, ...], list[Piece]] = collections.defaultdict(list)
        for own in paths:
            for piece in self._pieces(own):
                by_columns[tuple(piece.values)].append(piece)
        self._require_each_once(path, by_columns)
        stacks = [_stacked(pieces) for pieces in by_columns.values()]
        piece = _joined(stacks) if len(stacks) > 1 else stacks[0]
        self.counts["rows"] = max(len(stack.is_first) for stack in stacks)
        self.counts["rows"] += self.counts["dropped_rows"]
        piece = self._without_gaps(piece)
        self.counts["dropped_rows"] = self.counts["rows"] - len(piece.is_first)
        if not len(piece.is_first):
            raise UserError(
                f"{path} has no two rows in a row with a number in each of "
                f"{', '.join(map(repr, self._names))}; "
                f"{self.counts['blank_cells']:,} cells are blank"
            )
        return piece

    def _pieces(self, path: Path) -> Iterator[Piece]:
        config = self._config
        keys = [*config.time, *filter(None, [config.episode])]
        with tables.opened(path, [*self._names, *keys]) as found:
            for table in found:
                self._headers.append(table.header)
                places = {name: x for name in self._names if (x := table.find(name)) is not None}
                if len(set(places.values())) < len(places):
                    raise UserError(f"{table.source}: a column is given twice in {list(places)}")
                if not places:
                    self.strays.append(Path(table.source).name)
                    continue
                self.titles |= {k: table.header[x] or f"column {k}" for k, x in places.items()}
                yield self._piece(table, places)

    def _piece(self, table: Table, places: dict[str, int]) -> Piece:
        values = {name: table.numbers(place) for name, place in places.items()}
        is_blank = np.isnan(np.hstack(list(values.values())))
        if (count := len(is_blank)) + self.counts["rows"] > MAX_ROWS:
            raise UserError(f"{table.source} takes the log beyond the limit of {MAX_ROWS:,} rows")
        self.counts["rows"] += count
        self.counts["blank_cells"] += int(is_blank.sum())
        unused = {i: name for i, name in enumerate(table.header) if i not in places.values()}
        episode = self._episode_column(table, unused)
        labels = np.zeros(count, int) if episode is None else table.labels(episode)
        if not (clock := self._time_columns(table, unused)):
            return Piece(table.source, values, np.diff(labels, prepend=-1) != 0, None)

        time = table.times(clock)
        rows = np.flatnonzero(~np.isnan(time))
        if not len(rows) and count:
            raise UserError(f"{table.source}: {table.header[clock[0]]!r} is empty. {_NO_CLOCK}")
        if np.sign(np.diff(time[rows])[np.diff(labels[rows]) == 0]).sum() < 0:
            rows = rows[::-1]  # The newest row comes first.
        rows = rows[np.argsort(labels[rows], kind="stable")]  # Episodes may take turns.
        piece = Piece(table.source, values, np.zeros(count, bool), time).only(rows)
        piece = dataclasses.replace(piece, is_first=np.diff(labels[rows], prepend=-1) != 0)
        piece = _rising(piece, table.first_row + rows, table.header[clock[-1]])
        self.counts["dropped_rows"] += count - len(piece.is_first)
        return piece

    def _time_columns(self, table: Table, unused: dict[int, str]) -> list[int]:
        if self._config.time == ("rows",):
            return []
        if self._config.time:
            return [_required(table, name) for name in self._config.time]
        dates = [i for i, name in unused.items() if name.lower() == "date"]
        clocks = [i for i, name in unused.items() if _TIME_NAME.fullmatch(name)]
        is_split = bool(clocks) and unused[clocks[0]].lower() == "time"
        return dates[:1] + clocks[:1] if is_split else clocks[:1] or dates[:1]

    def _episode_column(self, table: Table, unused: dict[int, str]) -> int | None:
        if self._config.episode:
            return _required(table, self._config.episode)
        return next((i for i, name in unused.items() if _EPISODE_NAME.fullmatch(name)), None)

    def _require_each_once(self, path: Path, groups: dict[tuple[str, ...], list[Piece]]) -> None:
        for name in self._names:
            holders = [own for own in groups if name in own]
            if not holders:
                raise _missing(str(path), name, [x for header in self._headers for x in header])
            if len(holders) > 1:
                shorter, longer = sorted(holders[:2], key=len)
                lacking = next(x for x in longer if x not in shorter)
                raise UserError(
                    f"{groups[shorter][0].source} has the column {name!r} but not {lacking!r}, "
                    f"and {groups[longer][0].source} has both"
                )

    def _without_gaps(self, piece: Piece) -> Piece:
        """Its whole rows, where each break in time or in the numbers starts a new stretch."""
        is_whole = ~np.isnan(np.hstack(list(piece.values.values()))).any(1)
        is_gap = ~np.roll(is_whole, 1)
        if piece.time is not None and (period := piece.period):
            is_uneven = np.abs(np.diff(piece.time, prepend=0) / period - 1) >= _JITTER
            if np.mean(is_uneven[~piece.is_first]) > _MAX_UNEVEN_SHARE:
                low, high = np.quantile(np.diff(piece.time)[~piece.is_first[1:]], [0.1, 0.9])
                raise UserError(
                    f"{piece.source} is not sampled evenly: its steps range from {low:.4g} to "
                    f"{high:.4g}. Resample it at one rate. {_NO_CLOCK}"
                )
            is_gap |= is_uneven
        self.counts["gaps"] = int((is_gap & is_whole & ~piece.is_first).sum())
        is_first = piece.is_first | is_gap
        is_alone = is_first & np.append((is_first | ~is_whole)[1:], True)
        cut = dataclasses.replace(piece, is_first=is_first)
        return cut.only(np.flatnonzero(is_whole & ~is_alone))


def _rising(piece: Piece, numbers: np.ndarray, name: str) -> Piece:
    """The piece without repeated rows. A clock that starts again also starts an episode."""
    assert piece.time is not None
    time, values = piece.time, np.hstack(list(piece.values.values()))
    steps = np.where(piece.is_first, np.inf, np.diff(time, prepend=0))
    before = np.roll(values, 1, 0)
    is_copy = (steps == 0) & ((values == before) | np.isnan(values) & np.isnan(before)).all(1)
    restarts = (steps < 0) & (time == time[:1])
    if (is_faulty := (steps <= 0) & ~is_copy & ~restarts).any():
        row = is_faulty.argmax()
        fault = "goes back" if steps[row] else "repeats, with other values"
        raise UserError(
            f"{piece.source}, row {numbers[row]}: the time in {name!r} {fault}. Sort the rows, or "
            f"name the column that tells runs apart in dataset.episode. {_NO_CLOCK}"
        )
    restarted = dataclasses.replace(piece, is_first=piece.is_first | restarts)
    return restarted.only(np.flatnonzero(~is_copy))


def _stacked(pieces: Sequence[Piece]) -> Piece:
    """Pieces with the same columns, end to end. One goes on from another if its clock does."""
    first = pieces[0]
    for piece in pieces:
        _require_same_rate(first, piece)
        for name, own in piece.values.items():
            if own.shape[1] != first.values[name].shape[1]:
                raise UserError(f"{name!r} has other lengths in {piece.source} and {first.source}")
    values = {name: np.vstack([x.values[name] for x in pieces]) for name in first.values}
    is_first = np.concatenate([piece.is_first for piece in pieces])
    clocks = [piece.time for piece in pieces if piece.time is not None]
    if not clocks:
        return Piece(first.source, values, is_first, None)
    time = np.concatenate(clocks)
    seams = np.cumsum([len(clock) for clock in clocks])[:-1]
    seams = seams[(seams > 0) & (seams < len(time))]
    if first.period and is_first.sum() <= len(pieces):  # No column marks episodes.
        is_first[seams] = np.abs((time[seams] - time[seams - 1]) / first.period - 1) >= _JITTER
    return Piece(first.source, values, is_first, time)


def _joined(pieces: Sequence[Piece]) -> Piece:
    """Pieces with different columns, side by side at the times that all have."""
    first = pieces[0]
    ticks = []
    for piece in pieces:
        if piece.time is None or not first.period or (np.diff(piece.time) <= 0).any():
            raise UserError(
                f"the columns are in several files, so {piece.source} needs a time that only "
                "rises; name its column in dataset.time"
            )
        _require_same_rate(first, piece)
        ticks.append(np.rint(piece.time * (100 / first.period)))
    shared = ticks[0]
    for own in ticks[1:]:
        shared = np.intersect1d(shared, own)
    if len(shared) < 2:
        raise UserError(f"{' and '.join(x.source for x in pieces)} have no times in common")
    parts = [x.only(np.searchsorted(own, shared)) for x, own in zip(pieces, ticks, strict=True)]
    values = {name: x for part in parts for name, x in part.values.items()}
    is_first = np.logical_or.reduce([part.is_first for part in parts])
    return Piece(first.source, values, is_first, parts[0].time)


def _require_same_rate(first: Piece, other: Piece) -> None:
    if (first.time is None) != (other.time is None):
        raise UserError(f"only one of {first.source} and {other.source} has a time. {_NO_CLOCK}")
    if first.period and other.period and abs(other.period / first.period - 1) > RATE_TOLERANCE:
        raise UserError(
            f"{first.source} has a row every {first.period:.4g}, and {other.source} every "
            f"{other.period:.4g}; resample them at one rate"
        )


def _required(table: Table, name: str) -> int:
    if (place := table.find(name)) is None:
        raise _missing(table.source, name, table.header)
    return place


def _missing(source: str, name: str, header: Sequence[str]) -> UserError:
    names = list(dict.fromkeys(filter(None, header)))
    if not header:
        return UserError(f"{source} holds no table of numbers")
    if not names:
        advice = f"it has no header, so give numbers from 1 to {len(header)}"
    elif nearest := nearest_names(name, names):
        advice = f"did you mean {nearest[0]!r}?"
    else:
        advice = f"it has {', '.join(some_of(map(repr, names)))}"
    return UserError(f"{source} has no column {name!r}; {advice}")
