"""What a release stored must open in every later one. docs/formats.md says how to add a version."""

import json
import shutil

import jax
import numpy as np
import pytest

import jaxwm
from jaxwm import UserError
from jaxwm.agents.parts.train_state import OptimiserConfig
from jaxwm.agents.planet.agent import PlaNetState
from jaxwm.data.dataset import Dataset
from jaxwm.files import FORMAT_VERSION
from jaxwm.reporting.metrics import read_metrics
from jaxwm.runs import weights
from jaxwm.runs.weights import read_weights
from tests.helpers import FIXTURES, QUIET, stored_replay


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path):
    return shutil.copytree(FIXTURES / f"format-{request.param}", tmp_path / "stored")


@pytest.mark.parametrize("kind", ["run", "export"])
def test_a_stored_policy_repeats_its_recorded_actions(stored, kind):
    policy, spec = jaxwm.load_policy(stored / kind), read_weights(stored / kind).spec
    rows = next(Dataset(stored / "dataset").blocks(spec))
    state = policy.initial_state(
        json.loads((stored / "result/result.json").read_text())["seeds"][0]
    )
    for observation, expected in zip(rows.observation["state"], rows.action[1:], strict=False):
        action, state = policy.act(observation, state)
        np.testing.assert_allclose(action, expected, atol=1e-4)


def test_a_stored_run_goes_on_with_all_its_replay_and_metrics(stored, capsys):
    run = stored / "run"
    config, (before,), metrics = read_weights(run).config, stored_replay(run), read_metrics(run)
    jaxwm.train(config.override(QUIET | {"steps": config.steps + 20, "env.allow_edits": True}), run)
    (after,), now = stored_replay(run), read_metrics(run)
    np.testing.assert_equal(after.map(lambda x: x[: len(before.reward)]), before)
    assert now[: len(metrics)] == metrics and now[-1]["updates"] > metrics[-1]["updates"]
    assert all(" went from " in line for line in capsys.readouterr().err.splitlines())


@pytest.mark.parametrize(
    ("file", "read"),
    [
        ("run/config.json", jaxwm.load_policy),
        ("export/policy.json", jaxwm.load_policy),
        ("dataset/dataset.json", Dataset),
    ],
)
def test_a_newer_format_is_refused(stored, file, read):
    path = stored / file
    path.write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(UserError, match=f"format version {FORMAT_VERSION + 1}.*upgrade jaxwm"):
        read(path.parent)


def test_every_array_of_a_second_optimiser_is_stored_and_an_old_checkpoint_still_fills_them():
    state, adam = PlaNetState.create(), OptimiserConfig()
    state = state.add_params(adam, rssm=np.ones(2)).add_params(adam, probe=np.ones(3))
    arrays = weights.named_arrays(state)
    assert len(arrays) == len(jax.tree.leaves(state))
    old = {name: x for name, x in arrays.items() if not name.startswith("optimisers/")}
    assert len(old) == len(arrays) - 1
    filled = weights.fill_arrays(state, weights.array_names(state), old, FIXTURES)
    np.testing.assert_equal(weights.named_arrays(filled), jax.device_get(arrays))
    with pytest.raises(UserError, match="two arrays would be stored as 'a/b'"):
        weights.named_arrays({"a/b": 1, "a": {"b": 2}})
