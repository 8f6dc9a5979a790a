"""What every agent must do. A new file in `configs` is tested here through its `debug` variant.

The `thorough` checks are of the loop as much as of the agent. One preset of each kind of schedule
gets them, and with --full every preset does.
"""

import contextlib
import dataclasses
import functools
import re
from unittest import mock

import chex
import jax
import numpy as np
import pytest

import jaxwm
from jaxwm import settings
from jaxwm.agents.schedule import UPDATE
from jaxwm.backend import convolution
from jaxwm.data.dataset import Dataset
from jaxwm.data.rows import blank_observation, layout, split_episodes
from jaxwm.envs import environment
from jaxwm.envs.pool import Pool
from jaxwm.envs.simulators import make_simulator
from jaxwm.envs.spec import GOAL_PREFIX, Entry
from jaxwm.evaluation import evaluate
from jaxwm.evaluation.tasks import tasks_of
from jaxwm.inference import exporting
from jaxwm.inference.actor import Actor
from jaxwm.parallel.devices import Devices
from jaxwm.reporting.metrics import read_metrics, series
from jaxwm.reporting.timing import Stopwatch
from jaxwm.runs import random_streams, run_folder
from jaxwm.runs.checkpoints import Checkpoints
from jaxwm.training.run import Run
from jaxwm.training.updates import run_updates
from tests import helpers
from tests.helpers import QUIET, assert_same_run, outcome, stopping_at

# Between them, these reach pixels, discrete actions, several environments and both DAC learners.
CHANGES = {
    "sac": {
        "env.name": "examples.custom_env:make",
        "env.repeatable": True,
        "agent.inputs.normalise": True,
    },
    "ppo": {"env.name": "gym/CartPole-v1", "env.count": 2, "env.workers": False},
    "dac": {"agent.learner": "sac", "env.name": "gym/InvertedPendulum-v5"},
    "tdmpc2": {
        "env.name": "examples.custom_env:make",
        "env.repeatable": True,
        "agent.prior.follow_planner": 1.0,
    },
    "dreamer": {
        "env.name": "examples.custom_env:make",
        "env.repeatable": True,
        "env.count": 2,
        "env.workers": False,
    },
    "td3": {"updates": 30, "dataset.collect": "random"},
    # So young a model scores its plans nearly alike, and rounding would decide what is reached.
    "lewm": {"evaluation.goals.tolerance": 0.01},
    "recon": {"env.distraction.paired": True, "agent.encoder.gate": "free"},
    "rsac": {"env.name": "examples.custom_env:make", "env.repeatable": True},
    "pixel_sac": {"env.name": "jaxwm.envs.dot:Dot", "env.action_repeat": 4},
    "rad": {"env.name": "jaxwm.envs.dot:Dot", "env.action_repeat": 4, "agent.view.padding": 2},
    "curl": {"env.name": "jaxwm.envs.dot:Dot", "env.action_repeat": 4},
}
# Windows with a carry, steps, rollouts, phases that stop early, a dataset alone, and tasks.
KINDS = ("planet", "sac", "ppo", "ptgood", "bc", "offline_meta", "example")
# Resuming, devices and seeds are also checked for each world model. PTGOOD's is MBPO's.
MODELS = ("dreamer", "tdmpc2", "core", "lewm")
# These only set switches of another preset's agent, whose own tests cover them.
SWITCHED = ("ddpg", "curl", "pixel_sac", "rsac", "rad")
# The others are left to .ci/run.
QUICK = ("planet", "example")


def case(name):
    marks = [pytest.mark.xdist_group(name)]
    if name not in KINDS:
        marks.append(pytest.mark.akin)
    if name in MODELS:
        marks.append(pytest.mark.model)
    if name in SWITCHED:
        marks.append(pytest.mark.full)
    if name not in QUICK:
        marks.append(pytest.mark.slow)
    return pytest.param(name, marks=marks)


@dataclasses.dataclass
class Unbroken:
    config: jaxwm.Config
    spec: jaxwm.Spec
    folder: object
    traces: dict
    checks: int

    @contextlib.contextmanager
    def resumed(self, devices=1):
        dataset = str(self.folder / run_folder.DATASET) if self.config.dataset.collect else None
        with Pool(self.config.env) as pool:
            run = Run(self.config, pool, Devices(helpers.some_devices(devices)), dataset)
            run.resume(Checkpoints(self.folder))
            yield run


@pytest.fixture(
    scope="module", params=[case(name) for name in (*helpers.ACTING_PRESETS, "example")]
)
def run(request, tmp_path_factory):
    """One run to the end, with every picture, counting traces and the places where it may stop."""
    name = request.param
    is_preset = name != "example"
    config = jaxwm.load_config(f"{name}:debug", CHANGES.get(name)) if is_preset else helpers.small()
    if name not in KINDS:  # A page takes longer than the run, and is drawn alike for all.
        config = config.override({"report.page": False})
    with Pool(config.env) as pool:
        kind = type(config.agent.build(pool.spec))
        config = config.knowing(pool.config)
    with contextlib.ExitStack() as stack:
        spies = {
            name: stack.enter_context(
                mock.patch.object(kind, name, autospec=True, side_effect=getattr(kind, name))
            )
            for name in ("update", "act", "predict")
            if hasattr(kind, name)
        }
        check = stack.enter_context(mock.patch("jaxwm.training.loop.StopRequest.check"))
        folder = jaxwm.train(config, tmp_path_factory.mktemp(name))
    traces = {name: spy.call_count for name, spy in spies.items()}
    return Unbroken(config, pool.spec, folder, traces, check.call_count)


@pytest.fixture(autouse=True)
def no_more_pages(run, without_pages):
    """The unbroken run has drawn them."""


def test_a_run_passes_through_every_phase(run):
    rows = read_metrics(run.folder)
    assert "eval/return" in rows[-1] and rows[-1]["env_steps"] == run.config.steps
    with run.resumed() as resumed:
        due = {f"{p.name}/{job.name}": job.due(p.length) for p in resumed.phases for job in p.jobs}
        assert resumed.learner.counters.done == due and all(due.values())
    assert rows[-1]["updates"] == sum(n for name, n in due.items() if name.endswith(f"/{UPDATE}"))
    assert any(name.startswith("loss/") for row in rows for name in row)
    assert (len(series(rows, "train/return")[1]) > 1) == (run.config.steps > 0)
    assert (run.folder / "report.html").exists() == run.config.report.page
    assert any(run.folder.glob("events.*"))


def test_nothing_is_traced_twice(run):
    phases = (run.config.steps > 0) + (run.config.updates > 0)
    assert run.traces["update"] == phases and run.traces.get("predict", 1) == 1
    # One form explores, and one does not. An adapter's forecast times one with no embedding.
    assert run.traces["act"] == 1 + (run.config.steps > 0) + 2 * run.config.agent.adapts


@pytest.mark.thorough
@pytest.mark.for_models
def test_a_stopped_and_resumed_run_equals_the_unbroken_one(run, tmp_path):
    """This also shows that the same seed gives the same run."""
    config = run.config.override(QUIET)
    for share in (0.1, 0.45):
        with stopping_at(round(share * run.checks)), pytest.raises(jaxwm.Interrupted):
            jaxwm.train(config, tmp_path)
    assert_same_run(jaxwm.train(config, tmp_path), run.folder)


def in_other_units(monkeypatch):
    """Multiplies rewards, and each reading, by a power of two from 2**-20 to 2**20."""
    convert, check = Entry.convert, environment.checked_reward

    def converted(entry, value):
        value = convert(entry, value)
        powers = np.resize([20, -20, 7, -3], entry.shape)
        return np.ldexp(value, powers).astype(np.float32) if entry.kind == "vector" else value

    monkeypatch.setattr(Entry, "convert", converted)
    monkeypatch.setattr(environment, "checked_reward", lambda reward: check(reward) / 2**13)


def test_other_units_give_the_same_actions(run, tmp_path, monkeypatch):
    if run.config.agent.takes_raw_inputs:
        pytest.skip("an agent of your own is scaled only if it asks")
    in_other_units(monkeypatch)
    # What is known of a task's endings does not hold in these units.
    changes = {"env.workers": False, "dataset.strict": False}
    folder = jaxwm.train(run.config.preset(QUIET | changes), tmp_path)
    ours, theirs = outcome(folder), outcome(run.folder)
    for own, other in zip(ours["replay"], theirs["replay"], strict=True):
        np.testing.assert_allclose(own["action"], other["action"], atol=1e-5)
    weights = [name for name in ours["arrays"] if name.startswith("state/params/")]
    for name in weights:
        np.testing.assert_allclose(ours["arrays"][name], theirs["arrays"][name], atol=1e-5)
    assert weights
    if run.config.agent.takes_goals:  # Its return counts the goals that it reaches.
        return
    # What is reported stays in the units that the environment has.
    for name in (
        "eval/return",
        "eval/predicted_return",
        *run.config.build_agent(run.spec).reward_metrics,
    ):
        own, other = (series(read_metrics(x), name)[1] for x in (folder, run.folder))
        np.testing.assert_allclose(own * 2**13, other, rtol=1e-4, err_msg=name)


@pytest.mark.thorough
def test_evaluating_saving_and_a_replay_on_the_devices_do_not_disturb_training(run, tmp_path):
    budget = run.config.steps or run.config.updates
    changes = {"eval_every": budget // 3, "checkpoint_every": budget, "evaluation.episodes": 1}
    changes["replay.on_device"] = Devices().is_cpu  # The opposite of the default.
    other = outcome(jaxwm.train(run.config.override(QUIET | changes), tmp_path))
    for part in ("arrays", "replay"):
        np.testing.assert_equal(other[part], outcome(run.folder)[part])


def first_context(run):
    """The task of an evaluation's first episode, and its context as a user would pass it."""
    logs = tasks_of(run.config).read(run.folder / run_folder.DATASET, run.spec)
    tasks = np.tile(logs.splits["held_out"], run.config.evaluation.episodes)
    rng = random_streams.generator(run.config.seed, random_streams.Purpose.CONTEXT)
    steps = logs.contexts(tasks, 1, rng).map(lambda x: x[0])
    now, then = steps.observation["state"].swapaxes(0, 1)
    parts = now, steps.action[:, 1], steps.reward[:, 1], then, steps.is_terminal[:, 1]
    return logs.tasks[tasks[0]].vector, list(zip(*parts, strict=True))


def test_an_export_acts_as_the_built_in_evaluation(run, tmp_path, monkeypatch):
    # A recording would otherwise play episodes of its own.
    monkeypatch.setattr(evaluate, "_seed_of_episodes", lambda config, *_: config.seed)
    result = evaluate.score(
        evaluate.Request(run.folder, record=tmp_path / "data", out=tmp_path / "a")
    )
    assert result["mean_return"] == read_metrics(run.folder)[-1]["eval/return"]

    exporting.export(run.folder, tmp_path / "export")
    loaded = jaxwm.load_policy((tmp_path / "export").rename(tmp_path / "moved"))
    env, seed = run.config.evaluation_env, result["seeds"][0]
    context = None
    if run.config.agent.takes_goals:
        with Pool(env) as pool:
            goal = pool.call("reset", {0: seed})[0].observation[GOAL_PREFIX + "image"]
        recorded, state = (
            next(Dataset(tmp_path / "data").blocks(run.spec)),
            loaded.initial_state(seed),
        )
        for seen, expected in zip(recorded.observation["image"], recorded.action[1:], strict=False):
            action, state = loaded.act(seen, state, goal=goal)
            np.testing.assert_equal(action, expected)
        return
    if run.config.agent.adapts:
        task, context = first_context(run)
    with contextlib.closing(make_simulator(env, env.image_size)) as simulator:
        if context:
            simulator.method("set_task")(np.array(task))
        observation, state = simulator.reset(seed), loaded.initial_state(seed, context)
        recorded = next(Dataset(tmp_path / "data").blocks(run.spec, by_task=bool(context)))
        for expected in split_episodes(recorded)[0].action[1:]:
            seen = simulator.render(env.image_size) if env.renders_observations else observation
            action, state = loaded.act(seen, state)
            # A context that is embedded alone rounds differently.
            np.testing.assert_allclose(
                action, run.spec.action.decode(expected), 0, 1e-6 * bool(context)
            )
            for _ in range(loaded.action_repeat):
                observation = simulator.step(action)[0]


@pytest.mark.thorough
@pytest.mark.for_models
def test_one_and_four_devices_make_the_same_updates(run):
    results = []
    for count in (1, 4):
        with run.resumed(count) as resumed:
            learner = resumed.learner
            for phase, job in [(p, job) for p in resumed.phases for job in p.jobs]:
                due = job.due(phase.length) + 2
                assert list(learner.catch_up(phase, job, due, Stopwatch()))
        assert any(draw.size % 4 for draw in main_job(resumed).listed_draws), "needs padding"
        assert len(jax.tree.leaves(learner.state)[0].devices()) == count
        results.append((jax.device_get(learner.state), learner.accumulator.take_metrics()))
    chex.assert_trees_all_close(*results, rtol=1e-3, atol=1e-5)


@pytest.mark.thorough
@pytest.mark.for_models
@pytest.mark.slow
def test_seeds_trained_together_match_each_alone_and_resume_alone(run, tmp_path):
    config = run.config.override(QUIET)
    stopping = stopping_at(round(1.5 * run.checks))
    with helpers.using_devices(2), stopping, pytest.raises(jaxwm.Interrupted):
        jaxwm.train_seeds(config, [7, config.seed], tmp_path)
    together = tmp_path / f"seed{config.seed}"
    assert outcome(together)["counters"]["learner"]["done"]
    helpers.assert_close_runs(jaxwm.train(config, together), run.folder)


@pytest.mark.thorough
@pytest.mark.slow
def test_another_seed_gives_another_run(run, tmp_path):
    other = outcome(jaxwm.train(run.config.override(QUIET | {"seed": 7}), tmp_path))
    own = outcome(run.folder)
    assert other["counters"]["learner"]["updates"] == own["counters"]["learner"]["updates"]
    if run.config.steps:
        assert not np.array_equal(other["replay"][0]["action"], own["replay"][0]["action"])
    kernels = [name for name in own["arrays"] if re.match(r"state/(params|online)/.*kernel", name)]
    assert kernels
    for name in kernels:
        assert not np.array_equal(other["arrays"][name], own["arrays"][name]), name


def main_job(resumed):
    return next(job for job in resumed.phases[-1].jobs if job.name == UPDATE)


def lowered_update(run, updates, platform):
    with run.resumed() as resumed:
        job = main_job(resumed)
    shapes = resumed.learner.batches.shapes(job, updates)
    batches = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    update = jax.jit(functools.partial(run_updates, job, updates))
    state = jax.device_get(resumed.learner.state)
    return jax.export.export(update, platforms=[platform])(state, batches, np.zeros(3, np.uint32))


def lowered_act(config, spec, platform):
    agent = config.build_agent(spec)
    weights = agent.policy(jax.eval_shape(agent.init, jax.random.key(0)))
    observation = blank_observation(layout(spec), config.agent.takes_goals, 3)
    inputs = agent.initial_carry(3), observation, np.zeros((3, 2), np.uint32)
    export = jax.export.export(Actor(agent).programs[True], platforms=[platform])
    return export(weights, inputs)


@pytest.mark.parametrize("platform", [pytest.param("tpu", marks=pytest.mark.thorough), "cuda"])
def test_updating_and_acting_lower_for_accelerators(run, platform, monkeypatch):
    """In bfloat16, which must then reach the products of both, and leave the state in float32."""
    monkeypatch.setattr(jax, "default_backend", lambda: {"cuda": "gpu"}.get(platform, platform))
    keys = [key for key in settings.flatten(run.config) if key.endswith(".precision")]
    assert keys or type(run.config.agent).__name__ == "QConfig"
    run = dataclasses.replace(run, config=run.config.override(dict.fromkeys(keys, "bfloat16")))
    convolve = mock.Mock(wraps=convolution.cudnn_convolve)
    monkeypatch.setattr(convolution, "cudnn_convolve", convolve)
    update = lowered_update(run, 2, platform)
    # LeWorldModel's patches do not overlap, so its layers are plain products.
    assert convolve.called == (bool(run.spec.images) and not run.config.agent.takes_goals)
    assert "bfloat16" not in {x.dtype.name for x in update.out_avals}
    for program in update, lowered_act(run.config, run.spec, platform):
        assert bool(re.search(r"dot_general.*bf16", program.mlir_module())) == bool(keys)
        assert program.platforms == (platform,)


@pytest.mark.thorough
@pytest.mark.slow
def test_programs_do_not_grow_with_the_number_of_updates_or_the_horizon(run):
    pairs = [[lowered_update(run, count, "cpu") for count in (2, 200)]]
    if "agent.planner.horizon" in settings.flatten(run.config):
        configs = [run.config.override({"agent.planner.horizon": steps}) for steps in (5, 50)]
        pairs.append([lowered_act(config, run.spec, "cpu") for config in configs])
    for small, large in pairs:
        lines = [program.mlir_module().count("\n") for program in (small, large)]
        assert lines[1] == pytest.approx(lines[0], rel=0.02)


def test_the_stored_description_rebuilds_the_config(run):
    assert run_folder.read_description(run.folder / "config.json")[:2] == (run.config, run.spec)
