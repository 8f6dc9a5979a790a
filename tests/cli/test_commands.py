import json
import re
import shutil

import jax
import pytest

import jaxwm
from jaxwm.main import main
from jaxwm.reporting.metrics import read_metrics, series
from tests.helpers import FIXTURES, Q_AGENT, SMALL, flags, small


@pytest.fixture
def jaxwm_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def call(*arguments, status=0):
        capsys.readouterr()
        assert main([str(argument) for argument in arguments]) == status, capsys.readouterr().err
        output = capsys.readouterr()
        return output.err if status else output.out

    return call


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    config = small(env__name="gym/CartPole-v1")
    return jaxwm.train(config, tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--config planet --config.agent.planer.horizon=3", "'agent.planner.horizon'"),
        ("--config planet --config.env.name=dmc/walker-wlak", "'dmc/walker-walk'"),
        ("--config planet --config.env.name=cartpole-swingup", "'dmc/cartpole-swingup'"),
        ("--config planet --config.steps=many", "steps must be a whole number"),
        ("--config planet --config.steps", "needs a value"),
        ("--config planet --config.replay.capacity=1e10", "the replay needs 114,7"),
        ("--config planet --config.agent.model.image_side=4", "image_side must be at least 5"),
        ("--config planet:gpu", "unknown variant 'gpu'"),
        ("--config plannet", "did you mean 'planet'"),
        ("--config missing.py", "unknown config file"),
        ("train", "--config"),
        ("evaluate nowhere", "neither a run folder nor an export"),
        ("evaluate nowhere --episodes 0", "from 1 to 1,000,000"),
        ("plot a --out b.png --config.seed=1", "takes no --config"),
        ("plot nowhere --out a.png", "nowhere does not exist"),
        ("dataset info nowhere", "not a dataset"),
        ("dataset collect out --quality random --workdir run", "--workdir would do nothing"),
        ("dataset collect out --quality random --config.steps=9", "steps would do nothing"),
        ("dataset collect out --quality medium --config.eval_every=9", "eval_every is fixed"),
        ("doctor --config.seed=1", "needs --config"),
        ("config", "required: CONFIG"),
        ("config plannet", "did you mean 'planet'"),
        ("config planet:gpu", "unknown variant 'gpu'"),
        ("config planet --config.agent.planer.horizon=3", "'agent.planner.horizon'"),
        ("config cql --config.steps=many", "steps must be a whole number"),
        ("config cql --config.updates=0", "nothing to do"),
    ],
)
def test_a_mistake_exits_with_2_in_one_line_and_writes_nothing(
    jaxwm_command, tmp_path, arguments, message
):
    (line,) = jaxwm_command(*arguments.split(), status=2).splitlines()
    assert line.startswith("error: ") and message in line
    assert not any(tmp_path.iterdir())


def test_the_run_folder_has_no_timestamp_and_training_says_what_it_does(jaxwm_command, tmp_path):
    output = jaxwm_command("--config", Q_AGENT, *flags(SMALL), "--config.seed", 3)
    assert output.startswith("Devices: 1 x cpu") and "Compiling" in output
    assert "On this CPU an update takes" in output and ":cpu" not in output
    config = tmp_path / "runs/custom_agent-default-tests.toys-Bandit-seed3/config.json"
    assert {"format_version", "versions", "git_commit"} <= json.loads(config.read_text()).keys()


def test_evaluate_picks_checkpoints_and_takes_overrides(jaxwm_command, run):
    def evaluate(*arguments):
        return json.loads(jaxwm_command("evaluate", run, "--json", *arguments))

    steps, returns = series(read_metrics(run), "eval/return")
    best = evaluate("--step", "best")
    assert best["step"] == steps[returns.argmax()]
    assert evaluate("--step", best["step"])["mean_return"] == returns.max()
    assert evaluate("--step", 100)["step"] == 100
    assert evaluate("--episodes", 3, "--config.env.time_limit=4")["returns"] == [4, 4, 4]
    assert evaluate("--config.seed=1")["seeds"] != best["seeds"]
    calm, wild = (evaluate("--stochastic", f"--config.agent.exploration={x}") for x in (0, 1))
    assert calm["returns"] == evaluate()["returns"] != wild["returns"]


def test_an_environment_that_prints_leaves_the_json_alone(tmp_path, capfd):
    options = ["--config.env.options.greeting=hello", "--config.env.workers=true", "--json"]
    options.append("--trust")
    assert main(["evaluate", str(FIXTURES / "format-1/export"), f"--out={tmp_path}", *options]) == 0
    output = capfd.readouterr()
    assert "mean_return" in json.loads(output.out) and "hello" in output.err


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--step=7", "no checkpoint at step 7; choose from"),
        ("--config.steps=5", "steps cannot be changed"),
        ("--config.agent.exploration=1", "needs --stochastic"),
        ("--config.report.frames=true", "needs --video"),
        ("--config.env.name=gym/Acrobot-v1", "does not fit the environment"),
    ],
)
def test_evaluate_refuses_what_it_cannot_do(jaxwm_command, run, argument, message):
    assert message in jaxwm_command("evaluate", run, argument, status=2)


def test_evaluate_writes_results_videos_and_a_dataset(jaxwm_command, run, tmp_path):
    jaxwm_command("evaluate", run, "--video", "--record", "data", "--out", "out")
    result = json.loads((tmp_path / "out/result.json").read_text())
    assert sorted(path.name for path in tmp_path.glob("out/*.mp4")) == [
        "episode-000.mp4",
        "episode-001.mp4",
    ]
    info = json.loads(jaxwm_command("dataset", "info", "data", "--json"))
    expected = (2, sum(result["lengths"]), result["mean_return"])
    assert (info["episodes"], info["steps"], info["mean_return"]) == expected
    assert "already exists" in jaxwm_command("evaluate", run, "--record", "data", status=2)


def test_an_export_is_two_files_that_evaluate_alone(jaxwm_command, tmp_path):
    shutil.copytree(FIXTURES / "format-1/run", tmp_path / "run")
    expected = json.loads(jaxwm_command("evaluate", "run", "--json", "--trust"))["returns"]
    jaxwm_command("export", "run", "out", "--trust")
    assert "already exists" in jaxwm_command("export", "run", "out", "--trust", status=2)
    assert sorted(path.name for path in tmp_path.glob("out/*")) == ["policy.json", "weights.npz"]
    shutil.rmtree(tmp_path / "run")
    jaxwm_command("evaluate", "out", "--config.agent.model.normalise=false", status=2)
    assert json.loads(jaxwm_command("evaluate", "out", "--json"))["returns"] == expected


def test_doctor_projects_a_run_and_leaves_nothing(jaxwm_command, tmp_path):
    overrides = {"steps": 10**7, "replay.capacity": 10**7}
    output = jaxwm_command("doctor", "--config", Q_AGENT, *flags(overrides))
    for name in ("jax ", "devices", "frames/s", "memory limit", "projected disk", "projected time"):
        assert name in output
    assert "(305 MiB replay)" in output  # Ten million rows of 32 bytes.
    assert "off; it would take 305 MiB on each" in output
    # 4,610 weights, as the network, its target and Adam's two moments.
    assert re.search(
        r"device memory +\d+ KiB for the largest program, with 72 KiB of state", output
    )
    assert not any(tmp_path.iterdir())


@pytest.mark.usefixtures("without_pages")
def test_a_profile_and_the_shares_say_where_the_time_goes(jaxwm_command, tmp_path):
    jaxwm_command("--config", Q_AGENT, *flags(SMALL), "--profile", "--workdir", "run")
    (path,) = tmp_path.glob("run/profile/**/*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    names = {event.name for plane in planes for line in plane.lines for event in line.events}
    assert names >= {"update", "act", "env", "data"}
    *_, last = [row for row in read_metrics(tmp_path / "run") if "time/env" in row]
    shares = [x for name, x in last.items() if name.startswith("time_share/")]
    assert 0 < sum(shares) < 1.001 and len(shares) >= 4


def test_dataset_info_names_its_own_flags_and_not_config_keys(jaxwm_command, tmp_path):
    (tmp_path / "demos.pkl").write_bytes(b"\x80")
    assert jaxwm_command("dataset", "info", "demos.pkl", status=2).endswith("set --allow-pickle\n")
    error = jaxwm_command("dataset", "info", "demos.pkl", "--allow-pickle", status=2)
    assert "set --episode-length to" in error


@pytest.mark.usefixtures("without_pages")
def test_collect_makes_each_quality_from_at_most_two_runs(jaxwm_command, tmp_path):
    learning = {key: value for key, value in SMALL.items() if not key.endswith("_every")}
    learning |= {"steps": 600, "replay.capacity": 999, "evaluation.episodes": 10}
    learning |= {"schedule.batch_size": 32, "agent.discount": 0, "schedule.random_steps": 100}
    found = {}
    for quality in ("random", "medium", "medium-replay", "expert"):
        count = [] if quality == "medium-replay" else ["--episodes", 30]
        changes = {"env.name": SMALL["env.name"]} if quality == "random" else learning
        settings = ["--config", Q_AGENT, *flags(changes)]
        jaxwm_command("dataset", "collect", quality, "--quality", quality, *count, *settings)
        found[quality] = json.loads(jaxwm_command("dataset", "info", quality, "--json"))
    returns = {quality: info["mean_return"] for quality, info in found.items()}
    assert 4 < returns["random"] < 6 < returns["medium"] < returns["expert"]
    assert found["expert"]["steps"] == 300 and 100 < found["medium-replay"]["steps"] < 600
    assert len(list(tmp_path.glob("runs/*"))) == 2 and not any(tmp_path.glob("*.partial"))
    assert "already exists" in jaxwm_command(
        "dataset", "collect", "expert", "--quality=random", status=2
    )


@pytest.mark.slow
@pytest.mark.usefixtures("without_pages")
def test_an_imitator_without_data_trains_an_expert_and_says_so(jaxwm_command, tmp_path):
    own = {"dataset.collect": "expert", "dataset.behaviour": "sac:debug"}
    output = jaxwm_command("--config", "bc:debug", *flags(own), "--workdir", "run")
    assert "the run collects expert data" in output and "Agent: SAC" in output
    assert len(list(tmp_path.glob("run/dataset/*.npz"))) == 4
    assert "mean_return" in jaxwm_command("evaluate", "run", "--step", 100)
    assert "Wrote" in jaxwm_command("plot", "run", "--out", "curve.png")
    assert "updates" in (tmp_path / "curve.csv").read_text().splitlines()[0]


@pytest.mark.slow
@pytest.mark.usefixtures("without_pages")
@pytest.mark.thorough
@pytest.mark.parametrize(
    "preset", ["bc", *(pytest.param(x, marks=pytest.mark.akin) for x in ("gail", "mbpo"))]
)
def test_doctor_passes_through_the_phases_of_other_agents(jaxwm_command, preset):
    assert "projected time" in jaxwm_command("doctor", "--config", f"{preset}:debug")
