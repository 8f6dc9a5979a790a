"""`check_agent` passes a sound agent, and names the promise that each broken one breaks."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import jaxwm
from examples.custom_agent import QConfig, QLearner
from tests.helpers import SMALL


class Broken(QLearner):
    def update(self, state, batch, key):
        fault = self.config.fault
        if fault == "padding":
            batch = batch._replace(valid=jnp.ones_like(batch.valid))
        if fault == "nan":
            batch = batch._replace(reward=batch.reward / jax.random.bernoulli(key, 0.8))
        new, metrics = super().update(state, batch, key)
        return state if fault == "idle" else new, metrics

    def act(self, policy, carry, observation, key, explore):
        action, carry, extras = super().act(policy, carry, observation, key, explore)
        if self.config.fault == "shared key":
            action *= jax.random.uniform(key[0])
        return 3 * action if self.config.fault == "bounds" else action, carry, extras


@dataclasses.dataclass(frozen=True)
class BrokenConfig(QConfig):
    fault: str = ""

    def build(self, spec):
        return Broken(self, spec)


def config(fault):
    return jaxwm.Config(BrokenConfig(fault=fault)).override(SMALL | {"env.observation": "state"})


def test_a_sound_agent_passes_also_with_a_long_budget():
    jaxwm.testing.check_agent(config("").override({"steps": 10**9, "schedule.batch_length": 2}))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("padding", "rows that are not valid change"),
        ("nan", "updates were not finite"),
        ("idle", "returns the state as it was"),
        ("shared key", "depends on the other environments"),
        ("bounds", r"must lie in \[-1, 1\]"),
    ],
)
def test_a_broken_promise_is_named(fault, message):
    with pytest.raises(AssertionError, match=message):
        jaxwm.testing.check_agent(config(fault).override({"schedule.batch_length": 2}))


def test_only_a_subclass_can_take_over_a_presets_settings():
    with pytest.raises(jaxwm.UserError, match="needs a subclass of PlanetConfig"):
        jaxwm.load_config("planet:debug").with_agent(QConfig)
