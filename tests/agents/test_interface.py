"""What an agent must have, and its `report` hook."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import jaxwm
from jaxwm.agents.base import Histograms, Traces, Video
from jaxwm.reporting.metrics import read_metrics
from tests.helpers import small


class Still(jaxwm.Agent):
    def init(self, key):
        return {"weight": jnp.zeros(())}

    def act(self, policy, carry, observation, key, explore):
        return (
            jnp.tile(jnp.array([1.0, 0]), (len(key), 1)),
            carry,
            {"own_reward": jnp.ones(len(key))},
        )

    def update(self, state, batch, key):
        return state, {}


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


def trained(agent, folder, **changes):
    """The last evaluation's row and picture files."""

    @dataclasses.dataclass(frozen=True)
    class OwnConfig(jaxwm.AgentConfig):
        def build(self, spec):
            return agent

    config = dataclasses.replace(small(report__tensorboard=False, **changes), agent=OwnConfig())
    run = jaxwm.train(config, folder)
    return read_metrics(run)[-1], {path.name for path in run.glob("videos/*120/*")}


@pytest.mark.parametrize(
    ("agent", "cause"),
    [
        (object(), "gave a object, which must inherit jaxwm.Agent"),
        (type("Idle", (Still,), {"act": jaxwm.Agent.act})(), "Idle has no method act"),
        (type("Old", (Still,), {"report": lambda *_: {}})(), r"take \(state, evaluation\)"),
    ],
)
def test_what_is_no_whole_agent_is_refused(agent, cause, tmp_path):
    with pytest.raises(jaxwm.UserError, match=cause):
        trained(agent, tmp_path)


@pytest.mark.usefixtures("without_pages")
def test_a_helper_may_have_any_name(tmp_path):
    helpers = dict.fromkeys(("assess", "illustrate", "samples"), lambda self: 1 / 0)
    row, files = trained(type("Own", (Still,), helpers)(), tmp_path)
    assert row["eval/own_return"] == row["eval/length"] and not files


def test_a_report_gives_metrics_and_pictures_of_any_name(tmp_path, capsys):
    row, files = trained(Reports(), tmp_path, report__episodes=1, report__keep=1)
    assert row["eval/episodes"] == 2
    assert files == {"agent-___black.mp4", "agent-traces.png", "histograms.png"}
    assert "The picture 'broken' failed: ZeroDivisionError" in capsys.readouterr().err
    assert (tmp_path / "report.html").read_text().count("data:video/mp4") == 1
    assert [path.name for path in (tmp_path / "videos").iterdir()] == ["0000000120"]
