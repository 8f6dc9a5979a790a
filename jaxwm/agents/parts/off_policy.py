"""The agent that runs an `ActorCritic` on observations."""

import dataclasses
from collections.abc import Mapping

import jax

from jaxwm.agents.base import Arrays
from jaxwm.agents.parts.actor_critic import ActorCritic, ActorCriticConfig
from jaxwm.agents.parts.model_free import ModelFree, ModelFreeConfig
from jaxwm.agents.parts.preprocessing import Transitions
from jaxwm.agents.parts.train_state import TrainState, Updated
from jaxwm.agents.schedule import Budget, Phase
from jaxwm.aliases import Params, PyTree
from jaxwm.data.draws import Draw
from jaxwm.envs.spec import Spec
from jaxwm.models.heads import Features

# Simulator steps between refreshes of the normaliser.
_STATISTICS_PERIOD = 100


@dataclasses.dataclass(frozen=True)
class OffPolicyConfig(ActorCriticConfig, ModelFreeConfig):
    """The settings of an off-policy agent on observations."""


class OffPolicy(ModelFree):
    """An `ActorCritic` and its encoder. Only the critics train the convolutions."""

    def __init__(self, config: OffPolicyConfig, spec: Spec, learner: ActorCritic) -> None:
        super().__init__(config, spec)
        self.config = config
        self.learner = learner

    def init(self, key: jax.Array) -> TrainState:
        trunk_key, learner_key = jax.random.split(key)
        trunk, obs = self.inputs.init_trunk(trunk_key)
        state = self.inputs.initial_state().add_params(self.config.critic.optimiser, trunk=trunk)
        return self.learner.init(state.add_targets("trunk"), self.for_critics(obs), learner_key)

    def phases(self, budget: Budget) -> list[Phase]:
        """The normaliser's start, `updates` offline, and `steps` online."""
        statistics = self.inputs.online_jobs(budget, _STATISTICS_PERIOD)
        learning = budget.off_policy_phases(self.update, self.draws(budget), statistics)
        return self.inputs.phases_before(budget, self.config.keeps_dataset) + learning

    def draws(self, budget: Budget) -> Draw | Mapping[str, Draw]:
        """The batch that `update` is given."""
        return Draw("steps", budget.schedule.batch_size, self.inputs.length)

    def for_critics(self, obs: Features) -> Features:
        """Features of real observations, in the form that the critics read."""
        return obs

    def decide(
        self, params: Params, obs: Features, key: jax.Array, explore: bool
    ) -> tuple[jax.Array, Arrays]:
        return self.learner.decide(params["actor"], obs, key, explore), {}

    def update(self, state: TrainState, batch: PyTree, key: jax.Array) -> Updated:
        return self.learn(state, self.inputs.transitions(batch), key)

    def learn(self, state: TrainState, raw: Transitions, key: jax.Array) -> Updated:
        """Encodes raw features, updates the learner, and passes its gradient to the encoder."""
        obs_key, next_key, key = jax.random.split(key, 3)
        critic = self.config.critic
        trunk = state.params["trunk"]

        def encode(trunk: Params, obs: Features, key: jax.Array) -> Features:
            return self.inputs.encode(trunk, state.normalisers, obs, key)

        obs, pull_back = jax.vjp(lambda trunk: encode(trunk, raw.obs, obs_key), trunk)
        batch = raw._replace(obs=obs, next_obs=encode(trunk, raw.next_obs, next_key))
        target_obs = encode(state.targets["trunk"], raw.next_obs, next_key)
        state, metrics, obs_grads = self.learner.update(state, batch, target_obs, key)

        state = state.apply_gradients(critic.optimiser, trunk=pull_back(obs_grads)[0])
        rate = critic.moves_targets(state.updates) * critic.trunk_target_rate
        return state.update_target("trunk", rate).count_update(), metrics
