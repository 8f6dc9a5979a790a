"""Each diagnosis appears where it should, and a healthy run has none."""

import dataclasses
import html

import jax.numpy as jnp
import numpy as np
import pytest

import jaxwm
from jaxwm.agents.base import Outcome, Predictor
from jaxwm.evaluation import diagnoses
from jaxwm.evaluation.diagnoses import Evidence, diagnose
from tests import helpers
from tests.helpers import QUIET, ROOT, make_spec, random_rows

HEALTHY = Evidence(
    returns=[44, 46, 45],
    random_returns=[10, 20, 15],
    longest_episode=50,
    at_bounds=np.array([[0.4, 0, 0], [0.6, 1, 0]]),
    reward_range=(0, 1),
    terminates=True,
    value=99,
    model_error=0.3,
)
STUCK = {"returns": [11, 19, 16]}
RANDOM, CONSTANT = "No better than random", "Rewards that never vary"
PINNED, VALUES = "Actions pinned at a bound", "Values that no return could reach"
MODEL = 'A model no better than "nothing changes"'


@pytest.mark.parametrize(
    ("changes", "titles"),
    [
        ({}, []),
        ({"random_returns": None, "value": None, "model_error": None, "at_bounds": None}, []),
        (STUCK | {"at_bounds": None}, [RANDOM]),
        (STUCK, [PINNED, RANDOM]),
        ({"at_bounds": np.array([[1, 0, 0], [0, 1, 0]])}, [PINNED]),
        ({"value": 301}, [VALUES]),
        ({"value": -201}, [VALUES]),
        (STUCK | {"at_bounds": None, "model_error": 1.1}, [MODEL, RANDOM]),
        ({"model_error": 1.1, "random_returns": None}, [MODEL]),
        # Dreamer balances a pole with this error, and the point robot always drives north.
        ({"model_error": 15.8}, []),
        ({"at_bounds": np.array([[0, 0], [0.3, 1]])}, []),
        (STUCK | {"at_bounds": None, "reward_range": (0, 0)}, [CONSTANT, RANDOM]),
        # Staying up pays, as on a cart and pole.
        (STUCK | {"at_bounds": None, "reward_range": (1, 1)}, [RANDOM]),
        ({"reward_range": (1, 1), "terminates": False, "random_returns": None}, [CONSTANT]),
    ],
)
def test_each_diagnosis_has_its_cause_and_a_section_in_the_manual(changes, titles):
    found = diagnose(dataclasses.replace(HEALTHY, **changes), jaxwm.load_config("sac:cpu"))
    assert [diagnosis.title for diagnosis in found] == titles
    manual = (ROOT / "docs/it-does-not-learn.md").read_text()
    assert all(f"## {title}\n" in manual for title in titles)


class Drift(Predictor):
    """Expects the state to move by a share of the action."""

    def __init__(self, share):
        self.share = share

    def weights(self, state):
        return ()

    def observe(self, weights, observation, latent, action, key):
        return observation["state"]

    def step(self, weights, latent, action, key):
        return Outcome(latent + self.share * action, None, None)

    def features(self, latent):
        return latent

    def decode(self, weights, latent):
        return {"state": latent}


@pytest.mark.parametrize(("share", "expected"), [(1, 0), (0.5, 0.25), (0, 1), (-1, 4)])
def test_the_models_error_is_relative_to_that_of_no_change(share, expected):
    spec = make_spec((2,))
    rows = random_rows(spec, 16, diagnoses.CONTEXT + diagnoses.HORIZON)
    # A new episode starts far away, and must not count.
    jumps = 50 * rows.is_first[..., None]
    rows = rows._replace(observation={"state": 300 + np.cumsum(rows.action + jumps, 1)})
    error = diagnoses.relative_model_error(Drift(share), spec, (), rows.map(jnp.asarray))
    assert error == pytest.approx(expected, abs=1e-3)


def test_a_run_that_cannot_learn_says_so_on_its_page_and_in_its_last_lines(tmp_path, capsys):
    config = helpers.small(report__diagnose=True, evaluation__episodes=10, agent__learning_rate=0)
    run = jaxwm.train(config.override(QUIET | {"env.name": "tests.toys:DiscreteCounter"}), tmp_path)
    constant, random = capsys.readouterr().err.splitlines()[-2:]
    assert f"{CONSTANT}: every step has paid 1." in constant
    assert "returns 10 and random actions 10. Raise steps, or change agent.learning_rate" in random
    page = html.unescape((run / "report.html").read_text())
    assert all(f"<b>{title}</b>" in page for title in (CONSTANT, RANDOM))
    assert "Random actions return 10.0" in page and "Length of evaluation episodes" in page


def test_diagnosing_changes_nothing_that_is_learned_and_resumes(tmp_path, without_pages):
    config = helpers.small(report__diagnose=True).override(QUIET)
    whole = jaxwm.train(config, tmp_path / "whole")
    jaxwm.train(config, tmp_path / "resumed", lambda row: "eval/return" in row)
    helpers.assert_same_run(jaxwm.train(config, tmp_path / "resumed"), whole)
    plain = jaxwm.train(helpers.small().override(QUIET), tmp_path / "plain")
    np.testing.assert_equal(helpers.outcome(plain)["arrays"], helpers.outcome(whole)["arrays"])


def test_an_offline_run_plays_no_random_actions_on_what_may_be_hardware(tmp_path, without_pages):
    source = jaxwm.train(helpers.small().override(QUIET), tmp_path / "source")
    offline = helpers.small().preset(
        {"steps": 0, "updates": 4, "dataset.path": source, "replay.capacity": 99}
    )
    offline = dataclasses.replace(offline, _chosen=frozenset()).preset({"report.diagnose": True})
    for repeatable in (False, True):
        config = offline.preset(QUIET | {"env.repeatable": repeatable})
        rows = jaxwm.read_metrics(jaxwm.train(config, tmp_path / str(repeatable)))
        assert ("eval/random_return" in rows[-1]) == repeatable
