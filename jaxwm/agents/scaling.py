"""Makes an agent independent of units: it learns from scaled data, and answers in the user's."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Annotated

import jax
import jax.numpy as jnp

from jaxwm.agents.base import (
    Agent,
    Arrays,
    Decided,
    Evaluation,
    MaskedMetric,
    Metrics,
    Outcome,
    Prediction,
    Predictor,
    Report,
)
from jaxwm.agents.parts.train_state import TrainState, Updated
from jaxwm.agents.schedule import Budget, Job, Phase, Update
from jaxwm.aliases import PyTree
from jaxwm.data.rows import Rows
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.nn.normalisers import RewardScale, Scales, VectorScale
from jaxwm.settings import FOR_VECTORS, Needs

_IF_REWARDED = Needs("agent.learns_from_rewards", "this agent does not learn from rewards")


@dataclasses.dataclass(frozen=True)
class ScalingConfig:
    """The `scaling` section of a config."""

    # Standardises each reading of an observation. By default it does, except for a published
    # preset on its paper's benchmark, and for an agent of your own.
    observations: Annotated[bool | None, FOR_VECTORS] = None
    # Scales rewards to about 1 for each simulator step at most, with the same default.
    rewards: Annotated[bool | None, _IF_REWARDED] = None


class ScaledAgent(Agent):
    """Another agent, with all its inputs scaled. Its state's `scales` follow the batches."""

    def __init__(self, agent: Agent, config: ScalingConfig, spec: Spec, action_repeat: int) -> None:
        self.agent = agent
        self.stored_extras = agent.stored_extras
        self.start_extras = agent.start_extras
        self.scores_episodes = agent.scores_episodes
        self.context_episodes = agent.context_episodes
        self.reward_metrics = agent.reward_metrics
        readings = [x for x in (*spec.entries, *spec.privileged) if x.kind == "vector"]
        self._sizes = {x.key: x.shape[0] for x in readings if config.observations}
        self._scales_rewards = config.rewards
        self._action_repeat = action_repeat
        # Each is compiled once, and found again by its identity.
        self._in_own_units = functools.cache(_in_own_units)

    def init(self, key: jax.Array) -> TrainState:
        state = self.agent.init(key)
        if not isinstance(state, TrainState):
            raise UserError(
                "scaling.observations and scaling.rewards need an agent whose state is a "
                f"jaxwm.extend.TrainState, and not a {type(state).__name__}"
            )
        vectors = {name: VectorScale.create(size) for name, size in self._sizes.items()}
        reward = RewardScale.create() if self._scales_rewards else None
        return state._replace(scales=Scales(vectors, reward))

    def update(self, state: TrainState, batch: PyTree, key: jax.Array) -> Updated:
        return self._run(self.agent.update, True, False, state, batch, key)

    def start_from(self, state: TrainState, rows: Rows) -> TrainState:
        return self.agent.start_from(state, rows)

    def phases(self, budget: Budget) -> list[Phase]:
        return [
            dataclasses.replace(phase, jobs=[self._scaled_job(job) for job in phase.jobs])
            for phase in self.agent.phases(budget)
        ]

    def _scaled_job(self, job: Job) -> Job:
        draws = job.listed_draws
        moves_scales = job.moves_scales and all(x.source != "holdout" for x in draws)
        is_on_policy = any(draw.kind == "rollout" for draw in draws)
        function = functools.partial(self._run, job.function, moves_scales, is_on_policy)
        return dataclasses.replace(job, function=function)

    def _run(
        self,
        function: Update,
        moves_scales: bool,
        is_on_policy: bool,
        state: TrainState,
        batch: PyTree,
        key: jax.Array,
    ) -> Updated:
        """`function` on the scaled batch, after the scales have taken that in."""
        parts = [batch] if isinstance(batch, Rows) else list(batch.values())
        scales = used = self._moved(state.scales, parts) if moves_scales else state.scales
        if is_on_policy:
            # A rollout is seen as it was when the policy acted, unless that was blind.
            vectors = {
                name: jax.tree.map(
                    functools.partial(jnp.where, old.moments.rows > 0), old, scales.vectors[name]
                )
                for name, old in state.scales.vectors.items()
            }
            used = scales._replace(vectors=vectors)
        state, metrics = function(state._replace(scales=used), _scaled(used, batch), key)
        return state._replace(scales=scales), self._in_reward_units(metrics, scales)

    def _moved(self, scales: Scales, batches: Sequence[Rows]) -> Scales:
        vectors, reward = scales
        limits = self._action_repeat, self.agent.reward_limit
        for rows in batches:
            vectors = {k: x.update(rows.observation[k], rows.valid) for k, x in vectors.items()}
            reward = reward and reward.update(rows.reward, rows.valid & ~rows.is_first, *limits)
        return Scales(vectors, reward)

    def _in_reward_units(self, metrics: Metrics, scales: Scales) -> Metrics:
        def restored(metric: PyTree) -> PyTree:
            if isinstance(metric, MaskedMetric):
                return metric._replace(value=restored(metric.value))
            return metric * scales.reward_unit

        return {k: restored(x) if k in self.reward_metrics else x for k, x in metrics.items()}

    def policy(self, state: TrainState) -> PyTree:
        return self.agent.policy(state._replace(scales=Scales())), state.scales

    def initial_carry(self, count: int) -> PyTree:
        return self.agent.initial_carry(count)

    def with_action(self, carry: PyTree, action: jax.Array) -> PyTree:
        return self.agent.with_action(carry, action)

    def is_reward(self, extra: str) -> bool:
        return self.agent.is_reward(extra)

    def act(
        self, policy: PyTree, carry: PyTree, observation: Arrays, key: jax.Array, explore: bool
    ) -> Decided:
        policy, scales = _unpacked(policy)
        action, carry, extras = self.agent.act(
            policy, carry, scales.apply(observation), key, explore
        )
        if "predicted_reward" in extras:
            extras = extras | {"predicted_reward": extras["predicted_reward"] * scales.reward_unit}
        return action, carry, extras

    def embed(self, policy: PyTree, steps: Rows, key: jax.Array) -> jax.Array:
        policy, scales = _unpacked(policy)
        return self.agent.embed(policy, _scaled(scales, steps), key)

    def predictor(self) -> Predictor | None:
        predictor = self.agent.predictor()
        return predictor and ScaledPredictor(predictor)

    @property
    def has_report(self) -> bool:
        return self.agent.has_report

    def report(self, state: TrainState, evaluation: Evaluation) -> Report:
        def compile_scaled(function: Callable) -> Callable:
            return evaluation.compile(self._in_own_units(function))

        return self.agent.report(state, evaluation._replace(compile=compile_scaled))


class ScaledPredictor(Predictor):
    """The model of a `ScaledAgent`, which takes and gives the environment's units."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self.lacks_observations = predictor.lacks_observations
        self.lacks_rewards = predictor.lacks_rewards
        self.predicts_features = predictor.predicts_features
        self.has_doubt = predictor.has_doubt
        self.block = predictor.block

    def weights(self, state: TrainState) -> PyTree:
        return self._predictor.weights(state._replace(scales=Scales())), state.scales

    def observe(
        self, weights: PyTree, observation: Arrays, latent: PyTree, action: PyTree, key: PyTree
    ) -> PyTree:
        weights, scales = _unpacked(weights)
        return self._predictor.observe(weights, scales.apply(observation), latent, action, key)

    def step(self, weights: PyTree, latent: PyTree, action: jax.Array, key: PyTree) -> Outcome:
        weights, scales = _unpacked(weights)
        outcome = self._predictor.step(weights, latent, action, key)
        return outcome._replace(reward=outcome.reward * scales.reward_unit)

    def features(self, latent: PyTree) -> jax.Array:
        return self._predictor.features(latent)

    def distance_to(self, weights: PyTree, goal: Arrays) -> Callable[[PyTree], jax.Array]:
        weights, scales = _unpacked(weights)
        return self._predictor.distance_to(weights, scales.apply(goal))

    def doubt(self, weights: PyTree, latent: PyTree, action: jax.Array) -> jax.Array:
        return self._predictor.doubt(_unpacked(weights)[0], latent, action)

    def decode(self, weights: PyTree, latent: PyTree) -> Arrays:
        weights, scales = _unpacked(weights)
        return scales.restore(self._predictor.decode(weights, latent))


def _unpacked(selected: tuple[PyTree, Scales]) -> tuple[PyTree, Scales]:
    """The agent's own weights, and the scales. Weights that are a `TrainState` get those too."""
    own, scales = selected
    return own._replace(scales=scales) if isinstance(own, TrainState) else own, scales


def _scaled(scales: Scales, tree: PyTree) -> PyTree:
    """`tree` with all its `Rows` scaled. Padding stays zero, and so cannot overflow."""

    def scaled(rows: Rows) -> Rows:
        observation = {
            key: jnp.where(rows.valid[..., None], x, 0) if key in scales.vectors else x
            for key, x in scales.apply(rows.observation).items()
        }
        return rows._replace(observation=observation, reward=scales.apply_to_reward(rows.reward))

    return _map_over(Rows, scaled, tree)


def _in_own_units(function: Callable) -> Callable:
    """A report's `function(state, ...)`, for `Rows` and `Prediction`s in the user's units."""

    def converting(state: PyTree, *arguments: PyTree) -> PyTree:
        if not isinstance(state, TrainState):
            return function(state, *arguments)
        scales = state.scales

        def restored(x: Prediction) -> Prediction:
            return Prediction(scales.restore(x.observation), x.reward * scales.reward_unit)

        return _map_over(Prediction, restored, function(state, *_scaled(scales, arguments)))

    return converting


def _map_over(kind: type, function: Callable, tree: PyTree) -> PyTree:
    def is_one(x: PyTree) -> bool:
        return isinstance(x, kind)

    return jax.tree.map(lambda x: function(x) if is_one(x) else x, tree, is_leaf=is_one)
