"""LeWorldModel's losses against independent values, and what it learns through the real loop."""

import json
import re
import subprocess
import sys
import zlib

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxwm
from jaxwm import UserError
from jaxwm.agents.lewm import losses
from jaxwm.inference.exporting import export
from jaxwm.nn.normalisers import Normaliser
from jaxwm.reporting.metrics import read_metrics
from tests.helpers import QUIET, ROOT, make_spec, random_rows

KEY = jax.random.key(0, impl="rbg")
TINY_VIT = {
    "agent.block": 2,
    "agent.model.encoder.patch": 4,
    "agent.model.encoder.depth": 2,
    "agent.model.encoder.heads": 2,
    "agent.model.latent": 12,
    "agent.model.hidden": 20,
    "agent.model.depth": 2,
    "agent.model.heads": 3,
    "agent.model.head_size": 5,
    "agent.model.dropout": 0.0,
}


def reference_case():
    """An agent, weights of which none is zero, a batch, and SIGReg's directions."""
    agent = jaxwm.load_config("lewm", TINY_VIT).agent.build(make_spec((8, 8, 3)))

    def drawn(path, x):
        rng = np.random.default_rng(zlib.crc32(jax.tree_util.keystr(path).encode()))
        spread = x.shape[0] ** -0.5 if x.ndim == 2 else 0.3
        return rng.normal("scale" in str(path[-1]), spread, x.shape).astype(np.float32)

    params = jax.tree_util.tree_map_with_path(drawn, jax.eval_shape(agent.init, KEY).params)
    rng = np.random.default_rng(0)
    batch = random_rows(agent.spec, 6, 4)._replace(action=rng.normal(size=(6, 4, 4)).astype("f"))
    return agent, params, batch, rng.normal(size=(12, 7)).astype("f")


def test_the_loss_and_a_rollout_are_those_of_stable_worldmodel():
    """The literals are what its version 0.1.1 gave for this case."""
    agent, params, batch, directions = reference_case()
    actions = Normaliser.create((2,))
    gradient = jax.jit(jax.grad(agent.loss, has_aux=True))
    grads, metrics = gradient(params, actions, batch, directions, KEY)
    assert metrics["loss/prediction"] == pytest.approx(1.102570, abs=1e-5)
    assert metrics["loss/sigreg"] == pytest.approx(2.189288, abs=1e-5)
    assert optax.tree.norm(grads) == pytest.approx(5.61200, rel=1e-4)

    @jax.jit
    def cost(state):
        model, frames = agent.model, batch.observation["image"]
        context = model.observe(state, {"image": frames[:1, 0]}, None, None, None)
        for block in batch.action[:5, 0]:
            context = model.step(state, context, block[None], None).latent
        return model.distance_to(state, {"image": frames[:1, 1]})(context)[0]

    assert cost(jax.jit(agent.init)(KEY)._replace(params=params)) == pytest.approx(
        7.22520, rel=1e-4
    )


def test_sigreg_of_normal_and_of_collapsed_latents_and_without_padding():
    rng, valid = np.random.default_rng(0), np.ones(64, bool)
    sigreg, directions = jax.jit(losses.sigreg), rng.normal(size=(32, 64))
    normal = rng.normal(size=(64, 50, 32))
    assert sigreg(normal, directions, valid) == pytest.approx(1.052, abs=0.05)
    assert sigreg(0 * normal, directions, valid) == pytest.approx(0.402 * 64, rel=2e-3)
    padded = sigreg(normal, directions, np.arange(64) < 40)
    np.testing.assert_allclose(padded, sigreg(normal[:40], directions, valid[:40]), 1e-5)


def test_the_step_map_unfolds_a_corridor():
    """Twenty states in a row start in one heap, and must end about 19 steps from end to end."""
    starts = np.indices((19, 19)).T.ravel()  # Every pair of windows.
    windows, valid = starts[:, None] + np.arange(2), np.ones(len(starts), bool)

    def descend(places, _):
        own = lambda x: losses.step_map_loss(x[windows], x[windows[:, 1:]], valid, 30)  # noqa: E731
        return places - 0.1 * jax.grad(own)(places), None

    start = jnp.asarray(np.random.default_rng(0).normal(0, 0.1, (20, 4)))
    places = jax.lax.scan(descend, start, length=5000)[0]
    np.testing.assert_allclose(losses.distance(places, places[0]), np.arange(20), 0.1, 0.2)


def test_the_published_size():
    agent = jaxwm.load_config("lewm").agent.build(make_spec((224, 224, 3)))
    params = jax.eval_shape(agent.init, KEY).params
    assert sum(x.size for x in jax.tree.leaves(params)) == 18_034_478


SMALL = {
    "env.observation": "state",
    "quick_compile": True,
    "updates": 500,
    "dataset.episodes": 200,
    "evaluation.episodes": 20,
    "report.tensorboard": False,
    "schedule.batch_size": 64,
    "agent.model.latent": 8,
    "agent.model.hidden": 32,
    "agent.model.history": 1,
    "agent.model.depth": 1,
    "agent.directions": 16,
    "agent.optimiser.learning_rate": 1e-2,
    "agent.planner.horizon": 2,
    "agent.planner.candidates": 32,
    "agent.planner.iterations": 3,
    "agent.planner.elites": 4,
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return jaxwm.train(jaxwm.load_config("lewm:cpu", SMALL), tmp_path_factory.mktemp("lewm"))


@pytest.mark.slow
def test_what_stays_the_same_in_an_episode_does_not_crowd_out_what_moves(tmp_path):
    changes = SMALL | {"env.name": "tests.toys:Decorated", "dataset.collect": "scripted"}
    folder = jaxwm.train(jaxwm.load_config("lewm:cpu", changes), tmp_path)
    row = read_metrics(folder)[-1]
    assert row["eval/success"] >= 0.8 and row["eval/random_success"] <= 0.3


def rooms_at(x, y):
    env = gymnasium.make("TwoRooms-v0").unwrapped
    env.position = np.array([x, y], float)
    return env


def test_it_reaches_goals_that_random_actions_miss_and_says_so(run):
    row = read_metrics(run)[-1]
    assert row["eval/success"] >= 0.8 and row["eval/random_success"] <= 0.3
    assert row["eval/goal_distance"] > row["eval/goal_tolerance"] == 16
    page = (run / "report.html").read_text()
    assert f"<b>{row['eval/success']:.0%}</b> of the goals, and random actions" in page
    assert "Success against the distance" in page and "the attempts to reach them" in page


def test_an_export_takes_its_goal_when_it_acts(run, tmp_path):
    export(run, tmp_path / "policy")
    policy, env = jaxwm.load_policy(tmp_path / "policy"), rooms_at(60, 120)
    state = policy.initial_state()
    with pytest.raises(UserError, match="needs goal="):
        policy.act(env.position, state)
    for goal in (60, 170), (60, 90):  # The second comes in the middle of a plan.
        for step in range(32):
            action, state = policy.act(env.position, state, goal=None if step else np.array(goal))
            assert step or np.sign(state.carry.plan[0, :9, 1].sum()) == np.sign(goal[1] - 120)
            env.step(action)
        assert np.linalg.norm(env.position - goal) < 16


def test_its_model_plans_whole_blocks_to_a_goal(run):
    model, env, goal = jaxwm.load_model(run), rooms_at(170, 160), np.array([150, 120])
    latent = model.observe(env.position)
    plan = model.plan(latent, goal=goal)
    for action in plan:
        env.step(action)
    assert plan.shape == (25, 2) and np.linalg.norm(env.position - goal) < 16
    assert model.imagine(latent, plan).continues.shape == (25,)
    for message, call in {
        "blocks of 5": lambda: model.plan(latent, horizon=12, goal=goal),
        "give `plan` a goal": lambda: model.plan(latent),
        "goal must be a whole observation": lambda: model.plan(latent, goal=[1]),
    }.items():
        with pytest.raises(UserError, match=message):
            call()


def test_its_predictions_of_a_dataset_are_scored(run):
    result = jaxwm.evaluate(run, dataset=run / "dataset")
    assert result["rmse"]["latent"] < 0.7 * result["unchanged_rmse"]["latent"]


@pytest.mark.slow
def test_a_stablehlo_export_takes_the_goal_as_an_input(run, tmp_path):
    export(run, tmp_path / "portable", kind="stablehlo")
    interface = json.loads((tmp_path / "portable/interface.json").read_text())
    assert [x["name"] for x in interface["inputs"][3:]] == ["observation/state", "goal/state"]
    pytest.importorskip("iree", reason="needs the dev extra")
    now, goal = [60, 120], [60, 170]
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/exporting.md").read_text(), re.DOTALL)
    (code,) = (
        x.replace('{"seed"', f'{{"goal/state": {goal}, "seed"') for x in blocks if "iree" in x
    )
    command = [sys.executable, "-c", f"observations = [{{'state': {now}}}]\n{code}"]
    action = json.loads(subprocess.check_output(command, cwd=tmp_path))
    policy = jaxwm.load_policy(run)
    expected = policy.act(now, policy.initial_state(0), goal=goal)[0]
    np.testing.assert_allclose(action, expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.usefixtures("without_pages")
def test_it_learns_from_larger_frames_with_no_environment(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(60, 24, 24, 3), dtype=np.uint8)
    actions = np.random.default_rng(0).integers(3, size=60)
    table = {"observations": frames, "actions": actions, "terminals": np.arange(60) % 10 == 9}
    np.savez(tmp_path / "visual.npz", **table)
    changes = QUIET | {"env.name": "none", "dataset.path": tmp_path / "visual.npz", "updates": 4}
    del changes["report.episodes"]
    run = jaxwm.train(jaxwm.load_config("lewm:debug", changes), tmp_path / "run")
    assert read_metrics(run)[-1]["eval/rmse/latent"] > 0
    policy, small = jaxwm.load_policy(run), frames[:2, ::2, ::2]
    assert policy.act(small[0], policy.initial_state(), goal=small[1])[0] in range(3)
