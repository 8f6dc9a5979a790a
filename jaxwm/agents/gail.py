"""Generative adversarial imitation (Ho and Ermon 2016): PPO on a discriminator's reward."""

import dataclasses
import functools

import jax

from jaxwm.agents.base import Arrays
from jaxwm.agents.parts.discriminator import Discriminator, DiscriminatorConfig
from jaxwm.agents.parts.train_state import TrainState, Updated
from jaxwm.agents.ppo import PPO, PPOConfig
from jaxwm.agents.schedule import Budget, Job
from jaxwm.aliases import PyTree
from jaxwm.data.draws import Draw
from jaxwm.envs.spec import Spec
from jaxwm.nn.heads import Features


@dataclasses.dataclass(frozen=True)
class GAILConfig(PPOConfig):
    """PPO's settings, and the discriminator's."""

    discriminator: DiscriminatorConfig = DiscriminatorConfig(steps=3)

    keeps_dataset = True
    needs_recorded_rewards = False

    @property
    def learns_from_rewards(self) -> bool:  # type: ignore[override]
        return self.discriminator.environment_weight > 0

    def build(self, spec: Spec) -> "GAIL":
        return GAIL(self, spec)

    def unused(self, spec: Spec) -> dict[str, str]:
        return super().unused(spec) | {"dataset.holdout": "only BC validates"}


class GAIL(PPO):
    """PPO on rewards that the discriminator gives a rollout before it has learned from it."""

    reward_metrics = ("reward/environment",)

    def __init__(self, config: GAILConfig, spec: Spec) -> None:
        super().__init__(config, spec)
        self.discriminator = Discriminator(config.discriminator, self.inputs)
        self.acting_params = (*self.acting_params, "discriminator")
        self._pairs = config.discriminator.steps * config.discriminator.batch_size

    def init(self, key: jax.Array) -> TrainState:
        policy_key, key = jax.random.split(key)
        return self.discriminator.init(super().init(policy_key), None, key)

    def job(self, budget: Budget) -> Job:
        budget.require_dataset("GAIL")
        job = super().job(budget)
        expert = Draw("steps", self._pairs, self.inputs.length, "dataset")
        assert isinstance(job.draws, Draw)
        return dataclasses.replace(job, draws={"rollout": job.draws, "expert": expert})

    def evaluation_extras(self, policy: PyTree, raw: Features, action: jax.Array) -> Arrays:
        params, normalisers = policy
        return {"imitation_reward": self.discriminator.reward(params, normalisers, raw, action)}

    def update(self, state: TrainState, batch: PyTree, key: jax.Array) -> Updated:
        choice_key, discriminator_key, policy_key = jax.random.split(key, 3)
        expert, steps = (self.inputs.transitions(batch[name]) for name in ("expert", "rollout"))
        reward_of = functools.partial(self.discriminator.reward, state.params, state.normalisers)
        imitation = self.over_rollout(reward_of, steps.obs, steps.action)
        reward, rewards = self.discriminator.mix(imitation, steps)

        chosen = jax.random.randint(choice_key, (self._pairs,), 0, len(reward))
        own = jax.tree.map(lambda x: x[chosen], steps)
        state, judging = self.discriminator.update(state, expert, own, discriminator_key)
        state, metrics = self.learn(state, batch["rollout"], reward, policy_key)
        return state, metrics | judging | rewards
