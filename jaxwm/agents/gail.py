"""Generative adversarial imitation (Ho and Ermon 2016): PPO on a discriminator's reward."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxwm.agents.base import Arrays, Metrics
from jaxwm.agents.parts.discriminator import Discriminator, DiscriminatorConfig
from jaxwm.agents.parts.train_state import Learned
from jaxwm.agents.ppo import PPO, PPOConfig
from jaxwm.agents.schedule import Budget, Job
from jaxwm.data.draws import Draw
from jaxwm.envs.spec import Spec
from jaxwm.models.heads import Features


@dataclasses.dataclass(frozen=True)
class GAILConfig(PPOConfig):
    """PPO's settings, and the discriminator's."""

    discriminator: DiscriminatorConfig = DiscriminatorConfig(steps=3)

    keeps_dataset = True

    def build(self, spec: Spec) -> "GAIL":
        return GAIL(self, spec)

    def unused(self, spec: Spec) -> dict[str, str]:
        return super().unused(spec) | {"dataset.holdout": "only BC validates"}


class GAIL(PPO):
    """A rollout is scored by the discriminator as it was before it had seen that rollout."""

    def __init__(self, config: GAILConfig, spec: Spec) -> None:
        super().__init__(config, spec)
        self.discriminator = Discriminator(config.discriminator, self.inputs)
        self.acting_params = (*self.acting_params, "discriminator")
        self._pairs = config.discriminator.steps * config.discriminator.batch_size

    def init(self, key: jax.Array) -> Learned:
        policy_key, key = jax.random.split(key)
        action = jnp.zeros((1, self.spec.action.size))
        return self.discriminator.init(super().init(policy_key), action, None, key)

    def job(self, budget: Budget) -> Job:
        budget.require_dataset("GAIL")
        job, expert = super().job(budget), Draw("steps", self._pairs, self.inputs.length, "dataset")
        assert isinstance(job.draws, Draw)
        return dataclasses.replace(job, draws={"rollout": job.draws, "expert": expert})

    def remarks(self, policy: Any, raw: Features, action: jax.Array) -> Arrays:
        params, normalisers = policy
        reward = self.discriminator.reward(params["discriminator"], normalisers, raw, action)
        return {"imitation_reward": reward}

    def update(self, state: Learned, batch: Any, key: jax.Array) -> tuple[Learned, Metrics]:
        choice_key, discriminator_key, policy_key = jax.random.split(key, 3)
        expert, steps = (self.inputs.transitions(batch[name]) for name in ("expert", "rollout"))
        judge = state.params["discriminator"], state.normalisers
        imitation = self.over_rollout(
            lambda pair: self.discriminator.reward(*judge, *pair), (steps.now, steps.action)
        )
        reward, rewards = self.discriminator.mix(imitation, steps)

        chosen = jax.random.randint(choice_key, (self._pairs,), 0, len(reward))
        own = jax.tree.map(lambda x: x[chosen], steps)
        state, judging = self.discriminator.update(state, expert, own, discriminator_key)
        state, metrics = self.learn(state, batch["rollout"], reward, policy_key)
        return state, metrics | judging | rewards
