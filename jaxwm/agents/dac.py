"""Discriminator-actor-critic (Kostrikov et al. 2019): off-policy imitation."""

import dataclasses
import functools
from typing import Literal

import jax
import jax.numpy as jnp

from jaxwm.agents.base import Arrays, continuous_size
from jaxwm.agents.parts.actor_critic import ActorCritic
from jaxwm.agents.parts.discriminator import Discriminator, DiscriminatorConfig
from jaxwm.agents.parts.model_free import OffPolicy
from jaxwm.agents.parts.preprocessing import Transitions
from jaxwm.agents.parts.train_state import TrainState, Updated
from jaxwm.agents.sac import SAC, SACConfig
from jaxwm.agents.schedule import Budget
from jaxwm.agents.td3 import TD3, TD3Config
from jaxwm.aliases import PyTree
from jaxwm.data.draws import Draw
from jaxwm.envs.spec import Spec
from jaxwm.nn.heads import Features


@dataclasses.dataclass(frozen=True)
class DACConfig(SACConfig, TD3Config):
    """The settings of both learners, and the discriminator's."""

    # What learns from the discriminator's reward.
    learner: Literal["td3", "sac"] = "td3"
    discriminator: DiscriminatorConfig = DiscriminatorConfig(reward="logit", batch_size=100)

    keeps_dataset = True
    takes_hindsight = False
    needs_recorded_rewards = False

    @property
    def learns_from_rewards(self) -> bool:  # type: ignore[override]
        return self.discriminator.environment_weight > 0

    def build(self, spec: Spec) -> "DAC":
        size = continuous_size(spec, "DAC")
        learner = SAC(self, size) if self.learner == "sac" else TD3(self, size)
        return DAC(self, spec, learner)

    def unused(self, spec: Spec) -> dict[str, str]:
        of_td3 = "agent.noise", "agent.saturation_penalty"
        others = of_td3 if self.learner == "sac" else ("agent.entropy",)
        keys = dict.fromkeys(others, f"agent.learner is {self.learner}")
        return super().unused(spec) | keys | {"dataset.holdout": "only BC validates"}


def with_absorbing_states(steps: Transitions, key: jax.Array) -> Transitions:
    """Turns each termination into a step to the absorbing state, which then leads to itself.

    Those are two steps for one place in the batch, so a coin picks one and it counts double. No
    step is terminal any more, and a time limit changes nothing.
    """
    ends = steps.is_terminal
    is_inside = ends & jax.random.bernoulli(key, shape=ends.shape)
    return steps._replace(
        obs=steps.obs._replace(absorbing=is_inside.astype(jnp.float32)),
        next_obs=steps.next_obs._replace(absorbing=ends.astype(jnp.float32)),
        reward=steps.reward * ~is_inside,
        is_terminal=jnp.zeros_like(ends),
        weight=steps.weight * (1 + ends),
    )


class DAC(OffPolicy):
    """TD3 or SAC on the discriminator's rewards, which it gives anew for every batch."""

    reward_metrics = ("reward/environment",)

    def __init__(self, config: DACConfig, spec: Spec, learner: ActorCritic) -> None:
        super().__init__(config, spec, learner)
        self.discriminator = Discriminator(config.discriminator, self.inputs)
        self.acting_params = (*self.acting_params, "discriminator")

    def init(self, key: jax.Array) -> TrainState:
        learner_key, key = jax.random.split(key)
        return self.discriminator.init(super().init(learner_key), jnp.zeros(1), key)

    def for_critics(self, obs: Features) -> Features:
        return obs._replace(absorbing=jnp.zeros(len(obs.vector)))

    def draws(self, budget: Budget) -> dict[str, PyTree]:
        budget.require_online("DAC")
        budget.require_dataset("DAC")
        config = self.discriminator.config
        own = Draw("steps", config.steps * config.batch_size, self.inputs.length)
        expert = dataclasses.replace(own, source="dataset")
        return {"expert": expert, "policy": own, "replay": super().draws(budget)}

    def evaluation_extras(self, policy: PyTree, raw: Features, action: jax.Array) -> Arrays:
        params, normalisers = policy
        reward = self.discriminator.reward(params, normalisers, self.for_critics(raw), action)
        return {"imitation_reward": reward}

    def update(self, state: TrainState, batch: PyTree, key: jax.Array) -> Updated:
        *coins, discriminator_key, learner_key = jax.random.split(key, 5)
        expert, own, steps = (
            with_absorbing_states(self.inputs.transitions(batch[name]), coin)
            for name, coin in zip(("expert", "policy", "replay"), coins, strict=True)
        )
        state, judging = self.discriminator.update(state, expert, own, discriminator_key)

        reward_of = functools.partial(self.discriminator.reward, state.params, state.normalisers)
        reward, rewards = self.discriminator.mix(reward_of(steps.obs, steps.action), steps)
        state, metrics = self.learn(state, steps._replace(reward=reward), learner_key)
        return state, metrics | judging | rewards
