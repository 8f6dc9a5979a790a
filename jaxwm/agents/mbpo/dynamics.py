"""MBPO's learned model: an ensemble over one step, terminal states, and rollouts of the policy."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from jaxwm.agents.base import Metrics
from jaxwm.agents.parts.preprocessing import Transitions
from jaxwm.agents.parts.train_state import OptimiserConfig, TrainState, Updated
from jaxwm.agents.schedule import DONE
from jaxwm.aliases import Array, Params
from jaxwm.backend.control_flow import branch, map_rows
from jaxwm.errors import UserError
from jaxwm.integers import round_up
from jaxwm.nn import layers
from jaxwm.nn.distributions import Gaussian
from jaxwm.nn.heads import Features
from jaxwm.nn.layers import MLP, Activation, Network, Precision, Style
from jaxwm.nn.losses import masked_mean
from jaxwm.nn.normalisers import Normaliser
from jaxwm.settings import (
    FOR_COLLECTING,
    Batch,
    Count,
    Fraction,
    Layers,
    NonNegative,
    Period,
    Range,
    Several,
)

# A constant entry of the state must stay so in imagination: no input has ever had it otherwise.
_MIN_TARGET_STD = 1e-6
# A target gets a new scale once its deviation is this many times the old one.
_OUTGROWN = 3
_MIN_SCALED_VARIANCE = 0.25


@dataclasses.dataclass(frozen=True)
class DynamicsConfig:
    """The `agent.model` section."""

    # Networks in the ensemble.
    members: Several = 7
    # The number of members, with the least error on the holdout, that imagine.
    elites: Several = 5
    # The widths of each member's hidden layers.
    hidden: Layers = (200, 200, 200, 200)
    # The activation of each hidden layer.
    activation: Activation = "elu"
    # Steps in each member's minibatch.
    batch_size: Batch = 512
    # Minibatches in an epoch. They share a pool of as many steps as one member uses.
    epoch_batches: Batch = 64
    # The most epochs in one fit.
    epochs: Period = 500
    # A fit ends after this many epochs in a row in which no member has improved.
    patience: Period = 5
    # The share by which a member's holdout error must fall to count as improved.
    improvement: Fraction = 0.01
    # The share of all real steps, offline and online, that is never trained on.
    holdout: Fraction = 0.1
    # The most held-out steps that an epoch is judged on, from each source.
    holdout_size: Batch = 5000
    # Simulator steps between fits while collecting.
    refit_period: Annotated[Count, FOR_COLLECTING] = 1000
    # The weight of half the squared parameters in the loss.
    weight_decay: NonNegative = 1e-5
    optimiser: OptimiserConfig = OptimiserConfig(1e-3)
    # Standardises what the ensemble predicts, as its inputs always are.
    standardise_targets: bool = True
    # Weights each target's likelihood by its predicted variance to this power (Seitzer et al.
    # 2022). At 0, targets that are predicted well starve the others, such as a narrow reward.
    variance_power: Fraction = 0.0

    def check(self) -> None:
        """Refuses elites and a holdout that cannot be had."""
        if self.elites > self.members:
            raise UserError(f"agent.model.elites ({self.elites}) exceeds agent.model.members")
        if not 0.01 <= self.holdout <= 0.5:
            raise UserError(f"agent.model.holdout must be from 0.01 to 0.5, not {self.holdout}")


class Examples(NamedTuple):
    """What the ensemble is fitted to."""

    inputs: jax.Array  # [B, S + A].
    targets: jax.Array  # [B, S + 1]: the change of state, and the reward.
    known: jax.Array  # [B, S + 1]: zero for padding, and for a state that was not recorded.

    @classmethod
    def of(cls, steps: Transitions, is_unseen: jax.Array) -> "Examples":
        """The examples of real steps. `is_unseen`, [B], marks those whose next state is missing."""
        change = steps.next_obs.vector - steps.obs.vector
        known = jnp.c_[jnp.broadcast_to(~is_unseen[:, None], change.shape), jnp.ones(len(change))]
        inputs = jnp.c_[steps.obs.vector, steps.action]
        return cls(inputs, jnp.c_[change, steps.reward], known * steps.weight[:, None])


class Fit(NamedTuple):
    """A fit under way."""

    best: Params  # Each member's parameters at its least holdout error.
    errors: jax.Array  # Those errors, [M].
    epochs: jax.Array
    stalled: jax.Array  # Epochs since any member improved.


class Dynamics:
    """The ensemble, under the name `model`. Its inputs keep the scaling of its first fit."""

    def __init__(
        self, config: DynamicsConfig, state_size: int, action_size: int, precision: Precision
    ) -> None:
        self.config = config
        self._state_size = state_size
        self._input_size = state_size + action_size
        outputs = state_size + 1
        module = layers.GaussianEnsemble(config.hidden, outputs, config.activation, precision)
        self._network = Network(module)
        # One scaler holds the statistics of the inputs, and then those of the targets.
        self._scaled_size = self._input_size + (outputs if config.standardise_targets else 0)

    def init(self, state: TrainState, key: jax.Array) -> TrainState:
        """Adds the ensemble, its scaler and its elites."""
        config = self.config
        zero = jnp.zeros((), jnp.int32)
        params = self._network.init(key, jnp.zeros((config.members, 1, self._input_size)))
        return state.add_params(config.optimiser, model=params).with_entries(
            normalisers={"model": Normaliser.create((self._scaled_size,))},
            findings={"model": jnp.arange(config.elites)},
            scratch={"model": Fit(params, jnp.zeros(config.members), zero, zero)},
        )

    def predict(self, state: TrainState, inputs: jax.Array, members: Array = None) -> Gaussian:
        """What `members`, [M], or all, expect of `inputs`, [B, S + A] or [M, B, S + A]."""
        params = state.params["model"]
        params = params if members is None else layers.ensemble_members(params, members)
        of_inputs, of_targets = self._scalers(state.normalisers["model"])
        scaled = of_inputs.normalise_varying(inputs)
        for_each = jnp.broadcast_to(scaled, (len(params["low"]), *scaled.shape[-2:]))
        mean, std = self._network(params, for_each)
        if not of_targets:
            return Gaussian(mean, std)
        return Gaussian(mean * of_targets.std + of_targets.mean, std * of_targets.std)

    def _scalers(self, scaler: Normaliser) -> tuple[Normaliser, Gaussian | None]:
        """The inputs' part of `scaler`, and the targets' mean and scale if it has those."""
        of_inputs, of_targets = scaler.split(self._input_size)
        if not self.config.standardise_targets:
            return of_inputs, None
        return of_inputs, Gaussian(of_targets.mean, of_targets.scale(_MIN_TARGET_STD))

    def _rescale_outgrown(self, state: TrainState, examples: Examples) -> TrainState:
        """Gives a new scale to each target that has outgrown its own, and learns that one afresh.

        A sparse reward, or a door that the dataset never opens, is constant in the first fit.
        """
        scaler = state.normalisers["model"]
        _, of_targets = scaler.split(self._input_size)
        squares = (examples.targets - of_targets.mean) ** 2
        variance = jax.vmap(masked_mean, 1)(squares, examples.known)
        is_outgrown = variance > (_OUTGROWN * of_targets.scale(_MIN_TARGET_STD)) ** 2
        variance = jnp.where(is_outgrown, variance, of_targets.variance)
        scaler = scaler._replace(variance=scaler.variance.at[self._input_size :].set(variance))
        # Its old, narrow Gaussian would give gradients so large that Adam stalled after them.
        params = layers.reset_outputs(state.params["model"], is_outgrown)
        fit = state.scratch["model"]
        fit = fit._replace(best=layers.reset_outputs(fit.best, is_outgrown))
        return state.with_entries(
            params={"model": params}, normalisers={"model": scaler}, scratch={"model": fit}
        )

    def sample(self, state: TrainState, inputs: jax.Array, key: jax.Array) -> jax.Array:
        """A sample, [B, S + 1], for each of `inputs`, [B, S + A], from a random elite.

        The rows are dealt out among the elites, so each costs one network and not all of them.
        """
        elites = state.findings["model"]
        count = len(inputs)
        order_key, noise_key = jax.random.split(key)
        order = jax.random.permutation(order_key, round_up(count, len(elites)))
        dealt = self.predict(state, inputs[order.reshape(len(elites), -1) % count], elites)
        noise = jax.random.normal(noise_key, dealt.mean.shape)
        samples = dealt.sample(noise).reshape(len(order), -1)
        return jnp.zeros_like(samples).at[order].set(samples, unique_indices=True)[:count]

    def epoch(
        self, state: TrainState, pool: Examples, holdout: Examples, key: jax.Array
    ) -> Updated:
        """One epoch of a fit. The last restores each member's best weights."""
        config = self.config
        scaler = state.normalisers["model"]
        is_first = scaler.rows == 0
        columns = jnp.c_[pool.inputs, pool.targets][:, : self._scaled_size]
        scaler = scaler.update(columns, (pool.known[:, -1] > 0) & is_first)
        if state.scales.vectors:
            # The run's scales go on moving, which would show hugely in an input of little spread.
            floored = scaler.variance.at[: self._state_size].max(_MIN_SCALED_VARIANCE)
            scaler = scaler._replace(variance=floored)
        state = state.with_entries(normalisers={"model": scaler})
        if config.standardise_targets:
            state = self._rescale_outgrown(self._rescale_outgrown(state, pool), holdout)
            scaler = state.normalisers["model"]
        fit = state.scratch["model"]
        # Untrained weights are never the best, however little the first epochs gain on them.
        before = branch(
            (fit.epochs == 0) & ~is_first,
            lambda: self._errors(state, holdout),
            lambda: jnp.full_like(fit.errors, jnp.inf),
        )
        start = fit._replace(best=state.params["model"], errors=before)
        fit = optax.tree.where(fit.epochs == 0, start, fit)

        def step(trained: TrainState, rows: jax.Array) -> tuple[TrainState, jax.Array]:
            batch = jax.tree.map(lambda x: x[rows], pool)
            loss, grads = jax.value_and_grad(self.loss)(trained.params["model"], scaler, batch)
            return trained.apply_gradients_apart(config.optimiser, model=grads), loss

        shape = config.epoch_batches, config.members, config.batch_size
        state, losses = state.scan(step, jax.random.randint(key, shape, 0, len(pool.inputs)))

        errors = self._errors(state, holdout)
        improved = errors < (1 - config.improvement) * fit.errors
        best, least = jax.vmap(optax.tree.where)(improved, (state.params["model"], errors), fit[:2])
        epochs = fit.epochs + 1
        stalled = jnp.where(improved.any(), 0, fit.stalled + 1)
        is_done = (stalled >= config.patience) | (epochs >= config.epochs)
        state = state.with_entries(
            params={"model": optax.tree.where(is_done, best, state.params["model"])},
            findings={"model": jnp.argsort(least)[: config.elites]},
            scratch={"model": Fit(best, least, epochs * ~is_done, stalled * ~is_done)},
        )
        loss = losses.mean() / config.members
        return state, {"loss/model": loss, "model/holdout_error": errors.mean(), DONE: is_done}

    def loss(self, params: Params, scaler: Normaliser, batch: Examples) -> jax.Array:
        """Twice the negative log-likelihood of `batch`, [M, B, ...], summed over members."""
        of_inputs, of_targets = self._scalers(scaler)
        predicted = self._network(params, of_inputs.normalise_varying(batch.inputs))
        targets = batch.targets
        if of_targets:
            targets = (targets - of_targets.mean) / of_targets.std
        nll = layers.twice_nll(predicted, targets)
        if power := self.config.variance_power:
            nll *= jax.lax.stop_gradient(predicted.std) ** (2 * power)
        decay = self.config.weight_decay / 2 * optax.tree.norm(params, squared=True)
        bounds = layers.bound_penalty(params)
        return jax.vmap(masked_mean)(nll, batch.known).sum() + bounds + decay

    def assess(self, state: TrainState, examples: Examples, units: Array = 1.0) -> Metrics:
        """The elites' errors in `units`, [S + 1], and the disagreement that penalties use."""
        mean, std = self.predict(state, examples.inputs, state.findings["model"])
        known = examples.known
        of_mean = ((units * (mean - examples.targets)) ** 2).mean(0)
        of_sample = of_mean + ((units * std) ** 2).mean(0)
        disagreement = layers.disagreement(self.predict(state, examples.inputs).mean)
        return {
            "state_error": masked_mean(of_mean[:, :-1], known[:, :-1]),
            "reward_error": masked_mean(of_mean[:, -1], known[:, -1]),
            "sampled_state_error": masked_mean(of_sample[:, :-1], known[:, :-1]),
            "sampled_reward_error": masked_mean(of_sample[:, -1], known[:, -1]),
            "disagreement": masked_mean(disagreement, known[:, -1]),
        }

    def _errors(self, state: TrainState, examples: Examples) -> jax.Array:
        """Each member's mean squared error, [M], in the units that it is trained in."""
        errors = self.predict(state, examples.inputs).mean - examples.targets
        if of_targets := self._scalers(state.normalisers["model"])[1]:
            errors /= of_targets.std
        return jax.vmap(masked_mean, (0, None))(errors**2, examples.known)


# Learns which states are terminal, for a task that has no rule.

# A warm start takes it with the `model`.
ENDINGS = "model.endings"
# Until it has seen one, it takes no state for terminal.
_INITIAL_LOGIT = -4.0


class Endings:
    """A classifier of states, which is fitted beside the ensemble and with its settings."""

    def __init__(self, config: DynamicsConfig) -> None:
        self._config = config
        self._network = Network(MLP(config.hidden[:2], 1, Style(config.activation)))

    def init(self, state: TrainState, example: jax.Array, key: jax.Array) -> TrainState:
        """Adds the parameters, for states like `example`, [1, S]."""
        return state.add_params(
            self._config.optimiser, **{ENDINGS: self._network.init(key, example)}
        )

    def is_terminal(self, state: TrainState, states: jax.Array) -> jax.Array:
        """Whether each of `states`, [N, S], is likely to be terminal: bool [N]."""
        return self._logit(state.params[ENDINGS], states) > 0

    def epoch(self, state: TrainState, pool: Transitions, key: jax.Array) -> Updated:
        """As many steps as an epoch of the ensemble has, on minibatches of `pool`."""
        config = self._config

        def loss(params: Params, rows: jax.Array) -> jax.Array:
            logit = self._logit(params, pool.next_obs.vector[rows])
            error = optax.sigmoid_binary_cross_entropy(logit, pool.is_terminal[rows])
            return masked_mean(error, pool.weight[rows])

        def step(trained: TrainState, rows: jax.Array) -> tuple[TrainState, jax.Array]:
            error, grads = jax.value_and_grad(loss)(trained.params[ENDINGS], rows)
            return trained.apply_gradients_apart(config.optimiser, **{ENDINGS: grads}), error

        shape = config.epoch_batches, config.batch_size
        state, errors = state.scan(step, jax.random.randint(key, shape, 0, len(pool.weight)))
        return state, {"loss/endings": jnp.mean(errors)}

    def _logit(self, params: Params, states: jax.Array) -> jax.Array:
        return self._network(params, states)[..., 0] + _INITIAL_LOGIT


# Short rollouts of the policy in the learned model, and the buffer that holds them.

# Larger values are taken for a model that has diverged. Their squares still fit in float32.
_LARGEST = 1e12

_Steps = TypeVar("_Steps")


@dataclasses.dataclass(frozen=True)
class ImaginationConfig:
    """The `agent.imagination` section."""

    # Real states from which one round imagines.
    starts: Annotated[int, Range(1, 10**8)] = 100_000
    # Steps imagined from each real state.
    horizon: Several = 5
    # Simulator steps, or offline updates, between rounds of imagination.
    period: Count = 250
    # The buffer of imagined steps has room for this many rounds.
    rounds_kept: Several = 1
    # Takes this times the ensemble's disagreement from imagined rewards.
    reward_penalty: NonNegative = 0.0
    # Weights an imagined step by 1 / (1 + this times the ensemble's disagreement) in the losses.
    weight_penalty: NonNegative = 0.0
    # Ends a rollout, without a terminal, before the first step with more disagreement than this.
    threshold: NonNegative | None = None

    @property
    def needs_disagreement(self) -> bool:
        """Whether any penalty is on."""
        return bool(self.reward_penalty or self.weight_penalty) or self.threshold is not None


class Imagined(NamedTuple):
    """The buffer: `used` steps, newest first, and then unused room."""

    steps: Transitions
    used: jax.Array

    @classmethod
    def empty(cls, config: ImaginationConfig, state_size: int, action_size: int) -> "Imagined":
        """A buffer with room for `rounds_kept` rounds."""
        size = config.starts * config.horizon * config.rounds_kept
        state = Features(jnp.zeros((size, state_size)))
        zeros = jnp.zeros(size)
        steps = Transitions(state, jnp.zeros((size, action_size)), zeros, state, zeros > 0, zeros)
        return cls(steps, jnp.zeros((), jnp.int32))

    def extended(self, steps: Transitions) -> "Imagined":
        """The buffer with those `steps` that have a weight, in place of the oldest."""
        joined = joined_steps(steps, self.steps)
        size = len(self.steps.weight)
        is_used = joined.weight > 0
        (kept,) = jnp.nonzero(is_used, size=size)
        count = jnp.minimum(is_used.sum(), size)
        steps = jax.tree.map(lambda x: x[kept], joined)
        return Imagined(steps._replace(weight=steps.weight * (jnp.arange(size) < count)), count)

    def sample(self, size: int, key: jax.Array) -> Transitions:
        """Draws steps uniformly, with replacement. From an empty buffer, they have no weight."""
        rows = jax.random.randint(key, (size,), 0, self.used)
        return jax.tree.map(lambda x: x[rows], self.steps)


def joined_steps(*batches: _Steps) -> _Steps:
    """One batch after another."""
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *batches)


def imagine(
    config: ImaginationConfig,
    dynamics: Dynamics,
    state: TrainState,
    policy: Callable[[jax.Array, jax.Array], jax.Array],
    terminates: Callable[[jax.Array], jax.Array],
    starts: jax.Array,
    key: jax.Array,
) -> tuple[Transitions, Metrics]:
    """`horizon` steps from each of `starts`, [N, S], as [horizon * N, ...].

    `policy(states, key)` samples actions, and `terminates(states)` is bool [N]. The step that
    terminates a rollout is kept, and those after it have no weight.
    """

    def disagreement(inputs: jax.Array) -> jax.Array:
        return layers.disagreement(dynamics.predict(state, inputs).mean)

    def step(carry: tuple[jax.Array, jax.Array], key: jax.Array) -> tuple[tuple, tuple]:
        obs, alive = carry
        action_key, model_key = jax.random.split(key)
        action = policy(obs, action_key)
        inputs = jnp.c_[obs, action]
        spread = jnp.zeros(len(obs))
        outcome = dynamics.sample(state, inputs, model_key)
        if config.needs_disagreement:
            spread = map_rows(disagreement, inputs)
        is_broken = alive & ~(jnp.abs(jnp.c_[outcome, spread]) < _LARGEST).all(-1)
        alive &= ~is_broken
        if config.threshold is not None:
            alive &= spread <= config.threshold
        outcome = jnp.where(alive[:, None], outcome, 0)
        spread = jnp.where(alive, spread, 0)

        next_obs = obs + outcome[:, :-1]
        reward = outcome[:, -1] - config.reward_penalty * spread
        ends = terminates(next_obs)
        weight = alive / (1 + config.weight_penalty * spread)
        steps = Transitions(Features(obs), action, reward, Features(next_obs), ends, weight)
        return (next_obs, alive & ~ends), (steps, spread, is_broken)

    start = starts, jnp.ones(len(starts), bool)
    _, results = jax.lax.scan(step, start, jax.random.split(key, config.horizon))
    steps, spread, is_broken = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), results)
    is_used = steps.weight > 0
    metrics = {
        "imagination/length": is_used.sum() / len(starts),
        "imagination/reward": masked_mean(steps.reward, is_used),
        "imagination/diverged": is_broken.sum(),
    }
    if config.needs_disagreement:
        metrics["imagination/disagreement"] = masked_mean(spread, is_used)
    return steps, metrics
