import csv
import json
import re
from unittest import mock

import numpy as np
import pytest

from jaxwm import UserError, files
from jaxwm.main import main
from jaxwm.plotting import comparison, curves, scores
from jaxwm.reporting import console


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
    path = comparison.plot(runs, runs[0] / out, "eval/return", x, bins).table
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
    # Within their tasks, they are 0, 1/3, 2/3 and 1, and 0, 1/996, 2/996 and 1.
    assert (task, value, count) == ("all tasks", pytest.approx((1 + 3 / 996) / 4), 8)
    assert 0 <= low < value < high <= 1


def test_a_seed_whose_point_falls_just_beyond_a_bin_is_interpolated(make_run):
    runs = [make_run([(10, 0), (500 + x, 490 + x), (1000 + x, 0)], seed=x) for x in (0, 2)]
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
    with pytest.raises(UserError, match=r"must end in \.png, \.pdf or \.svg"):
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
        assert points.table.name == "results-points.csv"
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
    legend = saving.call_args.args[0].legends[0]
    names = [text.get_text() for text in legend.get_texts()]
    assert names == ["a (n=1, 2 of 3 tasks)", "b (n=1, 1 of 3 tasks)"]
    warnings = capsys.readouterr().err
    assert "'a' has no run of three" in warnings and "'b' has no run of one or two" in warnings


def plotted(runs, *flags, out="out.svg"):
    """The figure's file, after `jaxwm plot` has written it."""
    assert main(["plot", *map(str, (*runs, "--out", runs[0] / out, *flags))]) == 0
    return (runs[0] / out).read_bytes()


def rows_of(path):
    return list(csv.reader(path.read_text().splitlines()))[1:]


@pytest.mark.parametrize(
    ("band", "low"),
    # Student's t for two degrees of freedom is 4.302653.
    [("std", 0.839753), ("sem", 1.472475), ("ci", -3.572411), ("range", 1), ("none", 3)],
)
def test_each_band_has_its_textbook_width(band, low):
    assert scores.spread(np.array([1.0, 2.0, 6.0]), band)[:2] == pytest.approx((3, low), abs=1e-5)


def test_a_figure_for_a_paper_has_its_texts_and_size_and_no_type_3_fonts(make_run, capsys):
    runs = [make_run([(1, 0), (2, y)], seed=y) for y in (1, 2, 6)]
    flags = "--label", "a=Ours $5%", "--label=one=First", "--title=All", "--xlabel=Frames"
    flags += "--ylabel=Score", "--size=5.5x2", "--band=range", f"--scores={runs[0]}/final.tex"
    svg = plotted(runs, *flags).decode()
    assert {"Ours $5% (n=3)", "First", "All", "Frames", "Score"} <= set(
        re.findall(">([^<]+)<", svg)
    )
    assert 'width="396pt" height="144pt"' in svg
    assert rows_of(runs[0] / "out.csv")[-1] == [
        "First",
        "Ours $5%",
        "2.0",
        "3.0",
        "1.0",
        "6.0",
        "3",
    ]
    tex = (runs[0] / "final.tex").read_text()
    assert r"& Ours \$5\% \\" in tex and r"First & $3.00 \pm 6.57$ \\" in tex
    assert "3.00 +- 6.57" in capsys.readouterr().out
    pdf = plotted(runs, *flags, out="out.pdf")
    assert b"/Type3" not in pdf and b"/FontFile2" in pdf


CLEAN = "step,reward,seed\n0,0,1\n10,4,1\n99,9,1\n0,0,2\n10,8,2\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        "\ufeff" + CLEAN.replace("\n", "\r\n") + ",,\r\n\r\n",
        'Seed, Task, Steps, Return\n1,cup-catch,0,0\n2,cup-catch,1e1,"8"\n2,cup-catch,0,0\n'
        "1, cup_catch, 10, 4\n1,walker-walk,10,7",
    ],
)
def test_published_curves_are_drawn_as_far_as_the_runs_go(make_run, tmp_path, text):
    run = make_run([(10, 1)], task="dmc/ball_in_cup-catch")
    (tmp_path / "Theirs.csv").write_bytes(text.encode())
    plotted([run], "--published", tmp_path / "Theirs.csv", "--scores", run / "final.csv")
    theirs, ours = rows_of(run / "final.csv")
    assert theirs[1:4] == ["Theirs", "10.0", "6.0"] and ours[4:] == ["", "", "1"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"A title\n{CLEAN}".encode(), "needs one column named step"),
        (b"step;reward\n1;0,5\n", "row 2: could not convert"),
        (CLEAN.encode("utf-16"), "not a CSV file in UTF-8"),
        (b"step,reward\n1,0,5\n", "row 2: expected 2 cells, got 3"),
        (b"step,reward\n1,n/a\n", "row 2: could not convert"),
        (b"step,reward\n1,2\n1,3\n", "repeats a step"),
        (b"step,reward,task\n1,2,other\n", "has no point of one"),
    ],
)
def test_an_unclear_published_file_is_refused(make_run, tmp_path, capsys, content, message):
    run = make_run([(10, 1)])
    (path := tmp_path / "theirs.csv").write_bytes(content)
    assert main(["plot", str(run), f"--out={run}/a.png", f"--published={path}"]) == 2
    assert message in capsys.readouterr().err and not (run / "a.png").exists()


def test_a_misspelt_label_and_a_users_table_are_refused(make_run, capsys):
    run = make_run([(10, 1)], name="planet")
    (run / "mine.tex").write_text("mine")
    for flag in "--label=planit=PlaNet", f"--scores={run}/mine.tex":
        assert main(["plot", str(run), f"--out={run}/a.png", flag]) == 2
    errors = capsys.readouterr().err
    assert "did you mean 'planet'" in errors and "is not jaxwm's table" in errors


def test_final_scores_have_each_finished_seed_once(make_run, capsys):
    runs = [make_run([(20, -9), (100, y)], seed=i, steps=100) for i, y in enumerate((-140, -144))]
    stopped, short = (make_run([(20, -58)], seed=i, steps=x) for i, x in ((2, 100), (3, 20)))
    twin = make_run([(20, -9), (100, -140)], steps=100)
    plotted([*runs, stopped, short, twin], "--scores", runs[0] / "final.csv")
    (row,) = rows_of(runs[0] / "final.csv")
    assert (row[3], row[6]) == ("-142.0", "2")
    said = capsys.readouterr().err
    assert f"{stopped} has not finished" in said and f"{short} has a shorter budget" in said
    assert f"{twin} has the seed of {runs[0]}" in said


def test_no_task_hides_another_by_its_units(make_run):
    ends = {("a", "small"): 44, ("b", "small"): 0, ("a", "large"): -1000, ("b", "large"): -500}
    runs = [make_run([(1, y)], name, task) for (name, task), y in ends.items()]
    assert [row[3] for row in table(runs) if row[0] == "all tasks"] == [0.5, 0.5]


def test_scores_of_one_task_have_the_same_significant_digits():
    small, large = (scores.Score("t", "c", 1, x, x - 0.002, x + 0.002, 2) for x in (0.0018, 0.018))
    assert list(scores.spelt([small, large], "+").values()) == ["0.0018+0.0020", "0.0180+0.0020"]


def test_a_summary_for_latex_escapes_names_and_keeps_small_numbers(tmp_path):
    console.write_results(tmp_path, [0, 1], {"info/x_50%": [1e-5, 3e-5]})
    expected = "info/x\\_50\\%\t0.0000200 $\\pm$ 0.0000100"
    assert (tmp_path / "summary.tsv").read_text().strip() == expected


def published_curves(tmp_path, text, metric="eval/return"):
    (path := tmp_path / "theirs.csv").write_text(text)
    own = curves.Curve(tmp_path, 0, (), {}, {}, {}, np.zeros(1), True, np.array([1e6]))
    curves.add_published(groups := {"own": {"one": [own]}}, path, metric)
    del groups["own"]
    return {k: [(*x.x, *x.y) for x in tasks["one"]] for k, tasks in groups.items()}


@pytest.mark.parametrize(
    ("text", "metric", "curves"),
    [
        ("step,success,seed\n0,0,1\n9,0.5,1", "eval/success", {"theirs": [(0, 9, 0, 0.5)]}),
        (
            ",agent,seed,frame,episode_reward,hour\n0,drqv2,1,0,5,0.1\n1,drqv2,1,20,7,0.2",
            "eval/return",
            {"drqv2": [(0, 20, 5, 7)]},
        ),
        ("frame,step,episode_reward\n20,10,7", "eval/return", {"theirs": [(20, 7)]}),
        (
            "task,seed,step,reward\none,1,0,1\n,,5,2\n,2,0,3\n,,5,4\ntwo,1,0,9\n,,5,9",
            "eval/return",
            {"theirs": [(0, 5, 1, 2), (0, 5, 3, 4)]},
        ),
    ],
)
def test_published_files_are_read_as_their_authors_saved_them(tmp_path, text, metric, curves):
    assert published_curves(tmp_path, text, metric) == curves


@pytest.mark.parametrize(
    ("text", "metric", "cause"),
    [
        ("step,reward\n0,1", "eval/success", "needs one column named success"),
        ("step,success\n0,1", "eval/return", "needs one column named return"),
        ("step;reward\n25.000;950", "eval/return", "25.000 is ambiguous"),
        ("seed,step,reward\n,0,1\n1,5,2", "eval/return", "above it have no seed"),
    ],
)
def test_a_published_file_is_not_guessed_at(tmp_path, text, metric, cause):
    with pytest.raises(UserError, match=cause):
        published_curves(tmp_path, text, metric)
