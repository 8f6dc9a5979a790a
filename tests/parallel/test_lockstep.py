"""Several seeds in shared calls. The contract test holds every agent to the same."""

import collections
from unittest import mock

import jax
import numpy as np
import pytest

import jaxwm
from jaxwm import machine
from jaxwm.agents.bc import BC
from jaxwm.backend.control_flow import branch
from jaxwm.main import main
from jaxwm.parallel.lockstep import Lockstep
from jaxwm.training.learner import _job_seed
from tests.helpers import (
    Q_AGENT,
    QUIET,
    SMALL,
    assert_close_runs,
    assert_same_run,
    flags,
    outcome,
    small,
    some_devices,
    spoiling,
    stopping_at,
    using_devices,
)

pytestmark = pytest.mark.usefixtures("without_pages")

CONFIG = small(env__workers=False).override(QUIET)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return [jaxwm.train(CONFIG.override({"seed": seed}), folder / f"{seed}") for seed in range(3)]


@pytest.fixture
def groups():
    """How many shared calls had each number of seeds."""
    counts, make = collections.Counter(), Lockstep._make

    def counting(lockstep, group):
        counts[len(group)] += 1
        return make(lockstep, group)

    with mock.patch.object(Lockstep, "_make", counting):
        yield counts


@pytest.mark.parametrize(
    ("count", "devices"),
    [(3, 1), (2, 4), *(pytest.param(*x, marks=pytest.mark.slow) for x in ((3, 2), (1, 1)))],
)
def test_every_call_is_shared_and_each_seed_matches_its_own_run(
    alone, groups, tmp_path, count, devices
):
    with using_devices(devices):
        folders = jaxwm.train_seeds(CONFIG, range(count), tmp_path)
    assert list(groups) == [count]
    for folder, expected in zip(folders, alone, strict=False):
        assert_close_runs(folder, expected)


@pytest.mark.parametrize(("count", "devices"), [(3, 1), (2, 4)])
@pytest.mark.slow
def test_copies_of_their_replays_on_the_devices_change_nothing(tmp_path, count, devices):
    with using_devices(devices):
        off, on = (
            jaxwm.train_seeds(CONFIG.override({"replay.on_device": x}), range(count), tmp_path / x)
            for x in ("false", "true")
        )
    for pair in zip(off, on, strict=True):
        assert_same_run(*pair)


def test_seeds_whose_datasets_differ_in_size_still_share_their_updates(tmp_path):
    changes = {"env.name": "gym/CartPole-v1", "env.time_limit": None, "dataset.episodes": 12}
    config = jaxwm.load_config("bc:debug", QUIET | changes)
    with mock.patch.object(BC, "update", autospec=True, side_effect=BC.update) as traced:
        folders = jaxwm.train_seeds(config, [0, 1], tmp_path)
    assert (
        len({outcome(x)["counters"]["learner"]["done"]["offline/validate"] for x in folders}) == 2
    )
    assert traced.call_count == 1


def test_each_device_holds_only_its_own_seeds():
    program = Lockstep(some_devices(2), 4).program("double", lambda x: 2 * x, quick=True)
    shards = program(np.arange(4)).addressable_shards
    assert [shard.data.tolist() for shard in shards] == [[0, 2], [4, 6]]


def test_stopping_and_resuming_together_is_exact(tmp_path):
    with stopping_at(150), pytest.raises(jaxwm.Interrupted):
        jaxwm.train_seeds(CONFIG, [0, 1], tmp_path / "stopped")
    folders = [jaxwm.train_seeds(CONFIG, [0, 1], tmp_path / x) for x in ("stopped", "unbroken")]
    for pair in zip(*folders, strict=True):
        assert_same_run(*pair)


def test_a_seed_that_is_ahead_waits_and_one_that_has_finished_sits_out(alone, groups, tmp_path):
    with stopping_at(60), pytest.raises(jaxwm.Interrupted):
        jaxwm.train(CONFIG, tmp_path / "seed0")
    jaxwm.train(CONFIG.override({"seed": 2}), tmp_path / "seed2")
    for folder, expected in zip(jaxwm.train_seeds(CONFIG, [0, 1, 2], tmp_path), alone, strict=True):
        assert_close_runs(folder, expected)
    assert set(groups) == {1, 2} and groups[2] > groups[1]


def test_a_seed_that_fails_leaves_the_others_to_finish(alone, tmp_path):
    (tmp_path / "seed1/other").mkdir(parents=True)
    with pytest.raises(jaxwm.UserError, match="seed1 holds something else"):
        jaxwm.train_seeds(CONFIG, [0, 1], tmp_path)
    assert_close_runs(tmp_path / "seed0", alone[0])


def test_one_seeds_bad_batches_are_skipped_by_it_alone(alone, tmp_path):
    with spoiling(lambda seed, number: seed == _job_seed(1, "online/update") and number == 5):
        folders = jaxwm.train_seeds(CONFIG, [0, 1], tmp_path)
    assert [outcome(x)["counters"]["learner"]["skipped"] for x in folders] == [0, 1]
    assert_close_runs(folders[0], alone[0])


def test_an_environment_that_draws_from_global_generators_keeps_them_to_itself(tmp_path):
    config = small(env__name="tests.toys:GlobalNoise", steps=40).override(QUIET)
    together = jaxwm.train_seeds(config, [1, 0], tmp_path / "together")[1]
    assert_close_runs(together, jaxwm.train(config, tmp_path / "alone"))


def test_the_memory_check_counts_every_seeds_replay(tmp_path):
    config, room = CONFIG.override({"replay.capacity": 20_000}), 10**6  # Rows of 24 bytes.
    with mock.patch.object(machine, "room", lambda: room):
        jaxwm.train(config, tmp_path / "one")
        with pytest.raises(jaxwm.UserError, match="4 times"):
            jaxwm.train_seeds(config, range(4), tmp_path / "four")


def test_the_command_names_each_seed_and_uses_its_default_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    settings = flags(SMALL | QUIET | {"steps": 30, "name": "q", "env.workers": False})
    assert main(["--config", str(Q_AGENT), *settings, "--seeds", "4, 5"]) == 0
    names = sorted(path.name for path in (tmp_path / "runs").iterdir())
    assert names == [f"q-tests.toys-Bandit-seed{seed}" for seed in (4, 5)]
    assert "seed 5: Step 30: evaluation" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--seeds 0-3", "as in 0,1,2,3"),
        ("--seeds 1,1", "different numbers"),
        ("--seeds 0,99999999999", "seed must be"),
        ("--seeds 0,1 --config.seed=2", "would do nothing"),
        ("--hosts 2", "go together"),
        ("--coordinator 127.0.0.1:1 --hosts 2 --host-index 2", "from 0 to 1"),
        ("--coordinator 127.0.0.1 --hosts 2 --host-index 0", "ADDRESS:PORT"),
    ],
)
def test_a_mistake_in_seeds_or_hosts_is_refused(tmp_path, capsys, arguments, message):
    assert main(["--config", "sac:debug", "--workdir", str(tmp_path), *arguments.split()]) == 2
    assert message in capsys.readouterr().err and not any(tmp_path.iterdir())


def test_distributed_leaves_detection_to_jax_and_explains_when_it_finds_nothing(capsys):
    failure = ValueError("coordinator_address should be defined.")
    with mock.patch("jax.distributed.initialize", side_effect=failure) as initialize:
        assert main(["--config", "sac:debug", "--distributed"]) == 2
    assert initialize.call_args.args == (None, None, None)
    assert "name the hosts with --coordinator" in capsys.readouterr().err


def test_a_batched_branch_runs_its_costly_side_only_if_some_run_needs_it():
    calls = []

    def step(is_due):
        def costly():
            jax.debug.callback(lambda: calls.append(None))
            return 1

        return branch(is_due, costly, lambda: 0)

    batched = jax.jit(jax.vmap(step))
    assert batched(np.array([False, False])).tolist() == [0, 0] and not calls
    assert batched(np.array([False, True])).tolist() == [0, 1] and calls
