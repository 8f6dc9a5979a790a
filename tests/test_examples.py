import os
import re

import pytest

import jaxwm
from jaxwm import UserError
from jaxwm.reporting.metrics import read_metrics
from tests.helpers import Q_AGENT, QUIET, ROOT, run_command, small


def test_the_examples_stay_short():
    lengths = [len(path.read_text().splitlines()) for path in ROOT.glob("examples/*.py")]
    assert len(lengths) == 5 and max(lengths) < 100
    assert len((ROOT / "examples/jax_env.py").read_text().splitlines()) < 60


def test_the_custom_agent_learns_a_bandit(tmp_path):
    changes = {"steps": 600, "eval_every": 600, "checkpoint_every": 600, "replay__capacity": 999}
    config = small(**changes, schedule__updates=16, schedule__batch_size=32, agent__discount=0)
    assert read_metrics(jaxwm.train(config, tmp_path))[-1]["eval/return"] >= 9
    # A new process in the same folder finds the agent's class again.
    alone = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    assert "mean_return" in run_command("evaluate", tmp_path, env=alone).stdout


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"env.name": "gym/Pendulum-v1"}, "discrete"), ({"env.observation": "pixels"}, "'image'")],
)
def test_what_it_cannot_support_is_refused_at_the_start(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        jaxwm.train(jaxwm.load_config(Q_AGENT, changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_custom_environment_trains_and_each_key_is_listed(tmp_path, capsys):
    changes = QUIET | {"env.name": "examples.custom_env:make", "steps": 240}
    rows = read_metrics(jaxwm.train(jaxwm.load_config("planet:debug", changes), tmp_path))
    assert any("loss/continuation" in row for row in rows)
    output = capsys.readouterr().out
    assert "'camera': (16, 16, 3) -> image" in output
    assert "'sensors/goal': () -> one-hot vector (4,)" in output
    assert "2 continuous, from [-0.1] to [0.1]" in output


@pytest.mark.slow
def test_the_variant_keeps_the_contract_and_uses_only_public_names():
    path = ROOT / "examples/planet_variant.py"
    imported = re.findall(r"^(?:from|import) (jaxwm\S*)", path.read_text(), re.MULTILINE)
    assert set(imported) == {"jaxwm", "jaxwm.configs", "jaxwm.extend"}
    config = jaxwm.load_config(f"{path}:debug", {"steps": 240, "report.episodes": 0})
    assert config.agent.model.belief == 16, "the preset's settings have come along"
    jaxwm.testing.check_agent(config)
