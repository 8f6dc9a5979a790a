"""Discriminator-actor-critic (Kostrikov et al. 2019): off-policy imitation."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxwm.agents.base import Arrays, Metrics
from jaxwm.agents.parts.critics import ActorCritic, continuous_size
from jaxwm.agents.parts.discriminator import Discriminator, DiscriminatorConfig
from jaxwm.agents.parts.inputs import Transitions
from jaxwm.agents.parts.off_policy import OffPolicy
from jaxwm.agents.parts.train_state import Learned
from jaxwm.agents.sac import SACConfig, SoftActorCritic
from jaxwm.agents.schedule import Budget
from jaxwm.agents.td3 import TD3Config, TwinDelayed
from jaxwm.data.draws import Draw
from jaxwm.envs.spec import Spec
from jaxwm.models.heads import Features


@dataclasses.dataclass(frozen=True)
class DACConfig(SACConfig, TD3Config):
    """The settings of both learners, and the discriminator's."""

    # What learns from the discriminator's reward.
    learner: Literal["td3", "sac"] = "td3"
    discriminator: DiscriminatorConfig = DiscriminatorConfig(reward="logit", batch_size=100)

    keeps_dataset = True

    def build(self, spec: Spec) -> "DAC":
        size = continuous_size(spec, "DAC")
        is_soft = self.learner == "sac"
        learner = SoftActorCritic(self, size) if is_soft else TwinDelayed(self, self.noise, size)
        return DAC(self, spec, learner)

    def unused(self, spec: Spec) -> dict[str, str]:
        other = "agent.noise.*" if self.learner == "sac" else "agent.entropy.*"
        keys = {other: f"agent.learner is {self.learner}", "dataset.holdout": "only BC validates"}
        return super().unused(spec) | keys


def with_absorbing_states(steps: Transitions, key: jax.Array) -> Transitions:
    """Turns each termination into a step to the absorbing state, which then leads to itself.

    Those are two steps for one place in the batch, so a coin picks one and it counts double. No
    step is terminal any more, and a time limit changes nothing.
    """
    ends = steps.is_terminal
    is_inside = ends & jax.random.bernoulli(key, shape=ends.shape)
    return steps._replace(
        now=steps.now._replace(absorbing=is_inside.astype(jnp.float32)),
        then=steps.then._replace(absorbing=ends.astype(jnp.float32)),
        reward=steps.reward * ~is_inside,
        is_terminal=jnp.zeros_like(ends),
        weight=steps.weight * (1 + ends),
    )


class DAC(OffPolicy):
    """Rewards are never stored: the current discriminator gives them anew for every batch."""

    def __init__(self, config: DACConfig, spec: Spec, learner: ActorCritic) -> None:
        super().__init__(config, spec, learner)
        self.discriminator = Discriminator(config.discriminator, self.inputs)
        self.acting_params = (*self.acting_params, "discriminator")

    def init(self, key: jax.Array) -> Learned:
        learner_key, key = jax.random.split(key)
        action = jnp.zeros((1, self.spec.action.size))
        return self.discriminator.init(super().init(learner_key), action, jnp.zeros(1), key)

    def extended(self, features: Features) -> Features:
        return features._replace(absorbing=jnp.zeros(len(features.vector)))

    def draws(self, budget: Budget) -> dict[str, Draw]:
        budget.require_online("DAC")
        budget.require_dataset("DAC")
        config = self.discriminator.config
        own = Draw("steps", config.steps * config.batch_size, self.inputs.length)
        expert = dataclasses.replace(own, source="dataset")
        return {"expert": expert, "policy": own, "replay": super().draws(budget)}

    def remarks(self, policy: Any, raw: Features, action: jax.Array) -> Arrays:
        (params, normalisers), raw = policy, self.extended(raw)
        reward = self.discriminator.reward(params["discriminator"], normalisers, raw, action)
        return {"imitation_reward": reward}

    def update(self, state: Learned, batch: Any, key: jax.Array) -> tuple[Learned, Metrics]:
        *coins, discriminator_key, learner_key = jax.random.split(key, 5)
        expert, own, steps = (
            with_absorbing_states(self.inputs.transitions(batch[name]), coin)
            for name, coin in zip(("expert", "policy", "replay"), coins, strict=True)
        )
        state, judging = self.discriminator.update(state, expert, own, discriminator_key)

        judge = state.params["discriminator"], state.normalisers
        imitation = self.discriminator.reward(*judge, steps.now, steps.action)
        reward, rewards = self.discriminator.mix(imitation, steps)
        state, metrics = self.learn(state, steps._replace(reward=reward), learner_key)
        return state, metrics | judging | rewards
