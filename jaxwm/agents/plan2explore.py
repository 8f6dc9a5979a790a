"""Plan2Explore (Sekar et al. 2020) on DreamerV3: seek the steps on which an ensemble disagrees."""

import dataclasses
from typing import Annotated

import jax
import jax.numpy as jnp

from jaxwm.agents.dreamer.agent import Dreamer, DreamerConfig, LossOutputs, flattened
from jaxwm.agents.dreamer.behaviour import ActorCriticLoss, Behaviour
from jaxwm.agents.dreamer.networks import RMSNetwork
from jaxwm.agents.parts.train_state import TrainState, Updated
from jaxwm.agents.schedule import Budget, Phase
from jaxwm.aliases import Array, Params, PyTree, Settings
from jaxwm.data.rows import Rows
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.nn.distributions import Categoricals
from jaxwm.nn.layers import Network
from jaxwm.nn.losses import masked_mean
from jaxwm.settings import FOR_COLLECTING, RESUMABLE, Layers, Natural, Needs, Range

_MEAN_RATE = 0.01
_TINY = 1e-8


@dataclasses.dataclass(frozen=True)
class EnsembleConfig:
    """The networks that predict the next latent state."""

    # How many there are.
    members: Annotated[int, Range(2, 1000)] = 8
    # The hidden layers of each. By default, those of the actor.
    hidden: Layers | None = None


@dataclasses.dataclass(frozen=True)
class Plan2ExploreConfig(DreamerConfig):
    """DreamerV3's settings, which serve both actors, and those of exploring."""

    # Collects with the explorer. Otherwise with uniformly random actions, as a baseline.
    explores: bool = True
    # Of `steps`, this many at the end are collected by the task's actor, as in DreamerV3.
    fine_tune_steps: Annotated[Natural, FOR_COLLECTING, RESUMABLE] = 0
    ensemble: Annotated[EnsembleConfig, Needs("explores")] = EnsembleConfig()

    def build(self, spec: Spec) -> "Plan2Explore":
        return Plan2Explore(self, spec)

    def for_one_update(self, rows_per_decision: float) -> Settings:
        return super().for_one_update(rows_per_decision) | {"agent.fine_tune_steps": 0}


class Plan2Explore(Dreamer):
    """Plan2Explore. Evaluation always uses the task's actor.

    Its `findings` hold the running mean of the disagreement under `ensemble`, and its `scratch`
    whether the task's actor has begun to collect.
    """

    config: Plan2ExploreConfig

    def __init__(self, config: Plan2ExploreConfig, spec: Spec) -> None:
        super().__init__(config, spec)
        self.explorer = Behaviour(config.behaviour, self.model, config.precision, "exploring_")
        self.trained_apart = "ensemble", self.explorer.actor, self.explorer.critic
        hidden = config.ensemble.hidden
        hidden = config.model.deep_layers if hidden is None else hidden
        self._member = Network(RMSNetwork(hidden, self.model.rssm.state_size, config.precision))

    def init(self, key: jax.Array) -> TrainState:
        task_key, explorer_key, ensemble_key = jax.random.split(key, 3)
        state = super().init(task_key).with_entries(scratch={"fine_tunes": jnp.zeros((), bool)})
        if not self.config.explores:
            return state
        inputs = _joined(self.model.rssm.initial(1).features, self.initial_carry(1).action)
        keys = jax.random.split(ensemble_key, self.config.ensemble.members)
        ensemble = jax.lax.map(lambda key: self._member.init(key, inputs), keys)
        explorer = self.explorer.init(explorer_key)
        state = state.add_params(self.config.optimiser, ensemble=ensemble, **explorer)
        return self.explorer.start_tracking(state).with_entries(
            findings={"ensemble": jnp.zeros(())}
        )

    def policy(self, state: TrainState) -> PyTree:
        actors = self.task.actor, self.explorer.actor
        acting = state.subset("encoder", "rssm", "reward", *actors, *state.normalisers)
        return acting._replace(scratch=state.scratch)

    def phases(self, budget: Budget) -> list[Phase]:
        """Dreamer's, and then `fine_tune_steps` of those that `steps` counts."""
        last = self.config.fine_tune_steps if budget.steps else 0
        if last > budget.steps:
            raise UserError(f"agent.fine_tune_steps ({last}) is part of steps ({budget.steps})")
        exploring = super().phases(dataclasses.replace(budget, steps=budget.steps - last))
        start = max(budget.schedule.random_steps - (budget.steps - last), 0)
        job = self.job(self.fine_tune, budget, start)
        return [*exploring, Phase("fine_tune", [job], last, collects=True)]

    def update(self, state: TrainState, batch: Rows, key: jax.Array) -> Updated:
        task_key, explorer_key = jax.random.split(key)
        noise = self.noise(task_key, *batch.valid.shape)
        state, outputs = self.learn(state, batch, noise, task_shapes_model=False)
        if not self.config.explores:
            return state.count_update(), outputs.metrics
        params = state.select(*self.trained_apart)
        gradient = jax.grad(self._exploring_loss, has_aux=True)
        grads, (actor_critic, mean, metrics) = gradient(params, state, batch, outputs, explorer_key)
        state = self.explorer.track(
            state.apply_gradients(self.config.optimiser, **grads), actor_critic
        )
        state = state.with_entries(findings={"ensemble": mean})
        return state.count_update(), outputs.metrics | metrics

    def fine_tune(self, state: TrainState, batch: Rows, key: jax.Array) -> Updated:
        """Dreamer's update. The first also hands collecting to the task's actor."""
        state = state.with_entries(scratch={"fine_tunes": jnp.ones((), bool)})
        return super().update(state, batch, key)

    def predictions(self, ensemble: Params, features: jax.Array, action: jax.Array) -> jax.Array:
        """Each member's guess, [M, ..., S], at the state that `action` leads to from `features`."""
        return jax.vmap(self._member, (0, None))(ensemble, _joined(features, action))

    def disagreement(self, ensemble: Params, features: jax.Array, action: jax.Array) -> jax.Array:
        """The members' standard deviation, averaged over the state's entries: [...]."""
        return self.predictions(ensemble, features, action).std(0).mean(-1)

    def ensemble_loss(
        self, ensemble: Params, batch: Rows, features: jax.Array, states: jax.Array
    ) -> jax.Array:
        """Each step's squared error, from `features`, [B, T, F], to the next of `states`."""
        # Row t + 1 holds the action that was taken in row t.
        predicted = self.predictions(ensemble, features[:, :-1], batch.action[:, 1:])
        errors = jnp.sum((predicted - states[:, 1:]) ** 2, -1)
        is_step = (batch.valid & ~batch.is_first & ~batch.is_unseen)[:, 1:]
        return jax.vmap(masked_mean, (0, None))(errors, is_step).sum()

    def _exploring_loss(
        self, params: Params, state: TrainState, batch: Rows, outputs: LossOutputs, key: jax.Array
    ) -> tuple[jax.Array, tuple[ActorCriticLoss, jax.Array, PyTree]]:
        """The ensemble's and the explorer's losses, the new mean disagreement, and metrics."""
        # The posterior's probabilities are the mean of its samples, and teach with less noise.
        targets = outputs.latents.features, outputs.posterior.mean
        losses = {"ensemble": self.ensemble_loss(params["ensemble"], batch, *targets)}

        valid = batch.valid.ravel()
        every = state.params | params
        noise = self.explorer.rollout_noise(key, len(valid))
        rollout = self.explorer.imagine(every, flattened(outputs.latents), noise)
        spread = self.disagreement(state.params["ensemble"], rollout.features, rollout.actions)
        # Advantages are never scaled up, so a small reward would drown in the entropy's.
        now = jax.lax.stop_gradient(masked_mean(spread.mean(0), valid))
        before = state.findings["ensemble"]
        mean = jnp.where(before > 0, before + _MEAN_RATE * (now - before), now)
        actor_critic = self.explorer.actor_critic(
            every, state, rollout, spread / (mean + _TINY), valid
        )

        losses |= actor_critic.losses
        metrics = {f"loss/{name}": value for name, value in losses.items()}
        metrics |= actor_critic.metrics | {"ensemble/disagreement": now}
        return jnp.stack(list(losses.values())).sum(), (actor_critic, mean, metrics)

    def choose(
        self, policy: TrainState, features: jax.Array, keys: jax.Array, explore: bool, mask: Array
    ) -> jax.Array:
        for_task = super().choose(policy, features, keys, explore, mask)
        if not explore:
            return for_task
        if self.config.explores:
            noise = jax.vmap(self.explorer.action_noise)(keys)
            exploring = self.explorer.policy(policy.params, features, mask).sample(noise)
        else:
            exploring = jax.vmap(self._random_action)(keys, mask)
        return jnp.where(policy.scratch["fine_tunes"], for_task, exploring)

    def _random_action(self, key: jax.Array, mask: Array) -> jax.Array:
        action = self.spec.action
        uniform = jax.random.uniform(key, (action.size,), minval=-1)
        if action.choices:
            return Categoricals.from_logits(uniform, action.choices.counts, mask=mask).mode()
        return uniform


def _joined(features: jax.Array, action: jax.Array) -> jax.Array:
    return jnp.concatenate([features, action.clip(-1, 1)], -1)
