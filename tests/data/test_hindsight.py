"""Relabelled goals: where they come from, what they earn, and that agents learn from them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxwm
from jaxwm import UserError
from jaxwm.data.draws import Draw, Sources
from jaxwm.data.replay import Replay
from jaxwm.data.rows import blank, layout
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.environment import Environment
from jaxwm.envs.goals import GoalSteps
from jaxwm.reporting.metrics import read_metrics
from tests.helpers import QUIET, assert_same_run, stopping_at, stored_replay

pytestmark = pytest.mark.usefixtures("without_pages")

SLIDER = QUIET | {"env.name": "tests.toys:Slider", "env.repeatable": True}


def slider(name="Slider", **options):
    return Environment(EnvConfig(f"tests.toys:{name}", options=options))


def extend(replay, stream, lengths):
    """A row achieves its number and 1000 times its stream, and observes its episode's last."""
    for length in lengths:
        achieved = 1000 * stream + replay.written[stream] + np.arange(length, dtype=np.float32)
        rows = blank(replay.layout, length)
        rows.observation["achieved_goal"][:, 0] = achieved
        rows.observation["observation"][:] = achieved[-1]
        rows.observation["desired_goal"][:] = -1
        rows.is_first[0], rows.reward[1:] = True, -1
        replay.extend(stream, rows)


@given(
    st.lists(st.tuples(st.integers(0, 1), st.lists(st.integers(2, 9), max_size=4)), max_size=5),
    st.sampled_from([("steps", 2, -1), ("windows", 4, 1)]),
)
def test_a_goal_is_one_that_the_episode_went_on_to_reach(events, form):
    env, (kind, length, step) = slider(), form
    sources = Sources(replay := Replay(layout(env.spec()), 40, 2), judge=env.judge_goals)
    draw = Draw(kind, 3000, length, hindsight=0.8, goal_from=step)
    for stream, lengths in [(0, [6]), *events]:
        extend(replay, stream, lengths)
        batch = sources.draw(draw, [np.random.default_rng(0)]).map(lambda x: x[0])
        achieved, goal, last = (x[..., 0] for _, x in sorted(batch.observation.items()))
        is_new = goal[:, 0] >= 0
        assert is_new.mean() == pytest.approx(0.8, abs=0.04) and (goal == goal[:, :1]).all()
        pairs = set(zip(achieved[is_new, step], goal[is_new, 0], strict=True))
        spans = set(zip(achieved[:, step], last[:, step], strict=True))
        possible = {(now, then) for now, end in spans for then in np.arange(now, end + 1)}
        assert pairs <= possible and len(pairs) > 0.9 * len(possible)
        np.testing.assert_equal(batch.reward, -1.0 * (achieved != goal) * ~batch.is_first)


@pytest.mark.parametrize(("kind", "length", "step"), [("steps", 2, -1), ("windows", 3, 1)])
@pytest.mark.parametrize(("every", "share"), [(1, 1), (4, 0.81), (20, 0.4), (1000, 0)])
def test_a_batch_favours_the_episodes_that_moved(every, share, kind, length, step):
    """They get three quarters and their share of the last, or at most eight times their share."""
    env = slider()
    sources = Sources(replay := Replay(layout(env.spec()), 2000, 1), judge=env.judge_goals)
    for episode in range(1, 201):
        rows, moves = blank(replay.layout, 10), episode % every == 0
        rows.observation["achieved_goal"][:, 0] = np.linspace(50, 52 if moves else 50.5, 10)
        rows.observation["observation"][:] = moves
        rows.observation["desired_goal"][:] = 40
        rows.is_first[0], rows.reward[1:] = True, -1
        replay.extend(0, rows)
    draw = Draw(kind, 2000, length, hindsight=0.8, goal_from=step)
    batch = sources.draw(draw, [np.random.default_rng(0)])
    assert batch.observation["observation"][0, :, step].mean() == pytest.approx(share, abs=0.04)


def test_goals_may_be_frames():
    env = slider("PicturedSlider")
    sources = Sources(replay := Replay(layout(env.spec()), 80, 1), judge=env.judge_goals)
    for moves in False, True:
        rows = blank(replay.layout, 40)
        rows.observation["desired_goal"][:] = 255
        rows.observation["achieved_goal"][20:] = 100 * moves
        rows.observation["observation"][:] = moves
        rows.is_first[0], rows.reward[1:] = True, -1
        replay.extend(0, rows)
    batch = sources.draw(Draw("steps", 200, hindsight=0.8), [np.random.default_rng(0)])
    assert batch.observation["observation"].mean() == pytest.approx(7 / 8, abs=0.05)


@pytest.mark.parametrize("takes_batches", [True, False])
@pytest.mark.parametrize(
    ("name", "ends_at_goal", "expected"),
    [
        ("EndingSlider", True, [False, True, True, True, False]),
        ("EndingSlider", False, [True, True, True, False, False]),
        ("Slider", True, [False, True, True, False, False]),
    ],
)
def test_an_ending_follows_its_goal(name, ends_at_goal, expected, takes_batches):
    """A success for another goal or the same, a crash, a new success, and a plain step."""
    own, new = np.array([[1, 1, 5, 5, 5], [2, 1, 2, 1, 2]], np.float32)[..., None]
    steps = GoalSteps(np.ones_like(own), own, new, np.arange(5) < 3)
    env = slider(name, ends_at_goal=ends_at_goal, takes_batches=takes_batches)
    verdicts = env.judge_goals(steps)
    assert verdicts.own_reward.tolist() == [0, 0, -1, -1, -1]
    assert verdicts.reward.tolist() == [-1, 0, -1, 0, -1]
    assert verdicts.is_terminal.tolist() == expected


@pytest.mark.parametrize("preset", ["sac", pytest.param("tdmpc2", marks=pytest.mark.slow)])
def test_it_resumes_exactly_with_workers_and_a_replay_on_the_devices(preset, tmp_path):
    changes = {"env.count": 2, "env.workers": False, "replay.capacity": 60}
    config = jaxwm.load_config(f"{preset}:debug", SLIDER | changes)
    unbroken = jaxwm.train(config, tmp_path / "unbroken")
    other = config.override({"env.workers": True, "replay.on_device": True})
    with stopping_at(90), pytest.raises(jaxwm.Interrupted):
        jaxwm.train(other, tmp_path / "resumed")
    assert_same_run(jaxwm.train(other, tmp_path / "resumed"), unbroken)
    for rows in stored_replay(unbroken):
        assert set(np.abs(rows.observation["desired_goal"][:, 0])) <= {1, 1.5}


@pytest.mark.parametrize("preset", ["sac", "dqn"])
def test_an_agent_learns_to_hold_a_goal(preset, tmp_path):
    changes = {
        "env.options.is_discrete": preset == "dqn",
        "steps": 2000,
        "eval_every": 2000,
        "log_every": 2000,
        "checkpoint_every": 2000,
        "evaluation.episodes": 20,
        "replay.capacity": 3000,
        "schedule.random_steps": 500,
        "schedule.every": 20,
        "schedule.updates": 20,
        "schedule.batch_size": 64,
        "agent.discount": 0.7,
        "agent.critic.hidden": (64, 64),
        "agent.critic.target_rate": 0.1,
        "agent.critic.optimiser.learning_rate": 3e-3,
    }
    if preset == "sac":
        rates = {f"agent.{x}.optimiser.learning_rate": 3e-3 for x in ("actor", "entropy")}
        changes |= rates | {"agent.actor.hidden": (64, 64)}
    folder = jaxwm.train(jaxwm.load_config(f"{preset}:debug", SLIDER | changes), tmp_path)
    assert read_metrics(folder)[-1]["eval/final_success"] >= 0.9


@pytest.mark.parametrize(
    ("preset", "changes", "message"),
    [
        ("sac", {"env.options.action_cost": 0.5}, "follow from the two goals alone"),
        ("sac", {"env.action_repeat": 2, "replay.hindsight": 0.5}, "no action repeat"),
        ("planet", {"replay.hindsight": 0.5}, "does not relabel"),
    ],
)
def test_what_cannot_be_relabelled_is_refused(preset, changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        jaxwm.train(jaxwm.load_config(f"{preset}:debug", SLIDER | changes), tmp_path)
