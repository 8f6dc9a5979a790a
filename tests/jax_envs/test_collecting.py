"""Whole runs in JAX environments."""

import collections
import dataclasses
from unittest import mock

import chex
import jax
import numpy as np
import pytest

import jaxwm
import jaxwm.testing
from jaxwm.data.rows import concatenate
from jaxwm.evaluation.evaluate import Request, score
from jaxwm.main import main
from jaxwm.parallel.lockstep import Lockstep
from jaxwm.runs import random_streams
from jaxwm.runs.random_streams import Purpose
from jaxwm.training import doctor, forecast, memory
from jaxwm.training.learner import Learner
from jaxwm.training.rollouts import episode_seed
from tests.helpers import (
    QUIET,
    assert_close_runs,
    assert_same_run,
    outcome,
    stopping_at,
    stored_replay,
    using_devices,
)
from tests.jax_envs.toys import Drifter, DrifterConfig, JaxWalk

pytestmark = pytest.mark.usefixtures("without_pages")

WALK = {
    "env.name": "tests.jax_envs.toys:JaxWalk",
    "env.workers": False,
    "env.count": 4,
    "env.time_limit": 7,
    "steps": 240,
    "eval_every": 120,
    "checkpoint_every": 80,
    "log_every": 40,
    "replay.capacity": 120,
    "evaluation.episodes": 3,
    "evaluation.envs": 2,
    "schedule.random_steps": 0,
    "schedule.every": 8,
    "schedule.updates": 3,
    "schedule.batch_size": 4,
    "schedule.batch_length": 2,
}
SAC = {key: WALK[key] for key in WALK if key.startswith("env.")} | {"steps": 120}
# Its updates are fused into the loop, or are too rare for that.
KINDS = {"fused": {}, "apart": {"schedule.every": 132, "steps": 280}}


def walk(changes):
    return jaxwm.Config(DrifterConfig()).override(WALK | QUIET | changes)


def with_seeds_of_the_devices():
    derive = random_streams.derive

    def derived(seed, purpose, *counters):
        if purpose != Purpose.TRAINING_EPISODE:
            return derive(seed, purpose, *counters)
        return int(episode_seed(derive(seed, purpose), *counters))

    return mock.patch.object(random_streams, "derive", derived)


@pytest.mark.parametrize(("repeat", "every"), [(3, 24), (1, 132)])
def test_both_collectors_store_the_same_rows_and_report_the_same(tmp_path, repeat, every):
    changes = {
        "env.action_repeat": repeat,
        "schedule.every": every,
        "env.options.abyss": -0.05,
        "env.options.camera": True,
        "env.info_targets.position": 1,
        "replay.capacity": 400,
        "eval_every": 1000,
    }
    ours = outcome(folder := jaxwm.train(walk(changes), tmp_path / "jax"))
    with with_seeds_of_the_devices():
        on_host = walk(changes | {"env.name": "tests.jax_envs.toys:HostWalk"})
        theirs = outcome(jaxwm.train(on_host, tmp_path / "host"))

    def reported(result, key):
        rows = [row for row in result["metrics"] if key in row]
        skipped = ("env_steps", "updates", "train/episodes") if key == "train/return" else ()
        skipped += ("eval/random_return",)  # Each kind has its own generator.
        return [{k: x for k, x in row.items() if k not in skipped} for row in rows]

    chex.assert_trees_all_close(ours["replay"], theirs["replay"], atol=1e-5)
    for key in ("train/return", "eval/return"):
        chex.assert_trees_all_close(reported(ours, key), reported(theirs, key), atol=1e-5)
    for name in ("state/updates", "state/rows"):
        assert ours["arrays"][name] == theirs["arrays"][name] > 0
    counters = ours["counters"]["collector"]
    for name in counters.keys() - {"has_fused"}:
        assert counters[name] == theirs["counters"]["collector"][name]

    # The run had each kind of ending, and never the same start twice.
    rows = concatenate(stored_replay(folder))
    assert counters["physics_errors"] and rows.is_terminal.any()
    assert 7 in [row["train/length"] for row in reported(ours, "train/return")]
    assert (rows.observation["x"][rows.is_terminal] > 2).all()
    starts = rows.observation["x"][rows.is_first]
    assert len(np.unique(starts)) == len(starts)


@pytest.fixture(scope="module")
def sac(tmp_path_factory):
    config = jaxwm.load_config("sac:debug", SAC | QUIET)
    return config, jaxwm.train(config, tmp_path_factory.mktemp("sac"))


def test_frequent_updates_are_made_in_the_same_calls_as_the_steps(sac, tmp_path):
    config, _ = sac
    with (
        mock.patch.object(Learner, "_queue") as apart,
        mock.patch.object(Learner, "note", autospec=True, side_effect=Learner.note) as calls,
    ):
        jaxwm.train(config, tmp_path)
    # Two updates in each tick from step 20 on, and a row of metrics every five ticks.
    assert [call.args[-1] for call in calls.call_args_list] == [2] + [10] * 5 and not apart.called


@pytest.mark.parametrize("stop", [2, 9])
def test_a_stopped_and_resumed_run_equals_the_unbroken_one(sac, tmp_path, stop):
    config, unbroken = sac
    with stopping_at(stop), pytest.raises(jaxwm.Interrupted):
        jaxwm.train(config, tmp_path)
    assert_same_run(jaxwm.train(config, tmp_path), unbroken)


def test_what_is_learned_does_not_depend_on_where_the_calls_end(sac, tmp_path):
    config, expected = sac
    other = outcome(jaxwm.train(config.override({"eval_every": 52}), tmp_path))
    np.testing.assert_equal(other["replay"], outcome(expected)["replay"])


def test_evaluate_repeats_the_last_evaluation_and_an_export_acts(sac, tmp_path):
    _, folder = sac
    logged = jaxwm.read_metrics(folder)[-1]["eval/return"]
    assert jaxwm.evaluate(folder)["mean_return"] == pytest.approx(logged)
    filmed = score(Request(folder, video=True, out=tmp_path / "out"))
    assert filmed["mean_return"] == pytest.approx(logged, rel=1e-4)
    assert (tmp_path / "out/episode-000.mp4").exists()
    assert main(["export", str(folder), str(tmp_path / "export")]) == 0
    policy = jaxwm.load_policy(tmp_path / "export")
    action, _ = policy.act({"x": [0.0]}, policy.initial_state())
    assert -0.5 <= action <= 1


@pytest.mark.parametrize("kind", ["fused", pytest.param("apart", marks=pytest.mark.full)])
@pytest.mark.slow
def test_devices_and_seeds_in_company_change_nothing(tmp_path, kind):
    config = walk(KINDS[kind] | {"schedule.random_steps": 20})
    alone = [jaxwm.train(config.override({"seed": x}), tmp_path / f"{x}") for x in range(2)]
    sizes, make = collections.Counter(), Lockstep._make

    def counting(lockstep, group):
        sizes[len(group)] += 1
        return make(lockstep, group)

    with using_devices(4), mock.patch.object(Lockstep, "_make", counting):
        assert_close_runs(jaxwm.train(config, tmp_path / "divided"), alone[0])
        together = jaxwm.train_seeds(config, range(2), tmp_path / "together")
    for folder, expected in zip(together, alone, strict=True):
        assert_close_runs(folder, expected)
    assert list(sizes) == [2]


@pytest.mark.slow
def test_hundreds_of_environments_make_few_files_and_rows_and_serve_as_a_dataset(tmp_path):
    sizes = {"env.count": 300, "env.workers": None, "steps": 3000, "replay.capacity": 9000}
    periods = dict.fromkeys(("eval_every", "checkpoint_every", "log_every", "schedule.every"), 3000)
    folder = jaxwm.train(walk(sizes | periods), tmp_path / "run")
    assert len(list((folder / "replay").iterdir())) == 1
    rows = concatenate(stored_replay(folder))
    ended = [row for row in jaxwm.read_metrics(folder) if "train/return" in row]
    assert len(ended) == 1 and sum(x["train/episodes"] for x in ended) == rows.is_last.sum()
    offline = {"dataset.path": str(folder), "env.count": 1, "steps": 0, "updates": 1}
    config = jaxwm.Config(DrifterConfig()).preset(
        WALK | QUIET | sizes | offline | {"env.workers": False}
    )
    (read,) = stored_replay(jaxwm.train(config, tmp_path / "offline"))
    assert sorted(read.reward[~read.is_first]) == sorted(rows.reward[~rows.is_first])


def test_physics_that_always_fails_stops_the_run_after_saving(tmp_path):
    with pytest.raises(jaxwm.UserError, match=r"physics failed in .* episodes in a row: .*JaxWalk"):
        jaxwm.train(walk({"env.options.abyss": 9.0, "schedule.random_steps": 200}), tmp_path)


def test_a_run_goes_on_when_its_simulator_keeps_other_arrays(tmp_path, monkeypatch, caplog):
    jaxwm.train(walk({"steps": 80}), tmp_path)
    reset = JaxWalk.reset

    def upgraded(self, key):
        state = reset(self, key)
        return state | {"info": state["info"] | {"new": jax.numpy.zeros(2)}}

    monkeypatch.setattr(JaxWalk, "reset", upgraded)
    rows = concatenate(stored_replay(jaxwm.train(walk({"steps": 84}), tmp_path)))
    starts = rows.observation["x"][rows.is_first]
    assert "episodes start anew" in caplog.text and len(np.unique(starts)) == len(starts)


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    ["ppo", "tdmpc2", "dreamer", "plan2explore", "planet", "core", "mbpo", "ptgood", "dqn", "dac"],
)
def test_each_online_agent_trains_reports_and_resumes(tmp_path, name):
    env = "examples.jax_env:CartPole" if name == "dqn" else WALK["env.name"]
    changes = {"env.name": env, "env.time_limit": 9, "env.count": 2, "env.workers": False}
    if name in ("mbpo", "ptgood"):
        changes["agent.termination"] = "never"
    if name == "core":
        changes["env.options.camera"] = True
    config = jaxwm.load_config(f"{name}:debug", changes)
    unbroken = jaxwm.train(config, tmp_path / "unbroken")
    assert outcome(unbroken)["counters"]["learner"]["updates"]
    stopped = jaxwm.train(config, tmp_path / "stopped", lambda row: row["env_steps"] > 30)
    assert_same_run(jaxwm.train(config, stopped), unbroken)


def test_a_reset_that_fails_is_counted_and_spoils_no_score(tmp_path):
    folder = jaxwm.train(walk({"env.options.bad_starts": 0.4, "evaluation.episodes": 6}), tmp_path)
    metrics = jaxwm.read_metrics(folder)
    returns = [row["train/return"] for row in metrics if "train/length" in row]
    assert returns and np.isfinite(returns).all() and metrics[-2]["faults/physics_errors"]
    # A video is played on the host, which also tries the next seed.
    on_host = score(Request(folder, video=True))
    assert metrics[-1]["eval/return"] == pytest.approx(on_host["mean_return"], rel=1e-4)
    assert metrics[-1]["eval/physics_errors"] == on_host["physics_errors"] > 0


@pytest.mark.full
def test_the_doctor_and_the_check_of_agents_take_a_jax_environment():
    config = walk({"env.time_limit": 1000, "schedule.random_steps": 20})
    jaxwm.testing.check_agent(config)
    with mock.patch.object(forecast, "_timed", return_value=0.125):
        assert doctor.dry_run(config)["one decision"] == "0.125 s to act, 0.125 s to simulate"


def test_episodes_that_cut_a_repeat_short_delay_no_evaluation(tmp_path):
    periods = dict.fromkeys(("log_every", "eval_every", "checkpoint_every"), 100)
    config = walk(periods | {"env.count": 1, "env.action_repeat": 2, "steps": 200})
    rows = jaxwm.read_metrics(jaxwm.train(config, tmp_path))
    first = next(row for row in rows if "eval/return" in row)
    assert first["env_steps"] in (100, 101)
    assert (
        len({row["env_steps"] for row in rows[: rows.index(first)] if row["env_steps"] >= 100}) == 1
    )


@pytest.mark.parametrize("has_fused", [False, True])
def test_other_memory_changes_no_batch_of_a_resumed_run(tmp_path, has_fused):
    may_fuse, config = memory.may_fuse, walk({})

    def with_memory(is_ample):
        def decide(*arguments):
            with mock.patch("jaxwm.machine.room_now", lambda: 2**30 * is_ample):
                return may_fuse(*arguments)

        return mock.patch.object(memory, "may_fuse", decide)

    with with_memory(has_fused):
        whole = jaxwm.train(config, tmp_path / "whole")
        part = jaxwm.train(config, tmp_path / "part", lambda row: row["env_steps"] >= 80)
    if has_fused:
        with with_memory(False), pytest.raises(jaxwm.UserError, match="replay on the devices"):
            jaxwm.train(config, part)
    assert_same_run(jaxwm.train(config, part), whole)
    assert outcome(whole)["counters"]["collector"]["has_fused"] is has_fused


def test_a_phase_that_is_added_to_a_finished_run_does_not_pass_its_budget(tmp_path):
    def phases(self, budget):
        *_, online = jaxwm.Agent.phases(self, dataclasses.replace(budget, steps=200))
        return [online, dataclasses.replace(online, name="fine_tune", length=budget.steps - 200)]

    run = jaxwm.train(walk({}), tmp_path)
    refusal = pytest.raises(jaxwm.UserError, match="beyond its budget; raise steps to 280")
    with mock.patch.object(Drifter, "phases", phases), refusal:
        jaxwm.train(walk({}), run)
