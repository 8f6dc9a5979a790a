"""Makes an agent of an actor-critic: observations in, and convolutions that the critics train."""

import dataclasses
from typing import Any

import jax

from jaxwm.agents.base import Arrays, Metrics
from jaxwm.agents.parts.critics import ActorCritic, ActorCriticConfig
from jaxwm.agents.parts.inputs import Transitions
from jaxwm.agents.parts.model_free import ModelFree, ModelFreeConfig
from jaxwm.agents.parts.train_state import Learned
from jaxwm.agents.schedule import Budget, Phase
from jaxwm.data.draws import Draw
from jaxwm.envs.spec import Spec
from jaxwm.models.heads import Features

# Simulator steps between refreshes of the normaliser.
_STATISTICS_PERIOD = 100


@dataclasses.dataclass(frozen=True)
class OffPolicyConfig(ActorCriticConfig, ModelFreeConfig):
    """The settings of an off-policy agent on observations."""

    def unused(self, spec: Spec) -> dict[str, str]:
        keys = {} if spec.images else {"agent.critic.trunk_target_rate": "there are no images"}
        return super().unused(spec) | keys


class OffPolicy(ModelFree):
    """The actor reads the critics' convolutions, and never trains them."""

    def __init__(self, config: OffPolicyConfig, spec: Spec, learner: ActorCritic) -> None:
        super().__init__(config, spec)
        self._critic, self.learner = config.critic, learner
        self._keeps_dataset = config.keeps_dataset

    def init(self, key: jax.Array) -> Learned:
        trunk_key, learner_key = jax.random.split(key)
        trunk, features = self.inputs.init_trunk(trunk_key)
        state = self.inputs.initial_state().adding(self._critic.optimiser, trunk=trunk)
        return self.learner.init(state.with_targets("trunk"), self.extended(features), learner_key)

    def phases(self, budget: Budget) -> list[Phase]:
        """The normaliser's start, `updates` offline, and `steps` online."""
        statistics = self.inputs.online_jobs(budget, _STATISTICS_PERIOD)
        learning = budget.off_policy_phases(self.update, self.draws(budget), statistics)
        source = "dataset" if self._keeps_dataset else "replay"
        return self.inputs.phases_before(budget, source) + learning

    def draws(self, budget: Budget) -> Any:
        """What `update` is given."""
        return Draw("steps", budget.schedule.batch_size, self.inputs.length)

    def extended(self, features: Features) -> Features:
        """An example of what the critics read."""
        return features

    def decide(
        self, params: Any, features: Features, key: jax.Array, explore: bool
    ) -> tuple[jax.Array, Arrays]:
        return self.learner.decide(params["actor"], features, key, explore), {}

    def update(self, state: Learned, batch: Any, key: jax.Array) -> tuple[Learned, Metrics]:
        return self.learn(state, self.inputs.transitions(batch), key)

    def learn(self, state: Learned, raw: Transitions, key: jax.Array) -> tuple[Learned, Metrics]:
        """One update from raw features."""
        now_key, then_key, key = jax.random.split(key, 3)
        encode, normalisers, critic = self.inputs.encode, state.normalisers, self._critic
        trunk, moves = state.params["trunk"], critic.moves_targets(state.updates)

        now, pull_back = jax.vjp(lambda trunk: encode(trunk, normalisers, raw.now, now_key), trunk)
        then = encode(trunk, normalisers, raw.then, then_key)
        lagged = encode(state.targets["trunk"], normalisers, raw.then, then_key)
        batch = raw._replace(now=now, then=then)
        state, metrics, by_features = self.learner.update(state, batch, lagged, key)

        state = state.stepped(critic.optimiser, trunk=pull_back(by_features)[0])
        return state.tracked("trunk", moves * critic.trunk_target_rate).counted(), metrics
