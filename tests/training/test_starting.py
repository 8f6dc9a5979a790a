"""What a new run checks first, and what it may start from."""

import re

import numpy as np
import pytest

import jaxwm
from jaxwm import UserError, machine
from jaxwm.data import rows
from jaxwm.evaluation import evaluate
from jaxwm.reporting.metrics import read_metrics
from jaxwm.runs.weights import read_weights
from jaxwm.training import memory
from jaxwm.training.forecast import Pace
from tests.helpers import FIXTURES, QUIET, make_spec, small, stored_replay

pytestmark = pytest.mark.usefixtures("without_pages")

GIB = 2**30


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": GIB}),
        ("0::/", {"memory.max": GIB}),
        ("3:cpu:/other\n4:memory:/job", {"memory/job/memory.limit_in_bytes": GIB}),
    ],
)
def test_the_tightest_cgroup_limit_counts(tmp_path, membership, limits):
    files = {f"sys/fs/cgroup/{name}": value for name, value in limits.items()}
    for name, content in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert machine.memory_limit(tmp_path) == GIB


def test_a_replay_that_cannot_fit_is_refused_with_its_size(monkeypatch):
    monkeypatch.setattr(machine, "memory_limit", lambda: 8 * GIB)
    per_row = rows.row_bytes(rows.layout(make_spec((256, 256, 3))))
    with pytest.raises(UserError, match=r"183\.1 GiB.*8\.0 GiB.*replay.capacity to at most 38226"):
        memory.require_room(10**6, per_row)
    memory.require_room(38226, per_row)


def test_asking_for_an_accelerator_fails_on_a_cpu(tmp_path):
    with pytest.raises(UserError, match="only a CPU"):
        jaxwm.train(jaxwm.load_config("planet:accelerator"), tmp_path)


def warm(folder, source, **changes):
    """The weights of a run that ends before its first update."""
    config = read_weights(FIXTURES / "format-1/run").config
    start = {"seed": 5, "steps": 1, "evaluation.max_steps": 1, "warm_start.path": source}
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    return read_weights(jaxwm.train(config.override(QUIET | start | changes), folder)).arrays


def test_a_warm_start_takes_the_chosen_components_and_says_so(tmp_path, capsys):
    source = read_weights(FIXTURES / "format-1/run")
    arrays = warm(tmp_path, source.path, warm_start__components="encoder,rssm")
    kernels = [name for name in arrays if name.endswith("kernel")]
    taken = [name for name in kernels if np.array_equal(arrays[name], source.arrays[name])]
    assert taken == [name for name in kernels if name.startswith(("params/enc", "params/rssm"))]
    output = capsys.readouterr().out
    assert re.search(r"Loaded: normalisers/state .*params/encoder \(", output)
    assert "params/reward, the optimiser" in output


@pytest.mark.parametrize(
    ("source", "changes", "message"),
    [
        ("run", {"warm_start__components": "encodr"}, "did you mean 'encoder'"),
        ("export", {"warm_start__components": "decoder"}, "unknown component"),
        ("run", {"agent__model__min_std": 0.5}, "would act differently: agent.model.min_std"),
        ("run", {"agent__model__belief": 5}, "agent.model.belief is 4 there and 5 here"),
        ("run", {"agent__model__head": (5,)}, "has shape"),
        ("nowhere", {}, "neither a run folder nor an export"),
    ],
)
def test_a_warm_start_that_does_not_fit_is_refused(tmp_path, source, changes, message):
    with pytest.raises(UserError, match=message):
        warm(tmp_path / "run", FIXTURES / "format-1" / source, **changes)
    assert not (tmp_path / "run").exists()


def test_recorded_episodes_start_a_new_runs_replay(tmp_path):
    source, data = jaxwm.train(small(steps=20), tmp_path / "source"), tmp_path / "data"
    result = evaluate.score(evaluate.Request(source, episodes=3, record=data))
    (held,) = stored_replay(jaxwm.train(small(steps=5, dataset__path=data), tmp_path / "run"))
    assert len(held.reward) == 33 + 6 and held.reward[:33].sum() == sum(result["returns"])
    for changes, message in (
        ({"env__options": {"length": 4}}, "recorded with no env.options.length"),
        ({"env__action_repeat": 2}, "recorded with action repeat 1"),
        ({"env__name": "gym/CartPole-v1"}, "does not fit the environment"),
        ({"replay__capacity": 20}, "replay.capacity of at least 33"),
    ):
        with pytest.raises(UserError, match=message):
            jaxwm.train(small(dataset__path=data, **changes), tmp_path / "refused")
    assert not (tmp_path / "refused").exists()


def test_planet_trains_on_a_dataset_alone(tmp_path):
    stored = FIXTURES / "format-1"
    changes = QUIET | {"steps": 0, "updates": 3, "dataset.path": stored / "run"}
    rows = read_metrics(
        jaxwm.train(read_weights(stored / "run").config.override(changes), tmp_path)
    )
    assert (rows[-1]["env_steps"], rows[-1]["updates"]) == (0, 3) and "loss/total" in rows[0]


def test_the_forecast_prices_an_evaluations_decisions_apart():
    schedule = {"steps": 1000, "eval_every": 500, "schedule.random_steps": 200}
    counts = {
        "env.count": 4,
        "env.action_repeat": 2,
        "evaluation.episodes": 6,
        "evaluation.envs": 3,
    }
    config = jaxwm.load_config("sac", schedule | counts)
    pace = Pace(update=0, jobs=7, act=10, act_in_evaluation=1, env=0.5)
    # 100 ticks act and 125 simulate. Two evaluations take two turns of 50 decisions.
    assert pace.total(config, 100) == 7 + 100 * 10 + 125 * 0.5 + 200 * 1.5


def test_a_given_dataset_is_read_in_place_of_the_one_that_a_config_would_collect(tmp_path):
    config = jaxwm.load_config("sac:debug").preset({"dataset.collect": "random"})
    with pytest.raises(UserError, match="mine"):
        jaxwm.train(config.override({"dataset.path": tmp_path / "mine"}), tmp_path / "run")
