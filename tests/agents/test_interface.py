"""The `report` hook, and agents that were written for release 0.1.0."""

import dataclasses
import types

import jax.numpy as jnp
import numpy as np
import pytest

import jaxwm
from jaxwm.agents.base import Prediction
from jaxwm.agents.report import Histograms, Traces, Video
from jaxwm.reporting.metrics import read_metrics
from tests.helpers import small


class Still:
    """The five methods that release 0.1.0 required."""

    def init(self, key):
        return {"weight": jnp.zeros(())}

    def policy(self, state):
        return state

    def initial_carry(self, count):
        return ()

    def act(self, policy, carry, observation, key, explore):
        return (
            jnp.tile(jnp.array([1.0, 0]), (len(key), 1)),
            carry,
            {"own_reward": jnp.ones(len(key))},
        )

    def update(self, state, batch, key):
        return state, {}


class Predicts(Still):
    def report(self, state, carry, rows, known):
        return carry, Prediction(rows.observation, rows.reward)


class Illustrates(Still):
    def illustrate(self, state, rows, known, key):
        return {"0 black": jnp.zeros((*known.shape, 8, 8, 3), jnp.uint8)}

    def samples(self, state, batch, key):
        return {"reward": batch.reward}


class Assesses(Still):
    def assess(self, state, batch):
        return {"rows": batch.reward.shape[1]}


class Reports(Still):
    scores_episodes = True

    def report(self, state, evaluation):
        reward = evaluation.shown[0].reward
        return {
            "episodes": len(evaluation.scored),
            "broken": lambda: 1 / 0,
            "../black": lambda: Video([[np.zeros((2, 8, 8, 3), np.uint8)]]),
            "traces": lambda: Traces({"reward": (reward, reward)}),
            "histograms": lambda: Histograms({"reward": reward}),
        }


def trained(kind, inherits, folder, **changes):
    """The last evaluation's row and picture files."""
    agent = types.new_class("Own", (kind, jaxwm.Agent))() if inherits else kind()

    @dataclasses.dataclass(frozen=True)
    class OwnConfig(jaxwm.AgentConfig):
        def build(self, spec):
            return agent

    config = dataclasses.replace(small(report__tensorboard=False, **changes), agent=OwnConfig())
    run = jaxwm.train(config, folder)
    return read_metrics(run)[-1], {path.name for path in run.glob("videos/*120/*")}


@pytest.mark.usefixtures("without_pages")
@pytest.mark.parametrize("inherits", [False, True])
@pytest.mark.parametrize(
    ("kind", "rows", "pictures"),
    [
        (Still, None, set()),
        (Assesses, 2, set()),
        (Predicts, None, {"open_loop_values.png"}),
        (
            Illustrates,
            None,
            {"validation.mp4", "validation.png", "batch.mp4", "batch.png", "histograms.png"},
        ),
    ],
)
def test_the_earlier_hooks_still_give_their_pictures_and_metrics(
    kind, rows, pictures, inherits, tmp_path, capsys
):
    row, files = trained(kind, inherits, tmp_path, eval_every=120)
    assert files == pictures and row.get("eval/rows") == rows
    assert row["eval/own_return"] == row["eval/length"]
    assert "failed" not in capsys.readouterr().err


@pytest.mark.parametrize("inherits", [False, True])
def test_a_report_gives_metrics_and_pictures_of_any_name(inherits, tmp_path, capsys):
    row, files = trained(Reports, inherits, tmp_path, report__episodes=1, report__keep=1)
    assert row["eval/episodes"] == 2
    assert files == {"agent-___black.mp4", "agent-traces.png", "histograms.png"}
    assert "The picture 'broken' failed: ZeroDivisionError" in capsys.readouterr().err
    assert (tmp_path / "report.html").read_text().count("data:video/mp4") == 1
    assert [path.name for path in (tmp_path / "videos").iterdir()] == ["0000000120"]
