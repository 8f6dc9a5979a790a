"""From a table to a run, its scores, its plans and its controller."""

import functools
import json
import logging
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxwm
from jaxwm.data.rows import blank
from jaxwm.envs.pool import Pool
from jaxwm.errors import UserError
from jaxwm.main import main
from jaxwm.parallel.devices import Devices
from jaxwm.runs import run_folder
from jaxwm.runs.checkpoints import Checkpoints
from jaxwm.training.run import Run
from jaxwm.training.updates import run_updates
from tests import helpers
from tests.helpers import assert_same_run, flags, stopping_at

ROOM = "<room> $°C$"
COLUMNS = "--inputs", "Heater kW", "--disturbances=outside", "--outputs", ROOM
SMALL = {"updates": 200, "agent.states": 1, "agent.past": 3, "agent.members": 3, "agent.hidden": 6}
SMALL |= {"schedule.batch_length": 40, "schedule.batch_size": 6, "checkpoint_every": 40}
NOISE = 0.02


def warmed(room, heater, outside, power=2):
    return room + 0.3 * (outside - room) + 1.5 * heater**power


def write_log(path, rows=400, seed=0, power=2, period=60):
    """Returns the heater, the weather and the room, each [rows, 1]."""
    rng, room = np.random.default_rng(seed), [15.0]
    heater, outside = (
        rng.uniform(0, 2, rows // 4).repeat(4),
        rng.uniform(5, 15, rows // 10).repeat(10),
    )
    for pair in zip(heater[:-1], outside, strict=False):
        room.append(warmed(room[-1], *pair, power))
    table = np.c_[period * np.arange(rows), heater, outside, room + NOISE * rng.normal(size=rows)]
    np.savetxt(
        path,
        table,
        "%.6g",
        ",",
        header=f"Time,Heater kW,outside,{ROOM}",
        comments="",
        encoding="utf-8",
    )
    return np.hsplit(table[:, 1:], 3)


def fit(log, folder, *more, **changes):
    return main(
        ["fit", str(log), *COLUMNS, "--workdir", str(folder), *flags(SMALL | changes), *more]
    )


def scores(folder):
    (row,) = (row for row in jaxwm.read_metrics(folder) if "eval/rows" in row)
    return {name.split("/")[1]: value for name, value in row.items() if name.startswith("eval/")}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fit")
    write_log(folder / "log.csv")
    assert fit(folder / "log.csv", folder / "run") == 0
    return folder / "run"


@pytest.fixture(scope="module")
def model(run):
    return jaxwm.load_model(run)


@pytest.fixture
def quiet(without_pages, monkeypatch):
    monkeypatch.setattr("jaxwm.training.prediction_reporter.write_pictures", lambda *_, **__: None)


def test_the_report_leads_with_held_out_rows_under_their_names(run):
    found, page = scores(run), (run / "report.html").read_text()
    assert found["rows"] == 80 and found["coverage"] > 0.8
    assert found["rmse"] < 0.1 < found["linear_rmse"] < found["unchanged_rmse"]
    assert "&lt;room&gt; $°C$" in page and ROOM not in page
    order = "nothing changes", "small networks", "from the inputs alone", "by horizon", "Learning"
    assert sorted(order, key=page.index) == list(order)


def test_evaluate_gives_the_errors_of_the_models_own_free_run(run, model, tmp_path, capsys):
    heater, outside, room = write_log(tmp_path / "new.csv", seed=1)
    command = ["evaluate", str(run), "--dataset", str(tmp_path / "new.csv")]
    assert main([*command, "--json", "--config.evaluation.context=5"]) == 0
    result = json.loads(capsys.readouterr().out)
    latent = model.observe(room[0])
    for t in range(4):
        latent = model.observe(room[t + 1], latent, heater[t], disturbances=outside[t])
    future = model.imagine(latent, heater[4:-1, 0], disturbances=outside[4:-1, 0])
    low, high = future.intervals
    expected = {
        "rmse": np.sqrt(np.mean((future.observations - room[5:]) ** 2)),
        "unchanged_rmse": np.sqrt(np.mean((room[4] - room[5:]) ** 2)),
        "coverage": np.mean((low <= room[5:]) & (room[5:] <= high)),
    }
    assert {x: result[x][ROOM] for x in expected} == pytest.approx(expected, rel=1e-3)
    assert result["rows"] == 395 and expected["rmse"] < 0.1 and 0.8 < expected["coverage"] < 1
    joined = model.imagine(latent, np.c_[heater, outside][4:-1]).observations
    np.testing.assert_array_equal(joined, future.observations)

    write_log(tmp_path / "new.csv", period=30)
    assert main(command) == 2
    assert "every 30, and the model's step is 60" in capsys.readouterr().err


@pytest.mark.usefixtures("quiet")
def test_a_linear_plant_gets_the_linear_model_and_a_test_changes_nothing(tmp_path):
    write_log(tmp_path / "log.csv", power=1)
    for seed in 1, 2:
        write_log(tmp_path / "test.csv", power=1, seed=seed)
        test = "--test", str(tmp_path / "test.csv")
        assert fit(tmp_path / "log.csv", tmp_path / str(seed), *test, updates=60) == 0
        found = scores(tmp_path / str(seed))
        assert found["rows"] == 350 and found["rmse"] == found["linear_rmse"] < 1.2 * NOISE
    np.testing.assert_equal(*(Checkpoints(tmp_path / x).all()[0].arrays() for x in "12"))


@pytest.mark.usefixtures("quiet")
def test_a_stopped_fit_resumes_exactly_and_refuses_a_changed_log(run, tmp_path, capsys):
    log = shutil.copy(run.parent / "log.csv", tmp_path)
    for check in 30, 120:  # In the trial, and after it.
        with stopping_at(check):
            assert fit(log, tmp_path / "run") > 128
    assert fit(log, tmp_path / "run") == 0
    assert_same_run(tmp_path / "run", run)
    assert fit(log, tmp_path / "run", updates=220) == 0
    assert jaxwm.read_metrics(tmp_path / "run")[-1]["updates"] == 220
    write_log(log, seed=1)
    assert fit(log, tmp_path / "run", updates=240) == 2
    assert "has changed since this run began" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.usefixtures("quiet")
def test_seeds_fit_together_on_several_devices(run, tmp_path):
    config = run_folder.read_description(run / "config.json").config
    with helpers.using_devices(4):
        folders = jaxwm.train_seeds(config.override(SMALL), [1, 2], tmp_path)
    first, second = (scores(folder)["rmse"] for folder in folders)
    assert first != second and max(first, second) < 0.1


def test_its_jobs_lower_for_accelerators(run):
    config, spec, *_ = run_folder.read_description(run / "config.json")
    with Pool(config.env) as pool:
        pool.spec = spec
        resumed = Run(config, pool, Devices(jax.devices()[:1]), config.dataset.path)
    state = jax.eval_shape(resumed.agent.init, jax.random.key(0))
    for job in resumed.phases[-1].jobs:
        batch = blank(resumed.selection.rows.layout, 1, job.draws.size, job.draws.length)
        program = jax.jit(functools.partial(run_updates, job, 1))
        export = jax.export.export(program, platforms=("cuda", "tpu"))
        assert "dot_general" in export(state, batch, np.zeros(3, np.uint32)).mlir_module()


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--outputs=room", "has no column 'room'"),
        ("--outputs=outside", "'outside' is named twice"),
        ("--config.env.time_limit=5", "there is no environment"),
        ("--config.steps=5", "nothing can collect"),
        ("--config.dataset.holdout=0", "either --test or dataset.holdout"),
        ("--config.agent.states=99", "fits at most 5,000"),
        ("--config.schedule.batch_length=4", "must be at least 6"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(run, tmp_path, capsys, more, message):
    assert fit(run.parent / "log.csv", tmp_path / "run", more) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_it_says_what_it_lacks(run, model, tmp_path):
    latent = model.observe([15])
    future = model.imagine(latent, [[3.0]], disturbances=10)  # Beyond the log, which is allowed.
    lacks = {
        "predicts no rewards": lambda: future.rewards,
        "give `plan` a cost": lambda: model.plan(latent),
        "needs disturbances=, with the values of 'outside'": lambda: model.imagine(latent, [[1]]),
        "has no policy": lambda: jaxwm.load_policy(run),
        "has no environment": lambda: jaxwm.evaluate(run),
    }
    for message, call in lacks.items():
        with pytest.raises(UserError, match=message):
            call()
    assert main(["export", str(run), str(tmp_path / "model")]) == 0
    exported = jaxwm.load_model(tmp_path / "model")
    again = exported.imagine(exported.observe([15]), [[3.0, 10]])
    assert again.observations == future.observations and exported.columns.period == 60


def test_samples_spread_as_the_intervals_do(model):
    latent, actions = model.observe([15]), np.full((2000, 8, 2), (1, 10))
    low, high = model.imagine(latent, actions[0]).intervals
    samples = model.imagine(latent, actions, seed=0).observations
    assert 0.87 < np.mean((low <= samples) & (samples <= high)) < 0.99


def tracking(rooms, _, setpoint):
    return jnp.sum((rooms - setpoint) ** 2)


def test_a_plan_heeds_its_forecast_its_limits_and_its_constraint(model):
    latent = model.observe([18], model.observe([18]), [1.26], disturbances=10)
    plan = functools.partial(model.plan, latent, functools.partial(tracking, setpoint=18), 3)
    # What holds 18 degrees is the root of (18 - outside) / 5.
    np.testing.assert_allclose(plan()[1:, 0], [1.26] * 2, atol=0.06)
    np.testing.assert_allclose(plan(disturbances=[10, 6, 14])[1:, 0], [1.55, 0.89], atol=0.06)
    np.testing.assert_allclose(plan(limits=(0, 1)), 1, atol=0.01)
    for margin, least in (0, 16.98), (3, 16):
        actions = plan(constraint=lambda rooms, _: rooms - 17, margin=margin)
        future = model.imagine(latent, actions, disturbances=10)
        highest = (future.observations + margin * (future.intervals[1] - future.observations)).max()
        assert least < future.observations.max() and 16.9 < highest <= 17.0001
    with pytest.raises(UserError, match="no plan that keeps the constraint"):
        plan(constraint=lambda rooms, _: rooms - 5)
    with pytest.raises(UserError, match="such as x - limit"):
        plan(constraint=lambda rooms, _: rooms <= 17)


def test_caution_keeps_a_plan_near_the_log(model):
    plan = functools.partial(model.plan, model.observe([15]), lambda rooms, _: -rooms.sum(), 3)
    bold, wary = (plan(limits=(0, 9), disturbances=10, caution=x).max() for x in (0, 1e5))
    assert bold > 8 and wary < 2.5


@pytest.fixture(scope="module")
def controller(model):
    return model.controller(tracking, 6, setpoint=18, constraint=lambda rooms, _: rooms - 22)


def controlled(controller, steps, setpoints=(), room=15.0):
    state, trace = controller.initial_state(seed=3), []
    for step in range(steps):
        setpoint = dict(setpoints).get(step)
        action, state = controller.act([room], state, setpoint=setpoint, disturbances=[10])
        trace.append((room, action[0], state.is_feasible))
        room = warmed(room, action[0], 10)
    return np.array(trace).T


def test_a_controller_follows_its_setpoints_up_to_its_constraint(controller):
    rooms, _, is_feasible = controlled(controller, 30, {10: 14, 20: 30})
    np.testing.assert_allclose(rooms[[9, 19]], [18, 14], atol=0.25)
    assert rooms[-1] > 21.4 and rooms.max() <= 22 and is_feasible.all()
    assert controller._decide._cache_size() == 1


def test_a_controller_says_when_no_plan_is_feasible_and_breaks_the_constraint_least(
    controller, caplog
):
    logging.getLogger("jaxwm").addHandler(caplog.handler)
    _, actions, is_feasible = controlled(controller, 4, room=29.0)
    logging.getLogger("jaxwm").removeHandler(caplog.handler)
    assert is_feasible[[0, -1]].tolist() == [False, True] and actions[0] < 0.3
    assert "No plan keeps the constraint" in caplog.text


def test_a_controller_is_told_the_action_that_was_taken(controller):
    action, state = controller.act([18], controller.initial_state(), disturbances=10)
    own, same, other = (
        float(
            controller.act([18], state, disturbances=10, taken=x)[1].memory.latent.inputs[0, -1, 0]
        )
        for x in (None, action, action + 1)
    )
    assert own == pytest.approx(same, abs=1e-5) and other > own + 1


def test_an_exported_controller_acts_alike_and_needs_trust(controller, tmp_path):
    jax.config.update("jax_traceback_in_locations_limit", 10)  # As outside the tests.
    controller.export(out := tmp_path / "thermostat")
    jax.config.update("jax_traceback_in_locations_limit", 0)
    assert b".py" not in (out / "cost.jaxexport").read_bytes()
    expected = controlled(controller, 4, {2: 14})
    np.testing.assert_allclose(controlled(jaxwm.load_policy(out), 4, {2: 14}), expected, atol=1e-4)
    (out / "cost.jaxexport").write_bytes(b"other")
    with pytest.raises(UserError, match="not the cost that was exported"):
        jaxwm.load_policy(out)
    text = (out / "policy.json").read_text()
    (out / "policy.json").write_text(re.sub(r'"cost": "\w+"', '"cost": "0"', text))
    with pytest.raises(UserError, match="lacks your signature"):
        jaxwm.load_policy(out)


@pytest.mark.slow
def test_a_controller_acts_alike_under_iree(controller, tmp_path):
    compiler, runtime = (pytest.importorskip(f"iree.{x}") for x in ("compiler", "runtime"))
    controller.export(tmp_path / "out", "stablehlo")
    cpu = {"target_backends": ["llvm-cpu"], "extra_args": ["--iree-llvmcpu-target-cpu=host"]}
    program = compiler.compile_file(str(tmp_path / "out/policy.mlir"), **cpu)
    portable = runtime.load_vm_flatbuffer(program, driver="local-sync")
    interface = json.loads((tmp_path / "out/interface.json").read_text())
    given = {"seed": 3, "memory": 0, "disturbances": 10, "setpoint": 18}
    for decision, (room, expected, _) in enumerate(controlled(controller, 3).T):
        given |= {"decision": decision, "observation/outputs": room}
        inputs = (np.full(x["shape"], given[x["name"]], x["dtype"]) for x in interface["inputs"])
        action, given["memory"], is_feasible = (x.to_host() for x in portable.main(*inputs))
        assert action[0] == pytest.approx(expected, abs=0.02) and is_feasible == 1


@pytest.mark.slow
@pytest.mark.usefixtures("quiet")
@pytest.mark.parametrize(
    "preset", ["planet", *(pytest.param(x, marks=pytest.mark.full) for x in ("dreamer", "mbpo"))]
)
def test_another_world_model_learns_from_a_log_with_no_rewards(run, tmp_path, preset):
    more = "--config", f"{preset}:debug", "--config.updates=10", "--workdir", str(tmp_path)
    assert main(["fit", str(run.parent / "log.csv"), *COLUMNS, *more]) == 0
    found = [row for row in jaxwm.read_metrics(tmp_path) if "eval/rows" in row][-1]
    assert found[f"eval/linear_rmse/{ROOM}"] < 2 < found[f"eval/rmse/{ROOM}"]
    assert f"eval/coverage/{ROOM}" in found
    other = jaxwm.load_model(tmp_path)
    with pytest.raises(UserError, match="its dataset had none"):
        other.plan(other.observe([15]), disturbances=10)
    with pytest.raises(UserError, match="its dataset had no rewards"):
        jaxwm.load_policy(tmp_path)


@pytest.mark.slow
@pytest.mark.usefixtures("quiet")
def test_a_model_is_scored_on_the_frames_vectors_and_rewards_of_a_recording(tmp_path, capsys):
    env = {"env.name": "examples.custom_env:make", "env.time_limit": 12}
    data = str(tmp_path / "data")
    assert main(["dataset", "collect", data, "--quality=random", *flags(env)]) == 0
    settings = {"env.name": "none", "dataset.path": data, "updates": 4}
    folder = jaxwm.train(jaxwm.load_config("planet:debug", settings), tmp_path / "run")
    result = jaxwm.evaluate(folder, dataset=data)
    assert {"camera", "reward"} < result["rmse"].keys() == result["unchanged_rmse"].keys()
    assert result["linear_rmse"].keys() == result["rmse"].keys() - {"camera"}
    with pytest.raises(UserError, match="only a world model"):
        jaxwm.train(jaxwm.load_config("sac:debug", settings), tmp_path / "other")


@pytest.mark.slow
@pytest.mark.usefixtures("quiet")
@pytest.mark.parametrize("stored", sorted(helpers.FIXTURES.glob("fit-*")), ids=lambda x: x.name)
def test_a_stored_fit_resumes_and_its_controller_acts_as_it_did(
    stored, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
    steps = controlled(jaxwm.load_policy("controller", trust=True), 3)
    np.testing.assert_allclose(steps, np.load("steps.npy"), atol=0.02)
    assert main([*json.loads((stored / "command.json").read_text()), "--workdir=run"]) == 0
    assert "Resuming at step" in capsys.readouterr().out
    assert jaxwm.read_metrics("run")[-1]["updates"] == 80
