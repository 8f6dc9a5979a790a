"""The columns of a text table, a workbook or a Parquet file, which DuckDB reads and converts."""

from __future__ import annotations

import contextlib
import csv
import dataclasses
import glob
import io
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import charset_normalizer
import numpy as np
import python_calamine

from jaxwm.data import stored
from jaxwm.errors import UserError

if TYPE_CHECKING:
    import duckdb

_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_PARQUET = (".parquet", ".pq")
#: In a folder, the files that are taken for tables.
SUFFIXES = (".csv", ".tsv", ".txt", ".dat", *_PARQUET, *_WORKBOOKS)

# A header must lie within these first lines.
_HEAD_LINES = 200
_SEPARATORS = "\t;,| "
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")
_BLANK_WORDS = ("", "-", "--", "?", "na", "n/a", "#n/a", "nan", "null", "none")
_BLANK_NUMBERS = (-9999, -99999)
_SWITCHES = {"true": 1, "on": 1, "yes": 1, "false": 0, "off": 0, "no": 0}
_DATES = ("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%d-%b-%Y")
_CLOCKS = (" %H:%M:%S", " %H:%M:%S.%f", " %H:%M", " %I:%M:%S %p", " %I:%M %p", "")
_DAY = 86_400


@dataclasses.dataclass(frozen=True)
class Table:
    """N rows of cells. Columns are given by their places in `header`."""

    source: str
    header: list[str]  # Empty texts if it has none.
    first_row: int  # The number of the first, as an editor shows it.
    cells: duckdb.DuckDBPyRelation  # With the columns c0, c1 and so on.
    separator: str = ""

    def find(self, name: str) -> int | None:
        """The column of this name, in any letter case, or of this number from 1."""
        places = [i for i, own in enumerate(self.header) if own == name]
        places = places or [i for i, own in enumerate(self.header) if _plain(own) == _plain(name)]
        if len(places) > 1:
            raise UserError(
                f"{self.source}: columns {places[0] + 1} and {places[1] + 1} are both named "
                f"{name!r}; give the number of the one that you mean"
            )
        if not places and name.isdecimal() and 1 <= int(name) <= len(self.header):
            return int(name) - 1
        return places[0] if places else None

    def numbers(self, place: int) -> np.ndarray:
        """float64 [N, K], with NaN for a blank. K is 1, unless the cells hold lists."""
        column, kind = f"c{place}", self.cells.types[place].id
        if kind in ("list", "array"):
            shortest, size = self._row(f"min(len({column})), max(len({column}))")
            if shortest != size or not size:
                raise UserError(f"{self._named(place)} holds lists of different lengths")
            values = np.stack([self._fetch(f"{column}[{i + 1}]") for i in range(size)], 1)
        else:
            values = (self._parsed(place) if kind == "varchar" else self._fetch(column))[:, None]
        return np.where(np.isinf(values) | np.isin(values, _BLANK_NUMBERS), np.nan, values)

    def times(self, places: Sequence[int]) -> np.ndarray:
        """[N]: one column's numbers, or else the seconds of the date and time that they spell."""
        text = " || ' ' || ".join(f"trim(c{place}::VARCHAR)" for place in places)
        (example,) = self._row(f"first({text}) FILTER ({text} != '')")
        if example is None or _NUMBER.fullmatch(example):
            return self.numbers(places[0])[:, 0]
        if is_clock := bool(re.match(r"\d+:", example)):
            readings = [f"try_cast({text} AS INTERVAL)", f"try_strptime({text}, '%I:%M:%S %p')"]
        elif re.match(r"\d{4}-", example):
            readings = [f"try_cast({text} AS TIMESTAMPTZ)"]
        else:
            readings = [f"try_strptime({text}, {[day + x for x in _CLOCKS]})" for day in _DATES]
        # Only those that can read the first rows are tried on all.
        head = dataclasses.replace(self, cells=self.cells.limit(10))
        readings = [x for x in readings if head._row(f"count({x})")[0]] or readings[:1]
        options = []
        is_blank = self._fetch(f"coalesce({text}, '') = ''") == 1
        for reading in readings:
            seconds = self._fetch(f"epoch({reading})")
            options.append((np.isnan(seconds) & ~is_blank, seconds))
        # Where days and months could be either way round, the wrong way has leaps of a month.
        is_faulty, seconds = min(options, key=lambda x: (x[0].sum(), _travel(x[1])))
        self._refuse_any(places[0], is_faulty, "is no time; write it as in 2025-12-31 23:59:00")
        if is_clock:  # It passes midnight.
            seconds[~is_blank] = np.unwrap(seconds[~is_blank], period=_DAY)
        return seconds

    def labels(self, place: int) -> np.ndarray:
        """[N]: for each row, the first one that has its label. A blank repeats the one above."""
        codes = self._fetch(f"hash(nullif(trim(c{place}::VARCHAR), '')) >> 12")
        is_given = self._fetch(f"trim(c{place}::VARCHAR) != ''") == 1
        filled = codes[np.maximum.accumulate(np.where(is_given, np.arange(len(codes)), 0))]
        _, firsts, inverse = np.unique(filled, return_index=True, return_inverse=True)
        return firsts[inverse]

    def _parsed(self, place: int) -> np.ndarray:
        """A column of text as numbers, [N]."""
        text = f"lower(trim(c{place}))"
        plain = self._fetch(f"try_cast(c{place} AS DOUBLE)")
        is_blank = np.isnan(plain)
        if is_blank.any():
            is_blank = self._fetch(f"coalesce({text}, '') IN {_BLANK_WORDS}") == 1
        may_be_grouped = self.separator != "," and self._has_dots_and_commas(place)
        if not (may_be_grouped or (np.isnan(plain) & ~is_blank).any()):
            return plain
        # Digits may be in groups of three, which the other mark or a space divides.
        mark, other = (",", ".") if self._has_decimal_comma(place) else (".", ",")
        divider = rf"[{other} \x{{a0}}\x{{202f}}]"
        grouped = rf"[-+]?\d{{1,3}}({divider}\d{{3}})+([{mark}]\d*)?"
        digits = (
            f"CASE WHEN NOT regexp_matches(c{place}, '{divider}') THEN c{place} "
            f"WHEN regexp_full_match({text}, '{grouped}') "
            rf"THEN regexp_replace({text}, '[^-\d{mark}]', '', 'g') "
            f"WHEN NOT contains({text}, '{other}') THEN {text} END"
        )
        switches = " ".join(f"WHEN '{word}' THEN {value}" for word, value in _SWITCHES.items())
        number = f"try_cast(replace({digits}, ',', '.') AS DOUBLE)"
        values = self._fetch(f"coalesce({number}, CASE {text} {switches} END)")
        self._refuse_any(place, np.isnan(values) & ~is_blank, "is not a number")
        return values

    def _has_dots_and_commas(self, place: int) -> bool:
        """Whether it has dots where others have commas, so that 1.200 may be a whole number."""
        commas = self._any_cell(r"[-+]?\d[\d.]*,\d+")
        has_dots = commas and self._row(f"bool_or(contains(c{place}, '.'))")[0]
        return has_dots and not self._any_cell(_decimal("."), [place])

    def _has_decimal_comma(self, place: int) -> bool:
        for places in ([place], range(len(self.header))):
            for mark in ",.":
                if self._any_cell(_decimal(mark), places):
                    return mark == ","
        if self.separator != ";" and self._any_cell(r"[-+]?\d+,\d{3}", [place]):
            raise UserError(
                f"{self._named(place)} has numbers such as 1,234, whose comma may be a decimal "
                "mark or divide thousands; save it with no commas"
            )
        return self.separator == ";"

    def _any_cell(self, pattern: str, places: Sequence[int] | None = None) -> bool:
        cells = (f"trim(c{i}::VARCHAR)" for i in places or range(len(self.header)))
        tests = " OR ".join(f"regexp_full_match({cell}, '{pattern}')" for cell in cells)
        # A few thousand rows show how a file spells its numbers.
        return bool(self.cells.limit(10_000).filter(tests).limit(1).fetchall())

    def _fetch(self, expression: str) -> np.ndarray:
        with stored.reading(self.source):
            values = self.cells.project(f"({expression})::DOUBLE AS x").fetchnumpy()["x"]
        return np.array(np.ma.filled(values, np.nan))

    def _row(self, aggregates: str) -> Any:
        with stored.reading(self.source):
            return self.cells.aggregate(aggregates).fetchall()[0]

    def _refuse_any(self, place: int, is_faulty: np.ndarray, fault: str) -> None:
        if is_faulty.any():
            row = int(is_faulty.argmax())
            ((cell,),) = self.cells.project(f"c{place}::VARCHAR").limit(1, row).fetchall()
            raise UserError(f"{self._named(place)}, row {self.first_row + row}: {cell!r} {fault}")

    def _named(self, place: int) -> str:
        return f"{self.source}, column {self.header[place] or place + 1!r}"


@contextlib.contextmanager
def opened(path: Path, names: Sequence[str]) -> Iterator[list[Table]]:
    """A file's table, or that of each sheet. Its header is the line that has most of `names`."""
    import duckdb  # It takes a tenth of a second, which other runs are spared.

    stored.MemoryBudget().claim_file(path)
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        with stored.reading(path):
            database.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
            if path.suffix.lower() in _PARQUET:
                found = [_parquet(database, path)]
            else:
                found = [_from_text(database, *own, names) for own in _texts(path).items()]
        yield found


def _parquet(database: duckdb.DuckDBPyConnection, path: Path) -> Table:
    cells = database.read_parquet(glob.escape(str(path)), hive_partitioning=False)
    renamed = ", ".join(f"#{i + 1} AS c{i}" for i in range(len(cells.columns)))
    return Table(str(path), [name.strip() for name in cells.columns], 1, cells.project(renamed))


def _texts(path: Path) -> dict[str, str]:
    """A file as text, or each sheet of a workbook, under its name for messages."""
    if path.suffix.lower() not in _WORKBOOKS:
        encodings = ["utf_8", "utf_16", "cp1252"]
        text = charset_normalizer.from_path(path, cp_isolation=encodings, threshold=1).best()
        if text is None or "\0" in str(text).rstrip("\0"):
            raise UserError(f"{path} is not a table of text, a workbook or a Parquet file")
        return {str(path): re.sub(r"\r+\n?", "\n", str(text).rstrip("\0"))}
    texts = {}
    with python_calamine.CalamineWorkbook.from_path(path) as book:
        for name in book.sheet_names:
            sheet = book.get_sheet_by_name(name, load_merged_cells=False)
            rows = sheet.to_python(skip_empty_area=False)
            csv.writer(buffer := io.StringIO(), "excel-tab", lineterminator="\n").writerows(rows)
            texts[f"{path}, sheet {name!r}"] = buffer.getvalue()
    return texts


def _from_text(
    database: duckdb.DuckDBPyConnection, source: str, text: str, names: Sequence[str]
) -> Table:
    lines = text.rstrip().split("\n", _HEAD_LINES)
    head = lines[:_HEAD_LINES]
    separator = max(_SEPARATORS, key=lambda own: _share_of_numbers(head[-20:], own))
    rows = [_cells(line, separator) for line in head]
    header, start = _header(rows, names)
    body = "\n".join(lines[start:])
    if any(header):  # Where files were joined, it comes again.
        body = body.replace(f"\n{head[rows.index(header)]}\n", "\n\n")
    if separator == " ":
        body = re.sub(r"(?m)^ +| +$", "", body)
        body = re.sub("  +", " ", body)
    # DuckDB would skip an empty line, which may stand for lost rows.
    body = re.sub(r"\n(?=\n)", f"\n{separator}", body)

    width = len(header)
    spare = max(map(len, rows[start:]), default=0) + 1
    columns = {f"c{i}": "VARCHAR" for i in range(max(width + 1, spare))}
    name = f"sheet{len(database.sql('SHOW TABLES'))}"
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".csv") as file:
        print(body, file=file, flush=True)
        dialect = {"delimiter": separator, "quotechar": '"', "escapechar": '"', "header": False}
        database.read_csv(
            file.name, columns=columns, auto_detect=False, null_padding=True, parallel=False,
            **dialect,  # type: ignore[arg-type]
        ).create(name)  # fmt: skip
    table = Table(source, header, start + 1, database.table(name), separator)
    if any(table.find(name) is not None for name in names):
        for place in range(width, len(columns)):
            is_filled = table._fetch(f"trim(c{place}) != ''") == 1
            if is_filled.any():
                row = table.first_row + is_filled.argmax()
                raise UserError(f"{source}, row {row}: it has more cells than the {width} columns")
    if separator == " " and width:  # In a short row, nothing shows which cell is missing.
        whole = (f"if(c{width - 1} IS NULL, NULL, c{i}) AS c{i}" for i in range(width))
        return dataclasses.replace(table, cells=table.cells.project(", ".join(whole)))
    return table


def _cells(line: str, separator: str) -> list[str]:
    """The cells of a line, without the sign of a comment before them or empty ones after."""
    line = line.removeprefix("#").strip(" ")
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    while cells and not cells[-1].strip():
        cells.pop()
    return [cell.strip() for cell in cells]


def _share_of_numbers(lines: Sequence[str], separator: str) -> float:
    rows = [cells for line in lines if len(cells := _cells(line, separator)) > 1]
    cells = [cell for row in rows for cell in row if cell]
    share = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) / max(len(cells), 1)
    return share * len(rows)


def _header(rows: list[list[str]], names: Sequence[str]) -> tuple[list[str], int]:
    """The names of the columns, and the place of the first row of data."""
    wanted = {_plain(name) for name in names if not name.isdecimal()}
    matches = [len(wanted & set(map(_plain, row))) for row in rows]
    has_numbers = [any(map(_NUMBER.fullmatch, row)) for row in rows]
    if any(matches):
        # A title may mention the names too, but has fewer cells.
        place = max(range(len(rows)), key=lambda i: (matches[i], len(rows[i])))
        # Lines of units may follow it.
        start = next((i for i in range(place + 1, len(rows)) if has_numbers[i]), len(rows))
        return rows[place], start
    widths = [len(row) for row, is_data in zip(rows, has_numbers, strict=True) if is_data]
    width = int(np.median(widths or [0]))
    numbers = [sum(bool(_NUMBER.fullmatch(x)) for x in row) for row in rows]
    usual = np.median([count for count in numbers if count] or [1])
    start = next((i for i, count in enumerate(numbers) if count >= usual), len(rows))
    above = (row for row in rows[:start] if len(row) >= width)
    return next(above, [""] * max(map(len, rows[start:]), default=0)), start


def _decimal(mark: str) -> str:
    """A pattern for the numbers in which `mark` cannot be what divides thousands."""
    other = "," if mark == "." else "."
    odd_tail = rf"[\d{other}]*[{mark}](\d{{1,2}}|\d{{4,}}|\d+[eE].*)"
    return rf"[-+]?({odd_tail}|(0|\d{{4,}}|[\d{other}]+[{other}]\d+)[{mark}]\d+)"


def _plain(name: str) -> str:
    return " ".join(name.casefold().split())


def _travel(seconds: np.ndarray) -> float:
    return float(np.nansum(np.abs(np.diff(seconds))))
