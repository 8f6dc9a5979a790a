"""Tables as people save them give the same rows as a clean one, or a message with the cause."""

import datetime
import json

import duckdb
import numpy as np
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxwm.data import rows
from jaxwm.data.config import DatasetConfig
from jaxwm.data.dataset import Dataset
from jaxwm.data.formats import logs
from jaxwm.errors import UserError
from jaxwm.main import main

U = [1.5, -2.25, 1200.0, 0.125, 3.0, 4.5]
Y = [20.5, 21.25, 22.0, 1013.25, 24.0, 0.001]
START = datetime.datetime(2025, 1, 31, 23, 58)


def read(path, inputs="u", outputs="y", **keys):
    """Each stretch's inputs and outputs, the last input of which leads nowhere, and the counts."""
    config = DatasetConfig(
        inputs=tuple(inputs.split(",")), outputs=tuple(outputs.split(",")), **keys
    )
    dataset = Dataset(path, config)
    spec = dataset.own_spec()
    episodes = rows.split_episodes(rows.concatenate(list(dataset.blocks(spec))))
    stretches = [
        (
            spec.action.decode(x.action[1:]).ravel().round(3).tolist(),
            x.observation["outputs"].ravel().astype(float).round(3).tolist(),
        )
        for x in episodes
    ]
    return stretches, Dataset(path, config).summary()


def saved(tmp_path, text, name="log.csv", encoding="utf-8"):
    (path := tmp_path / name).write_bytes(text.encode(encoding))
    return path


def lines(pattern, mark="."):
    return "".join(
        pattern.format(u=str(u).replace(".", mark), y=str(y).replace(".", mark))
        for u, y in zip(U, Y, strict=True)
    )


def timed(spell, order=range(6)):
    rows = (f"{spell(START + datetime.timedelta(minutes=i))},{U[i]},{Y[i]}\n" for i in order)
    return "Time,u,y\n" + "".join(rows)


WHOLE = [(U[:-1], Y)]
FORMS = {
    "plain": "u,y\n" + lines("{u},{y}\n"),
    "semicolons and decimal commas": "u;y\n" + lines("{u};{y}\n", ","),
    "tabs and decimal commas": "u\ty\n" + lines("{u}\t{y}\n", ","),
    "quoted decimal commas": "u,y\n" + lines('"{u}","{y}"\n', ","),
    "bars": "u|y\n" + lines("{u}|{y}\n"),
    "aligned": "#   u      y\n" + lines("  {u:>8} {y:>9} \n"),
    "padded and in capitals": " U , Y \n" + lines("{u} , {y}\n"),
    "trailing commas": '"u","y",\n' + lines("{u},{y},\n") + "\n\n",
    "a title": "Plant 3, of u and y\nSaved on 2025-01-31,,\n\nu,y\n" + lines("{u},{y}\n"),
    "excel's hint": "sep=;\nu;y\n" + lines("{u};{y}\n"),
    "units": "u,y\nkW,°C\n" + lines("{u},{y}\n"),
    "windows": "\ufeffu,y\r\n" + lines("{u},{y}\r\n"),
    "old macs": "u,y\r" + lines("{u},{y}\r"),
    "other columns": "note,y,empty,u\n" + lines('"a, b; c",{y},,{u}\n'),
    "groups": ("u;y\n" + lines("{u};{y}\n", ","))
    .replace("1200,0", "1.200")
    .replace("1013", "1.013"),
    "english groups": ("u,y\n" + lines('{u},"{y}"\n')).replace("1013", "1,013"),
    "newest first": timed(str, range(5, -1, -1)),
    "a repeated row": timed(str, [0, 1, 2, 2, 3, 4, 5]),
    "zones": timed(lambda t: f"{t + datetime.timedelta(hours=t.month):%FT%T}+0{t.month}:00"),
    "days first": timed(lambda t: f"{t:%d/%m/%Y %H:%M}"),
    "months first": timed(lambda t: f"{t:%m/%d/%Y %I:%M:%S %p}"),
    "german dates": timed(lambda t: f"{t:%d.%m.%Y %H:%M:%S}"),
    "a clock past midnight": timed(lambda t: f"{t:%T}"),
    "a clock of 12 hours": timed(lambda t: f"{t:%I:%M:%S %p}"),
    "date and time apart": timed(lambda t: f"{t:%F,%T}").replace("Time", "Date,Time"),
}


@pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)
def test_a_form_gives_the_rows_of_the_clean_table(tmp_path, text):
    stretches, summary = read(saved(tmp_path, text))
    assert stretches == WHOLE and summary["gaps"] == 0
    assert summary.get("period") == (60 if "Time" in text else None)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_names_keep_their_letters(tmp_path, encoding):
    path = saved(tmp_path, "Heizung;Wärme (°C)\n" + lines("{u};{y}\n"), encoding=encoding)
    assert read(path, "Heizung", "Wärme (°C)")[0] == WHOLE


@pytest.mark.parametrize("pattern", ["{u},{y}\n", "{u};{y}\n", "{u} {y}\n", "{u}\t{y}\t\n"])
@pytest.mark.parametrize("title", ["", "Run 7\n", "u,y\n"])
def test_columns_go_by_number(tmp_path, pattern, title):
    text = title + lines(pattern, "." if "," in pattern else ",")
    assert read(saved(tmp_path, text), "1", "2")[0] == WHOLE


def test_a_workbook_is_read_from_the_sheet_that_has_the_columns(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the plant", 2025])
    sheet = book.create_sheet("Data")
    for row in ["Plant 3"], [], [None, "Time", "u", "y"]:
        sheet.append(row)
    for i, values in enumerate(zip(U, Y, strict=True)):
        sheet.append([None, START + datetime.timedelta(minutes=i), *values])
    book.save(tmp_path / "log.xlsx")
    stretches, summary = read(tmp_path / "log.xlsx")
    assert stretches == WHOLE and summary["period"] == 60


def test_parquet_with_a_bracket_in_its_name(tmp_path):
    duckdb.read_csv(saved(tmp_path, timed(str))).write_parquet(str(tmp_path / "log [1].parquet"))
    assert read(tmp_path / "log [1].parquet")[0] == WHOLE


def test_lerobot_needs_no_names(tmp_path):
    for folder in "meta", "data/chunk-000":
        (tmp_path / folder).mkdir(parents=True)
    features = {"observation.state": {"names": ["elbow", "wrist"]}, "action": {"names": None}}
    (tmp_path / "meta/info.json").write_text(json.dumps({"features": features}))
    duckdb.sql(
        'SELECT [i, 2 * i]::FLOAT[] AS action, [i + 1, -i]::FLOAT[2] AS "observation.state", '
        "i % 3 / 30 AS timestamp, i // 3 AS episode_index FROM range(6) AS t(i)"
    ).write_parquet(str(tmp_path / "data/chunk-000/file-000.parquet"))
    dataset = Dataset(tmp_path)
    spec = dataset.own_spec()
    (block,) = dataset.blocks(spec)
    assert spec.columns.outputs == ("observation.state[elbow]", "observation.state[wrist]")
    assert spec.columns.period == pytest.approx(1 / 30) and not spec.has_rewards
    assert block.is_first.tolist() == [True, False, False] * 2
    np.testing.assert_allclose(spec.action.decode(block.action[[1, 5]]), [[0, 0], [4, 8]])


SPLIT = [(U[:1], Y[:2]), (U[3:5], Y[3:])]
BREAKS = {
    "a missing row": timed(str, [0, 1, 3, 4, 5]),
    "a blank": FORMS["plain"].replace("22.0", ""),
    "a word for it": FORMS["plain"].replace("22.0", "#N/A"),
    "a number for it": FORMS["plain"].replace("1200.0", "-9999"),
    "an empty line": FORMS["plain"].replace("1200.0,22.0", ""),
    "joined files": FORMS["plain"].replace("1200.0,22.0", "u,y"),
    "a short aligned row": FORMS["aligned"].replace("1200.0", "      "),
    "episodes": "episode,u,y\n"
    + "".join(f"{'a  b  '[i]},{U[i]},{Y[i]}\n" for i in (0, 1, 3, 4, 5)),
    "a clock that restarts": "time,u,y\n"
    + "".join(f"{i % 3},{U[i]},{Y[i]}\n" for i in (0, 1, 3, 4, 5)),
    "episodes in turns": "time,episode,u,y\n"
    + "".join(f"{i % 3},{i // 3},{U[i]},{Y[i]}\n" for i in (0, 3, 1, 4, 5)),
}


@pytest.mark.parametrize("text", BREAKS.values(), ids=BREAKS)
def test_no_step_crosses_a_break(tmp_path, text):
    assert read(saved(tmp_path, text))[0] == SPLIT


@settings(max_examples=15)
@given(st.sets(st.integers(0, 59), max_size=5), st.sets(st.integers(0, 59), max_size=5))
def test_every_step_is_one_that_was_logged_and_all_else_is_counted(tmp_path_factory, lost, blank):
    kept = [i for i in range(60) if i not in lost]
    text = "t_s,u,y\n" + "".join(f"{i * 0.1:.1f},{i},{'' if i in blank else i}\n" for i in kept)
    stretches, summary = read(saved(tmp_path_factory.mktemp("log"), text), time=("t_s",))
    whole = set(kept) - blank
    steps = [
        (u, y) for inputs, outputs in stretches for u, y in zip(inputs, outputs[1:], strict=True)
    ]
    assert steps == [(i, i + 1) for i in sorted(whole) if i + 1 in whole]
    assert summary["blank_cells"] == len(blank - lost) and summary["rows"] == len(kept)
    assert summary["dropped_rows"] == len(kept) - sum(len(outputs) for _, outputs in stretches)


def test_files_follow_each_other_only_if_their_clocks_do(tmp_path):
    saved(tmp_path, "What was logged", "README.txt")
    saved(tmp_path, timed(str, [0, 1]), "day2.csv")
    saved(tmp_path, timed(str, [2, 3, 4, 5]), "day10.csv")
    stretches, summary = read(tmp_path)
    assert stretches == WHOLE and summary["left_out_files"] == ["README.txt"]
    saved(tmp_path, timed(str, [3, 4, 5]), "day10.csv")
    assert read(tmp_path / "day*.csv")[0] == SPLIT


def test_files_with_other_columns_are_joined_by_time(tmp_path):
    first = saved(tmp_path, timed(str).replace(",y", ",other"), "set.csv")
    second = saved(tmp_path, timed(str, [0, 1, 3, 4, 5]).replace(",u", ",other"), "read.csv")
    stretches, summary = read(first, more_paths=(str(second),))
    assert stretches == SPLIT and (summary["dropped_rows"], summary["gaps"]) == (1, 1)
    with pytest.raises(UserError, match="needs a time that only rises"):
        read(first, more_paths=(str(second),), time=("rows",))


def test_switches_are_numbers(tmp_path):
    assert read(saved(tmp_path, "u,y\nON,1\noff,2\nTrue,3\n"))[0] == [([1, 0], [1, 2, 3])]


FAULTS = {
    "row 4: 'ERR' is not a number": FORMS["plain"].replace("22.0", "ERR"),
    "row 2: it has more cells than the 2 columns": "u,y\n" + lines("{u},{y}\n", ","),
    "may be a decimal mark or divide thousands": 'u,y\n1,"1,234"\n2,"2,345"\n',
    "columns 2 and 3 are both named 'y'": "u,y,y\n1,2,3\n4,5,6\n",
    "no column 'y'; it has 'u', 'level'": FORMS["plain"].replace("y", "level"),
    "no header, so give numbers from 1 to 2": lines("{u},{y}\n"),
    "row 5: the time in 'Time' goes back": timed(str, [0, 1, 3, 2, 4, 5]),
    "row 3: the time in 'time' repeats": "time,u,y\n0,1,2\n0,2,3\n1,3,4\n",
    "not sampled evenly": "time,u,y\n" + "".join(f"{2**i},1,2\n" for i in range(9)),
    "row 2: 'noon' is no time": timed(str).replace(str(START), "noon"),
    "no two rows in a row": "u,y\n1,\n2,3\n,4\n",
    "holds no table of numbers": "",
    "is not a table of text": "\0\1\2u,y\0\3",
}


@pytest.mark.parametrize(("message", "text"), FAULTS.items(), ids=range(len(FAULTS)))
def test_a_fault_is_named(tmp_path, message, text):
    with pytest.raises(UserError, match=message):
        read(saved(tmp_path, text))


@pytest.mark.parametrize("name", ["log.xlsx", "log.parquet"])
def test_a_damaged_file_is_named(tmp_path, name):
    with pytest.raises(UserError, match=f"cannot read .*{name}"):
        read(saved(tmp_path, FORMS["plain"], name))


def test_too_many_rows_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "MAX_ROWS", 5)
    with pytest.raises(UserError, match="limit of 5 rows"):
        read(saved(tmp_path, FORMS["plain"]))


def test_a_name_is_never_code(tmp_path):
    name = "y'); DROP TABLE sheet0; --"
    assert read(saved(tmp_path, f'u,"{name}"\n' + lines("{u},{y}\n")), outputs=name)[0] == WHOLE


def test_dataset_info_counts_a_log(tmp_path, capsys):
    path = str(saved(tmp_path, BREAKS["a blank"]))
    assert main(["dataset", "info", path]) == 2
    assert "name its columns in --inputs and --outputs" in capsys.readouterr().err
    assert main(["dataset", "info", path, "--inputs=u", "--outputs=y", "--json"]) == 0
    counts = json.loads(capsys.readouterr().out)
    assert [counts[x] for x in ("rows", "blank_cells", "dropped_rows", "gaps")] == [6, 1, 1, 1]
