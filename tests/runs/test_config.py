import sys

import pytest

import jaxwm
from jaxwm import UserError, settings
from jaxwm.agents.schedule import Job
from jaxwm.runs.config_files import preset_names
from tests.helpers import ACTING_PRESETS, ROOT


def test_planet_defaults_to_the_papers_settings():
    expected = {
        "steps": 1_000_000,
        "env.image_size": 64,
        "env.action_repeat": 4,
        "schedule.random_steps": 5000,
        "schedule.updates": 100,
        "schedule.batch_size": 50,
        "schedule.batch_length": 50,
        "agent.exploration": 0.3,
        "agent.model.image_bits": 5,
        "agent.loss.free_nats": 3,
        "agent.optimiser.learning_rate": 1e-3,
        "agent.optimiser.epsilon": 1e-4,
        "agent.optimiser.clip": 1000,
        "agent.planner.horizon": 12,
        "agent.planner.iterations": 10,
        "agent.planner.candidates": 1000,
        "agent.planner.elites": 100,
    }
    assert expected.items() <= settings.flatten(jaxwm.load_config("planet")).items()


@pytest.mark.parametrize("variant", ["", ":cpu", ":debug", ":accelerator"])
def test_a_preset_equals_its_file(variant):
    from_file = jaxwm.load_config(f"{ROOT}/configs/planet.py{variant}")
    assert from_file == jaxwm.load_config(f"planet{variant}")


def test_task_defaults_follow_the_task_unless_set_by_hand():
    walker = {"env.name": "dmc/walker-walk"}
    assert jaxwm.load_config("planet:cpu", walker).env.action_repeat == 2
    chosen = jaxwm.load_config("planet:cpu", {"env.action_repeat": 8})
    assert chosen.override(walker).env.action_repeat == 8
    assert jaxwm.load_config("planet:cpu", {"env.observation": "state"}).steps == 50_000
    assert jaxwm.load_config("planet:cpu", {"env.name": "gym/Hopper-v5"}).agent.model.continuation


@pytest.mark.parametrize("observation", ["pixels", "state"])
def test_planets_cpu_variant_has_the_same_agent_for_every_task(observation):
    tasks = "cartpole-swingup", "cheetah-run", "finger-spin", "reacher-easy", "walker-walk"
    changes = [{"env.name": f"dmc/{x}", "env.observation": observation} for x in tasks]
    assert len({jaxwm.load_config("planet:cpu", x).agent for x in changes}) == 1


def test_planets_overshooting_is_turned_off_by_its_distance_alone():
    walker = {"env.name": "dmc/walker-walk", "env.observation": "state"}
    config = jaxwm.load_config("planet:cpu", walker)
    without = config.override({"agent.loss.overshooting_distance": 0})
    assert [x.agent.loss.overshooting_reward for x in (config, without)] == [10, 0]


def test_a_users_file_builds_on_a_preset_however_it_was_saved(tmp_path):
    text = """from jaxwm.configs import planet
def get_config():  # Größer
    return planet.get_config("cpu").override({"agent.model.belief": 77})
"""
    (tmp_path / "my run.py").write_text(text, encoding="utf-8-sig", newline="\r\n")
    config = jaxwm.load_config(tmp_path / "my run.py", {"env.name": "dmc/finger-spin"})
    assert (config.agent.model.belief, config.env.action_repeat) == (77, 2)


@pytest.mark.parametrize(
    ("text", "variant", "message"),
    [
        ("x = 1", "", "no get_config"),
        ("def get_config(:", "", "SyntaxError"),
        ("def get_config(): return {}", "", "returned dict"),
        ("def get_config(): return 1 / 0", "", r"ZeroDivisionError.*broken.py:1"),
        ("def get_config(): pass", ":cpu", "has no variants"),
    ],
)
def test_a_broken_file_is_named(tmp_path, text, variant, message):
    (tmp_path / "broken.py").write_text(text)
    with pytest.raises(UserError, match=message):
        jaxwm.load_config(f"{tmp_path}/broken.py{variant}")


def test_a_file_named_like_a_module_does_not_hide_it(tmp_path):
    (tmp_path / "json.py").write_text("from jaxwm.configs.planet import get_config")
    assert jaxwm.load_config(tmp_path / "json.py").name == "json-default"
    assert hasattr(sys.modules["json"], "loads")


def test_the_first_round_follows_the_random_steps():
    due = Job("update", None, None, every=1000, count=100, start=5000).due
    assert [due(n) for n in (0, 4999, 5000, 5999, 6000)] == [0, 0, 100, 100, 200]


@pytest.mark.parametrize("preset", preset_names())
def test_every_key_is_documented(preset):
    """The keys of optimisers and networks stand once, as `….key`."""
    text = "".join(path.read_text() for path in ROOT.glob("docs/*.md"))
    for key in settings.flatten(jaxwm.load_config(f"{preset}:debug")):
        section, _, name = key.rpartition(".")
        is_shared = f"| `….{name}` |" in text and f"`{section}.*`" in text
        assert is_shared or f"| `{key}` |" in text


@pytest.mark.parametrize("preset", ACTING_PRESETS)
def test_the_accelerator_variant_is_the_published_one_in_bfloat16(preset):
    data = {"dataset.path": "data"}
    published, fast = (jaxwm.load_config(f"{preset}{x}", data) for x in ("", ":accelerator"))
    before, after = settings.flatten(published), settings.flatten(fast)
    changed = {key: value for key, value in after.items() if value != before[key]}
    assert changed["device"] == "accelerator"
    assert [value for key, value in changed.items() if key.startswith("agent.")] == ["bfloat16"]
    assert not [key for key in changed if key.startswith(("dataset.", "schedule.batch"))]
    rates = [x.schedule.updates / x.schedule.every for x in (published, fast)]
    assert rates[0] == rates[1]


def test_decays_follow_the_budget_unless_set_by_hand():
    config = jaxwm.load_config("ppo", {"steps": 20_480})
    assert config.agent.optimiser.decay_updates == 10
    fixed = config.override({"agent.optimiser.decay_updates": 10}).override({"steps": 10**6})
    assert fixed.agent.optimiser.decay_updates == 10
    assert jaxwm.load_config("td3", {"steps": 3}).agent.actor.optimiser.decay_updates == 1


def test_iqls_actor_still_learns_when_it_is_fine_tuned():
    offline = jaxwm.load_config("iql", {"dataset.path": "x"})
    assert offline.agent.actor.optimiser.has_stopped(offline.updates)
    assert not offline.override({"steps": 10}).agent.actor.optimiser.has_stopped(10**9)


def test_raising_the_steps_of_a_task_changes_nothing_that_a_resume_would_refuse():
    short = jaxwm.load_config("sac:cpu", {"env.name": "meta/point-robot"})
    assert short.override({"steps": 10 * short.steps}).replay == short.replay


def test_the_update_period_follows_an_action_repeat_that_follows_the_task():
    config = jaxwm.load_config("sac:cpu", {"env.name": "dmc/cartpole-swingup"})
    assert config.schedule.every == config.env.action_repeat * config.schedule.updates > 4
    config = jaxwm.load_config("td3:cpu", {"env.name": "dmc/cartpole-swingup"})
    assert config.agent.actor.optimiser.decay_updates == 100_000 // 4 // 5


@pytest.mark.parametrize(
    ("source", "changes", "message"),
    [
        ("sac", {"schedule.batch_length": 5}, "schedule.batch_length would do nothing"),
        ("sac", {"agent.inputs.random_crop": False}, "there are no images"),
        (
            "planet",
            {"env.observation": "state", "agent.model.image_bits": 4},
            "there are no images",
        ),
        ("planet", {"agent.loss.continuation": 1}, "continuation is false"),
        ("sac", {"env.image_size": 32}, "env.image_size would do nothing"),
        ("sac", {"dataset.skip_faulty": True}, "dataset.path is none"),
        ("sac", {"dataset.path": "x", "dataset.subsample": 2}, "whole dataset in its replay"),
        ("sac", {"updates": 5}, "which needs data"),
        ("sac", {"steps": 0}, "both 0"),
        ("sac", {"replay.capacity": 2}, "must be at least 3"),
        ("planet", {"replay.capacity": 2}, "to hold a window"),
        ("sac", {"agent.entropy.initial_log_std": 3}, "must lie inside"),
        ("sac", {"agent.critic.optimiser.decay": "linear"}, "optimiser.decay_updates is 0"),
        ("mbpo", {"agent.mix.offline": 1}, "there is no dataset"),
        ("ptgood", {"steps": 0, "agent.novelty.refresh_period": 5}, "steps is 0"),
        ("bc", {"replay.capacity": 5}, "steps is 0"),
        ("ddpg", {"agent.noise.target_limit": 1}, "agent.noise.target is 0"),
        ("ppo", {"schedule.batch_size": 5}, "agent.minibatch"),
        ("ppo", {"schedule.random_steps": 5}, "must be 0"),
        ("ppo", {"agent.squash": True, "env.name": "gym/CartPole-v1"}, "actions are discrete"),
        ("ppo", {"dataset.collect": "random"}, "PPO cannot learn from a dataset"),
        ("bc", {"steps": 5}, "BC collects nothing"),
        ("bc", {"schedule.every": 5}, "steps is 0"),
        ("bc", {"dataset.span": "1,0"}, "must rise"),
        ("gail", {"dataset.collect": None}, "GAIL needs demonstrations"),
        ("gail", {"updates": 5}, "updates must be 0"),
        ("dac", {"dataset.holdout": 0.5}, "only BC validates"),
        ("dac", {"agent.entropy.temperature": 1}, "agent.learner is td3"),
        ("dac", {"agent.learner": "sac", "agent.noise.target": 0.1}, "agent.learner is sac"),
        ("bc", {"dataset.collect": "expert", "env.name": "gym/CartPole-v1"}, "dataset.behaviour"),
        *((x, {"env.name": "gym/CartPole-v1"}, "needs continuous") for x in ("sac", "ddpg", "dac")),
    ],
)
def test_what_an_agent_cannot_use_is_refused_before_any_write(tmp_path, source, changes, message):
    with pytest.raises(UserError, match=message):
        jaxwm.train(jaxwm.load_config(f"{source}:debug", changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()
