"""The fitted members as one world model, with its intervals."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxwm.agents.base import Arrays, Outcome, Predictor
from jaxwm.agents.parts.preprocessing import Preprocessor
from jaxwm.agents.sysid.model import Constants, StateSpace, product, with_one
from jaxwm.aliases import Params, PyTree

#: Intervals have one width for the horizons between each two powers of 2.
OCTAVES = 16
#: A normal distribution has 90% of its mass within this many deviations.
NORMAL_90 = 1.645


class Intervals(NamedTuple):
    """How far off a prediction may be, in standardised units."""

    errors: jax.Array  # [OCTAVES, P], the root mean square on rows that a member has left out.
    factor: jax.Array  # [P], with which 90% of those rows are covered.

    def half_widths(self, horizon: jax.Array, spread: jax.Array) -> jax.Array:
        """[N, P], where members have this deviation, [N, P]. It grows beyond the log's range."""
        return self.factor * jnp.sqrt(self.errors[octave(horizon)] ** 2 + spread**2)


class Ensemble(NamedTuple):
    """K members, and how far off their mean may be."""

    members: Params  # [K, ...].
    intervals: Intervals


class Simulator(NamedTuple):
    """All that predicts."""

    constants: Constants
    chosen: Ensemble
    linear: Ensemble
    is_linear: jax.Array  # Whether the two are the same.


class Belief(NamedTuple):
    """N states. Every value is standardised."""

    states: jax.Array  # [N, K, X].
    outputs: jax.Array  # [N, memory, P], real or predicted.
    inputs: jax.Array  # [N, memory, M].
    action: jax.Array  # [N, M], not standardised: the next one, or until that is known the last.
    horizon: jax.Array  # [N], the steps since a real reading.
    error: jax.Array  # [N, P], in half widths. A sample keeps one, since real errors persist.


def octave(horizon: jax.Array) -> jax.Array:
    """0 for a horizon of up to 1, 1 for 2 and 3, 2 for 4 to 7, and so on."""
    return jnp.minimum(31 - jax.lax.clz(jnp.maximum(horizon, 1).astype(jnp.int32)), OCTAVES - 1)


def _trimmed_mean(values: jax.Array) -> jax.Array:
    """Over [K, ...], without the two extremes. Far from its data, a member may run away."""
    if len(values) < 3:
        return values.mean(0)
    return (values.sum(0) - values.max(0) - values.min(0)) / (len(values) - 2)


class SysIDPredictor(Predictor):
    """It estimates a state from the newest rows. Before the first, it assumes the likeliest."""

    lacks_rewards = "it has learnt only a log's outputs, so give `plan` a cost"
    has_intervals = has_doubt = True

    def __init__(self, model: StateSpace, vectors: Preprocessor) -> None:
        self._model = model
        self._vectors = vectors

    def weights(self, state: PyTree) -> Simulator:
        return state.simulator

    def observe(
        self, weights: Simulator, observation: Arrays, latent: PyTree, action: PyTree, key: PyTree
    ) -> Belief:
        model, constants = self._model, weights.constants
        reading = constants.outputs(self._vectors.vector(observation, batch_rank=1))
        count, size = reading.shape
        if latent is None:
            past = product(with_one(reading), constants.backcast).reshape(count, model.memory, -1)
            outputs, inputs = _pushed(jnp.roll(past[..., :size], 1, 1), reading), past[..., size:]
            action = inputs[:, -1] * constants.input_std + constants.input_mean
        else:
            outputs = _pushed(latent.outputs, reading)
            inputs = _pushed(latent.inputs, constants.inputs(action))
        summary = model.summarise(constants, outputs, inputs)
        states = jax.vmap(model.encode, (0, None), 1)(weights.chosen.members, summary)
        horizon = jnp.zeros(count, jnp.int32)
        return Belief(states, outputs, inputs, action, horizon, jnp.zeros_like(reading))

    def step(self, weights: Simulator, latent: Belief, action: jax.Array, key: PyTree) -> Outcome:
        inputs = _pushed(latent.inputs, weights.constants.inputs(action))
        acting = inputs[:, -1 - self._model.structure.delay]
        each = jax.vmap(self._model.step, (0, None, 1, None), 1)
        states = each(weights.chosen.members, weights.constants.rate, latent.states, acting)
        error = latent.error
        if key is not None:
            error = jnp.where(error == 0, jax.random.normal(key, error.shape) / NORMAL_90, error)
        after = Belief(states, latent.outputs, inputs, action, latent.horizon + 1, error)
        after = after._replace(outputs=_pushed(latent.outputs, self._reading(weights, after)))
        return Outcome(after, jnp.zeros(len(action)), jnp.ones(len(action)))

    def before(self, latent: Belief, action: jax.Array) -> Belief:
        return latent._replace(action=action)

    def features(self, latent: Belief) -> jax.Array:
        return latent.states.reshape(len(latent.states), -1)

    def decode(self, weights: Simulator, latent: Belief) -> Arrays:
        constants = weights.constants
        reading = self._reading(weights, latent)
        return self._vectors.split(reading * constants.output_std + constants.output_mean)

    def half_widths(self, weights: Simulator, latent: Belief) -> Arrays:
        spread = self._readings(weights, latent).std(0)
        widths = weights.chosen.intervals.half_widths(latent.horizon, spread)
        return self._vectors.split(widths * weights.constants.output_std)

    def doubt(self, weights: Simulator, latent: Belief, action: jax.Array) -> jax.Array:
        after = self.step(weights, latent, action, None).latent
        return self._readings(weights, after).var(0).mean(-1)

    def as_linear(self, weights: Simulator) -> Simulator:
        return weights._replace(chosen=weights.linear)

    def describe(self, weights: Simulator) -> str:
        states = self._model.structure.states
        size = f"{states} state{'s' * (states > 1)}"
        if weights.is_linear:
            return f"The model is linear, with {size}: networks did no better in cross-validation."
        return (
            f"The model has {size} and small networks, which beat a linear one in cross-validation."
        )

    def _readings(self, weights: Simulator, latent: Belief) -> jax.Array:
        """[K, N, P]."""
        direct = weights.constants.inputs(latent.action)[:, : self._model.direct]
        return jax.vmap(self._model.read, (0, 1, None))(
            weights.chosen.members, latent.states, direct
        )

    def _reading(self, weights: Simulator, latent: Belief) -> jax.Array:
        readings = self._readings(weights, latent)
        widths = weights.chosen.intervals.half_widths(latent.horizon, readings.std(0))
        return _trimmed_mean(readings) + latent.error * widths


def _pushed(rows: jax.Array, newest: jax.Array) -> jax.Array:
    return jnp.concatenate([rows[:, 1:], newest[:, None]], 1)
