"""A preset's defaults for one task must not reach another."""

import importlib

import pytest

from jaxwm import Config
from jaxwm.runs.config_files import preset_names

NAMES = (
    "gym/CartPole-v1", "gym/Pendulum-v1", "gym/Hopper-v5", "dmc/cheetah-run", "atari/pong",
    "meta/grid", "meta/ant-dir", "playground/CartpoleSwingup", "mine:make",
)  # fmt: skip
TASKS = [{"env.name": x} for x in NAMES] + [{"env.observation": x} for x in ("state", "pixels")]


@pytest.mark.parametrize("preset", preset_names())
def test_no_default_is_left_behind_by_another_task(preset, monkeypatch):
    """A key that the defaults stop returning keeps the last value that they gave it."""
    given, latest = {}, {}
    with_defaults = Config.with_defaults

    def recording(config, defaults):
        def recorded(config):
            latest.clear()
            latest.update(defaults(config))
            given.update(latest)
            return dict(latest)

        given.clear()
        return with_defaults(config, recorded)

    monkeypatch.setattr(Config, "with_defaults", recording)
    module = importlib.import_module(f"jaxwm.configs.{preset}")
    for variant in "", *getattr(module, "VARIANTS", ("cpu", "debug")):
        for task in TASKS:
            module.get_config(variant).override(task)
            assert not given.keys() - latest.keys(), (variant, task)
