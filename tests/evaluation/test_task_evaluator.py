"""Meta-RL through the real loop: collecting tasks, learning, and adapting to a context."""

import json
from unittest import mock

import numpy as np
import pytest

import jaxwm
from jaxwm import UserError
from jaxwm.data.dataset import Dataset
from jaxwm.envs.pool import Pool
from jaxwm.evaluation import evaluate
from jaxwm.evaluation.evaluator import Evaluator
from jaxwm.inference import exporting
from jaxwm.main import main
from jaxwm.parallel.devices import Devices
from jaxwm.parallel.lockstep import Lockstep
from jaxwm.reporting.metrics import read_metrics
from jaxwm.runs.checkpoints import Checkpoints
from jaxwm.runs.weights import read_weights
from jaxwm.training import dataset_maker
from jaxwm.training.run import Run
from tests.helpers import QUIET, flags
from tests.toys import Sides

pytestmark = pytest.mark.usefixtures("without_pages")

SIDES = {"env.name": "tests.toys:Sides", "env.workers": False}
RATES = {f"agent.{part}.optimiser.learning_rate": 1e-2 for part in ("actor", "critic")}
RATES["agent.encoder.optimiser.learning_rate"] = 3e-3
LEARNING = {
    **SIDES,
    **QUIET,
    "updates": 400,
    "eval_every": 400,
    "checkpoint_every": 400,
    "schedule.batch_size": 8,
    "agent.tasks": 6,
    "agent.discount": 0.3,
    "agent.critic.hidden": (32,),
    "agent.encoder.hidden": 16,
}

# Exploring as if in the wrong task earns nothing in either, so a context needs many episodes.
CLASSIFIER = {
    "agent.encoder.objective": "classifier",
    "agent.encoder.classes": 2,
    "agent.encoder.episodes": 8,
}


def config(**changes):
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    return jaxwm.load_config("offline_meta:debug", LEARNING | changes).preset(RATES)


@pytest.fixture(scope="module")
def collected(tmp_path_factory):
    """A dataset from the command line, and the sizes of the groups that shared its calls."""
    folder, sizes, make = tmp_path_factory.mktemp("tasks"), set(), Lockstep._make
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Lockstep, "_make", lambda self, x: (sizes.add(len(x)), make(self, x))[1])
        options = ["--quality=replay", "--tasks=6", "--held-out=4", f"--workdir={folder / 'runs'}"]
        command = ["dataset", "collect", str(folder / "data"), "--config=sac:debug", *options]
        assert not main([*command, *flags(SIDES)])
    return folder / "data", sizes


@pytest.fixture(scope="module")
def trained(collected, tmp_path_factory):
    own = config(dataset__path=collected[0], agent__entropy__temperature=0.05, **CLASSIFIER)
    return jaxwm.train(own, tmp_path_factory.mktemp("run"))


def test_all_tasks_train_in_shared_calls_and_are_stored_at_full_precision(collected):
    path, sizes = collected
    dataset = Dataset(path)
    assert sizes == {6} and dataset.held_out == 4
    assert [task.vector for task in dataset.tasks] == [(1 + 1e-9,), (-1 - 1e-9,)] * 3
    spec = read_weights(path / "policies/task-003").spec
    logs = list(dataset.blocks(spec, by_task=True))
    for sign, log in zip((1, -1) * 3, logs, strict=True):
        assert (~log.is_first).sum() == 100 and np.abs(log.action[:25]).max() > 0.7
        np.testing.assert_allclose(log.reward, sign * (log.action[:, 0] + ~log.is_first), atol=1e-6)
    assert not np.array_equal(logs[0].action, logs[2].action)
    np.testing.assert_equal(
        next(Dataset(path / "task-002.npz").blocks(spec)).action, logs[2].action
    )


@pytest.mark.slow
def test_a_medium_dataset_holds_the_policies_that_made_it(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset_maker, "_medium", lambda run, _: Checkpoints(run).all()[-1])
    options = ["--quality=medium-replay", "--tasks=2", f"--workdir={tmp_path / 'runs'}"]
    command = ["dataset", "collect", str(tmp_path / "data"), "--config=sac:debug", *options]
    assert not main([*command, *flags(SIDES)])
    last, *_, first = Checkpoints(tmp_path / "runs/task-001").all()
    assert read_weights(tmp_path / "data/policies/task-001").step == first.step < last.step


def test_it_follows_every_kind_of_context_and_a_wrong_one_misleads_it(trained):
    """Four is the most, and a policy that is blind to the task scores zero."""
    contexts = {"evaluation.contexts": "policy,offline,random,mismatched"}
    result = evaluate.score(evaluate.Request(trained, contexts))
    for split in ("held_out", "training"):
        assert min(result[f"{split}_{x}_return"] for x in ("offline", "policy", "random")) > 3
        assert result[f"{split}_mismatched_return"] < -3
    assert result["mean_return"] == result["held_out_policy_return"] and len(result["returns"]) == 8
    assert read_metrics(trained)[-1]["eval/return"] == result["held_out_offline_return"]
    split = json.loads((trained / "tasks.json").read_text())
    assert list(split["held_out"]) == [f"task-00{n}" for n in (2, 3, 4, 5)]


def test_a_loaded_policy_adapts_to_steps_in_the_environments_units(trained, tmp_path):
    exporting.export(trained, tmp_path / "export")
    loaded, env = jaxwm.load_policy(tmp_path / "export"), Sides()

    def episode(state, **options):
        (observation, _), steps = env.reset(), []
        for _ in range(4):
            action, state = loaded.act(observation, state, **options)
            following, reward, terminated, *_ = env.step(action)
            steps.append((observation, action, reward, following, terminated))
            observation = following
        return steps

    for sign in (1, -1):
        env.set_task([sign])
        starts = map(loaded.initial_state, range(8))
        context = [step for start in starts for step in episode(start, stochastic=True)]
        assert all(sign * step[1] > 1.5 for step in episode(loaded.initial_state(0, context[:31])))
    now, action, reward, then, _ = context[0]
    for message, step in {
        "step 1 of the context: expected": (now, action, reward),
        "the action has 2 entries": (now, [0, 0], reward, then, False),
        "the action is not finite": (now, [np.nan], reward, then, False),
        "reward: expected": (now, action, None, then, False),
        "observation 'state'": (now, action, reward, [1, 2], False),
    }.items():
        with pytest.raises(UserError, match=message):
            loaded.initial_state(0, [context[0], step])
    with pytest.raises(UserError, match="context is empty"):
        loaded.initial_state(0, [])
    more = {"dataset.held_out_tasks": 5}
    with pytest.raises(UserError, match="task-001 would count as held out"):
        evaluate.score(evaluate.Request(tmp_path / "export", more))


def test_a_policy_of_one_task_takes_no_context(collected):
    with pytest.raises(UserError, match="takes no context"):
        jaxwm.load_policy(collected[0] / "policies/task-000").initial_state(0, [])


@pytest.mark.parametrize(
    "changes",
    [
        {"agent__learner": "brac", "agent__encoder__objective": "metric"},
        {
            "agent__learner": "cql",
            "agent__cql__samples": 2,
            "agent__encoder__kind": "deterministic",
            "agent__cql__weight": 0.1,
            "agent__encoder__schedule": "repeated",
        },
        {"agent__learner": "iql", "agent__encoder__objective": "classifier"},
        {
            "agent__learner": "dqn",
            "agent__encoder__kind": "recurrent",
            "env__options": {"discrete": True},
        },
    ],
    ids=lambda changes: changes["agent__learner"],
)
@pytest.mark.slow
@pytest.mark.full
def test_other_learners_and_encoders_adapt_too(tmp_path, changes):
    data = {
        "dataset__collect": "random",
        "dataset__episodes": 40,
        "evaluation__contexts": "offline",
    }
    assert read_metrics(jaxwm.train(config(**data, **changes), tmp_path))[-1]["eval/return"] > 2.5


@pytest.mark.slow
def test_a_pretrained_encoder_is_loaded_or_trained_first_and_then_frozen(
    collected, trained, tmp_path
):
    own = {"dataset__path": collected[0], "updates": 2, "agent__encoder__schedule": "pretrained"}
    own |= CLASSIFIER
    warm = jaxwm.train(config(**own, warm_start__parts={"encoder": str(trained)}), tmp_path / "a")
    ours, theirs = read_weights(warm).arrays, read_weights(trained).arrays
    for name in filter(lambda name: name.startswith(("params/encoder", "params/critic")), ours):
        assert np.array_equal(ours[name], theirs[name]) == ("encoder" in name)
    cold = read_weights(jaxwm.train(config(**own, agent__encoder__pretraining=7), tmp_path / "b"))
    assert cold.arrays["optimisers/encoder/1/count"] == 7


def test_contexts_of_policies_need_policies(collected, trained, tmp_path):
    changes = {"dataset.path": collected[0] / "task-*.npz", "dataset.held_out_tasks": 4}
    changes["evaluation.contexts"] = "policy"
    with pytest.raises(UserError, match=r"evaluation\.policies"):
        evaluate.score(evaluate.Request(trained, changes))
    named = changes | {"evaluation.policies": f"{collected[0]}/policies/task-*"}
    assert evaluate.score(evaluate.Request(trained, named))["mean_return"] > 3


def test_the_forecast_counts_every_episode_that_an_evaluation_plays(trained):
    contexts = {"evaluation.contexts": "offline,random,mismatched"}
    start = Evaluator._start
    with mock.patch.object(Evaluator, "_start", autospec=True, side_effect=start) as starts:
        evaluate.score(evaluate.Request(trained, contexts, episodes=1))
    own = read_weights(trained).config.override(contexts)
    with Pool(own.env) as pool:
        run = Run(own, pool, Devices(), own.dataset.path)
    assert run.tasks.episodes_played(run.agent) == starts.call_count > 18


@pytest.mark.slow
@pytest.mark.full
def test_doctor_takes_a_config_that_collects_tasks(capsys):
    assert not main(["doctor", "--config=offline_meta:debug"])
    assert "offline, evaluation" in capsys.readouterr().out
