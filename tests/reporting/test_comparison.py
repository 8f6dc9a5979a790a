import csv
import json
from unittest import mock

import numpy as np
import pytest

from jaxwm import UserError, files
from jaxwm.reporting import comparison


@pytest.fixture
def make_run(tmp_path):
    def make(points, name="a", task="one", seed=0, **settings):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        config = {"name": name, "seed": seed, "env": {"name": task}, **settings}
        files.write_json(folder / "config.json", config)
        rows = [
            {"env_steps": x, "updates": 0, "seconds": x / 2, "eval/return": y} for x, y in points
        ]
        (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return folder

    return make


def table(runs, x="steps", bins=2, out="out.png"):
    path = comparison.plot(runs, runs[0] / out, "eval/return", x, bins)
    with path.open(newline="", encoding="utf-8") as file:
        return [[*row[:2], *map(float, row[2:])] for row in list(csv.reader(file))[1:]]


def test_each_seed_is_binned_first_so_that_seeds_weigh_the_same(make_run):
    runs = [make_run([(2, 0), (4, 1), (6, 2), (20, 8)]), make_run([(10, 5), (20, 4)], seed=1)]
    assert table(runs) == [["one", "a", 10, 3, 1, 5, 2], ["one", "a", 20, 6, 4, 8, 2]]
    assert [row[2] for row in table(runs, x="seconds", out="out.pdf")] == [5, 10]
    assert (runs[0] / "out.png").read_bytes().startswith(b"\x89PNG")
    assert (runs[0] / "out.pdf").read_bytes().startswith(b"%PDF")


def test_a_seed_that_ended_early_leaves_the_count_and_a_run_counts_once(make_run):
    runs = [make_run([(10, 1), (20, 2)]), make_run([(10, 3)], seed=1)]
    assert [(row[3], row[6]) for row in table(runs + runs)] == [(2, 2), (2, 1)]


def test_a_run_without_steps_is_not_drawn_against_them(make_run):
    runs = [make_run([(10, 1)]), make_run([(0, 5), (0, 7)], name="offline")]
    assert [row[1] for row in table(runs)] == ["a"]


def test_runs_of_one_name_that_differ_are_told_apart(make_run):
    runs = [make_run([(1, 1)], agent={"rate": rate}, steps=rate) for rate in (1, 2)]
    assert [row[1] for row in table(runs)] == ["a, agent.rate=1", "a, agent.rate=2"]


def test_across_tasks_the_middle_half_is_averaged(make_run):
    scores = {"one": [0, 1, 2, 3], "two": [4, 5, 6, 1000]}
    runs = [make_run([(1, y)], task=task, seed=y) for task in scores for y in scores[task]]
    task, _, _, value, low, high, count = table(runs)[-1]
    assert (task, value, count) == ("all tasks", 3.5, 8) and 2 <= low < value < high


def test_a_seed_whose_point_falls_just_beyond_a_bin_is_interpolated(make_run):
    runs = [make_run([(10, 0), (500, 490), (1000, 0)]), make_run([(10, 0), (502, 492), (1002, 0)])]
    assert table(runs, bins=10)[1][2:] == [500, 490, 490, 490, 2]


def test_an_ablation_on_one_task_leaves_the_baseline_whole_across_tasks(make_run):
    settings = [("one", 1, 8), ("one", 2, 8), ("two", 1, 4)]
    runs = [
        make_run([(1, 1)], task=task, rate=rate, repeat=repeat) for task, rate, repeat in settings
    ]
    assert [row[1] for row in table(runs) if row[0] == "all tasks"] == ["a, rate=1"]


def test_pixels_and_state_are_never_pooled(make_run):
    envs = [{"name": "one", "observation": "pixels"}, {"name": "two", "observation": "state"}]
    assert [row[0] for row in table([make_run([(1, 1)], env=env) for env in envs])] == [
        "one",
        "two",
    ]


def test_the_bootstrap_draws_within_each_task():
    assert comparison.interquartile_mean([np.zeros(4), np.ones(4)]) == (0.5, 0.5, 0.5)


def test_names_stay_text(make_run):
    (row,) = table([make_run([(1, 1)], name='=cmd("$\\frac{$", é)', task="@task")])
    assert row[:2] == ["'@task", '\'=cmd("$\\frac{$", é)']


def test_windows_line_ends_and_a_row_still_being_written_change_nothing(make_run):
    run = make_run([(10, 1), (20, 2)])
    clean, path = table([run]), run / "metrics.jsonl"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n") + b'{"env_')
    assert table([run]) == clean


def test_mistakes_are_named(make_run):
    run = make_run([(1, 1)])
    with pytest.raises(UserError, match="did you mean 'eval/return'"):
        comparison.plot([run], run / "a.png", "eval/retrun", "steps", 1)
    with pytest.raises(UserError, match=r"must end in \.png or \.pdf"):
        table([run], out="a.jpg")


def test_a_damaged_line_and_a_folder_that_is_no_run_are_left_out_with_a_warning(make_run, capsys):
    run = make_run([(10, 1), (20, 2)])
    clean, path = table([run]), run / "metrics.jsonl"
    path.write_text('{"env_st\n' + path.read_text())
    (run.parent / "notes").mkdir()
    assert table([run, run.parent / "notes"]) == clean
    warnings = capsys.readouterr().err
    assert "left out 1 lines" in warnings and "notes is not a run folder" in warnings


def test_a_folder_of_seeds_stands_for_its_runs(make_run, tmp_path):
    runs = [make_run([(1, seed)], seed=seed) for seed in range(3)]
    assert table([tmp_path]) == table(runs) == [["one", "a", 1, 1, *[mock.ANY] * 2, 3]]


def test_a_users_table_and_picture_are_never_replaced_but_jaxwms_own_are(make_run):
    run = make_run([(1, 1)])
    for name in ("results.csv", "photo.png"):
        (run / name).write_text("mine")
    for _ in range(2):
        points = comparison.plot([run], run / "results.png", "eval/return", "steps", 1)
        assert points.name == "results-points.csv"
    with pytest.raises(UserError, match="jaxwm did not draw it"):
        table([run], out="photo.png")
    assert (run / "results.csv").read_text() == (run / "photo.png").read_text() == "mine"


def test_tasks_that_differ_in_their_options_are_told_apart(make_run):
    runs = [make_run([(1, 1)], env={"name": "one", "options": x}) for x in ({}, {"mass": 2})]
    assert [row[0] for row in table(runs)[:2]] == [f"one, env.options.mass={x}" for x in (2, None)]


def test_the_panel_of_all_tasks_says_what_it_covers(make_run, capsys):
    tasks = {"one": "a", "two": "a", "three": "b"}
    runs = [make_run([(1, 1)], name, task) for task, name in tasks.items()]
    with mock.patch("matplotlib.figure.Figure.savefig", autospec=True) as saving:
        table(runs)
    legend = saving.call_args.args[0].axes[3].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["a (n=2, 2 of 3 tasks)"]
    warnings = capsys.readouterr().err
    assert "'a' has no run of three" in warnings and "'b' has no run of one or two" in warnings
