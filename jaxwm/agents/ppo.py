"""Proximal policy optimisation (Schulman et al. 2017), with the details of Huang et al. 2022."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp

from jaxwm.agents.base import Arrays, Loss
from jaxwm.agents.parts.model_free import ModelFree, ModelFreeConfig
from jaxwm.agents.parts.train_state import Normalisers, OptimiserConfig, TrainState, Updated
from jaxwm.agents.schedule import UPDATE, Budget, Job, Phase
from jaxwm.aliases import Params, PyTree
from jaxwm.backend.control_flow import map_rows
from jaxwm.data.rows import Rows
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.nn import losses
from jaxwm.nn.distributions import Categoricals, Gaussian, draw_each
from jaxwm.nn.heads import ActorNetwork, Critics, Features, NetworkConfig
from jaxwm.nn.layers import Network
from jaxwm.nn.losses import masked_mean, standardised
from jaxwm.nn.normalisers import Normaliser
from jaxwm.settings import Batch, Fraction, Needs, NonNegative, Several

_GAIN = math.sqrt(2)
_REWARD_LIMIT = 10.0
_MIN_RETURN_STD = 1e-4
_REPLAY_KEYS = ("updates", "updates_per_call", "batch_size")
_IF_CONTINUOUS = Needs("spec.action.choices", "actions are discrete", one_of=(None,))


@dataclasses.dataclass(frozen=True)
class PPOConfig(ModelFreeConfig):
    """The settings of PPO. One update is all the epochs on a rollout of `schedule.every` steps."""

    # The discount per decision.
    discount: Fraction = 0.99
    # Lambda, of generalised advantage estimation.
    gae_lambda: Fraction = 0.95
    # Passes over a rollout, each in a new order.
    epochs: Several = 10
    # Steps in a minibatch. Those left over sit an epoch out.
    minibatch: Batch = 64
    # How far the ratio of new to old probability may move from 1 and still gain.
    ratio_clip: NonNegative = 0.2
    # How far a value may move from its old estimate and still gain.
    value_clip: NonNegative | None = 0.2
    # The weight of the squared error of the value.
    value_weight: NonNegative = 0.25
    # The weight of the policy's entropy.
    entropy_weight: NonNegative = 0.0
    # Divides rewards by the deviation of the discounted return so far, and clips them to 10.
    scale_rewards: bool = True
    # Acts with the tanh of a continuous sample. Otherwise the sample is clipped.
    squash: Annotated[bool, _IF_CONTINUOUS] = False
    # The logarithm of a continuous policy's deviation at the start.
    initial_log_std: Annotated[float, _IF_CONTINUOUS] = 0.0
    actor: NetworkConfig = NetworkConfig((64, 64), "tanh")
    critic: NetworkConfig = NetworkConfig((64, 64), "tanh")
    optimiser: OptimiserConfig = OptimiserConfig(epsilon=1e-5, clip=0.5, decay="linear")

    def build(self, spec: Spec) -> "PPO":
        return PPO(self, spec)

    def unused(self, spec: Spec) -> dict[str, str]:
        keys = dict.fromkeys(
            [*(f"schedule.{key}" for key in _REPLAY_KEYS), "replay.capacity"],
            "PPO learns from rollouts; see schedule.every, agent.epochs and agent.minibatch",
        )
        return super().unused(spec) | keys


class Experience(NamedTuple):
    """The steps of a rollout, [B, ...], with all that stays fixed during its epochs."""

    raw: Features
    sample: jax.Array  # The action before it was clipped or squashed.
    log_probability: jax.Array
    value: jax.Array
    advantage: jax.Array
    weight: jax.Array


class PPO(ModelFree):
    """The agent. Its actor and critic share an optimiser, and no parameters."""

    def __init__(self, config: PPOConfig, spec: Spec) -> None:
        super().__init__(config, spec)
        self.config = config
        self._choices = spec.action.choices
        if not self._choices:
            self.acting_params += ("log_std",)
        self._trained = (*self.acting_params, "critic_trunk", "critic")
        self.stored_extras = {"sample": (spec.action.size,), "log_probability": ()}
        self._actor = Network(
            ActorNetwork(config.actor, spec.action.size, config.precision, gain=_GAIN)
        )
        self._critic = Network(Critics(config.critic, config.precision, gain=_GAIN))

    def init(self, key: jax.Array) -> TrainState:
        keys = jax.random.split(key, 4)
        state = self.inputs.initial_state()
        trunk, obs = self.inputs.init_trunk(keys[0])
        params = {
            "trunk": trunk,
            "actor": self._actor.init(keys[1], obs),
            "log_std": jnp.full(self.spec.action.size, self.config.initial_log_std, jnp.float32),
            "critic_trunk": self.inputs.init_trunk(keys[2])[0],
            "critic": self._critic.init(keys[3], obs),
        }
        if self.config.scale_rewards:
            state = state.with_entries(normalisers={"return": Normaliser.create(())})
        trained = {name: params[name] for name in self._trained}
        return state.add_params(self.config.optimiser, **trained)

    def phases(self, budget: Budget) -> list[Phase]:
        """The normaliser is refreshed after each update, so that a rollout sees only one."""
        budget.require_online("PPO")
        if budget.schedule.random_steps:
            raise UserError("PPO learns from its own actions, so schedule.random_steps must be 0")
        jobs = [self.job(budget), *self.inputs.online_jobs(budget, budget.schedule.every)]
        return [*self.inputs.phases_before(budget), Phase("online", jobs, budget.steps, True)]

    def job(self, budget: Budget) -> Job:
        """The update, and what it is given."""
        if budget.has_dataset and not self.config.keeps_dataset:
            raise UserError("PPO cannot learn from a dataset; BC and GAIL can")
        return budget.on_rollouts(UPDATE, self.update, budget.schedule.every, self.inputs.length)

    def distribution(self, params: Params, obs: Features) -> Gaussian | Categoricals:
        """The policy, before any clipping or squashing, which cancels in a ratio."""
        output = self._actor(params["actor"], obs)
        if self._choices:
            return Categoricals.from_logits(output, self._choices.counts, mask=obs.mask)
        return Gaussian(output, jnp.broadcast_to(jnp.exp(params["log_std"]), output.shape))

    def decide(
        self, params: Params, obs: Features, key: jax.Array, explore: bool
    ) -> tuple[jax.Array, Arrays]:
        policy = self.distribution(params, obs)
        draw = jax.random.gumbel if self._choices else jax.random.normal
        noise = draw_each(draw, key, self.spec.action.size)
        sample = policy.sample(noise) if explore else policy.mode()
        squashes = self.config.squash and not self._choices
        action = jnp.tanh(sample) if squashes else jnp.clip(sample, -1, 1)
        extras = {"sample": sample, "log_probability": policy.log_probability(sample)}
        return action, extras if explore else {}

    def update(self, state: TrainState, batch: PyTree, key: jax.Array) -> Updated:
        return self.learn(state, batch, batch.reward[:, -1], key)

    def learn(self, state: TrainState, rollout: Rows, reward: jax.Array, key: jax.Array) -> Updated:
        """All the epochs on a `rollout`, [B, length, ...], that earned `reward`, [B]."""
        config = self.config
        order_key, crop_key = jax.random.split(key)
        state, experience = self._prepare(state, rollout, reward)
        size = min(config.minibatch, len(reward))
        orders = _shuffled(order_key, config.epochs, len(reward))
        minibatches = orders[:, : len(reward) - len(reward) % size].reshape(-1, size)

        def step(state: TrainState, inputs: tuple[jax.Array, jax.Array]) -> Updated:
            rows, key = inputs
            steps = jax.tree.map(lambda x: x[rows], experience)
            params = state.select(*self._trained)
            grad = jax.grad(self.loss, has_aux=True)
            grads, metrics = grad(params, state.normalisers, steps, key)
            return state.apply_gradients(config.optimiser, **grads), metrics

        keys = jax.random.split(crop_key, len(minibatches))
        state, metrics = jax.lax.scan(step, state, (minibatches, keys))
        metrics = jax.tree.map(jnp.mean, metrics)
        if config.scale_rewards:
            metrics["critic/value"] *= state.normalisers["return"].scale(_MIN_RETURN_STD)
        return state.count_update(), metrics

    def loss(
        self, params: Params, normalisers: Normalisers, steps: Experience, key: jax.Array
    ) -> Loss:
        """-min(ratio A, clip(ratio) A) + value_weight (V - return)^2 - entropy_weight H."""
        config = self.config
        weight = steps.weight
        obs = self.inputs.encode(params["trunk"], normalisers, steps.raw, key)
        policy = self.distribution(params, obs)
        log_ratio = (policy.log_probability(steps.sample) - steps.log_probability) * weight
        ratio = jnp.exp(log_ratio)
        advantage = standardised(steps.advantage, weight)
        clipped = jnp.clip(ratio, 1 - config.ratio_clip, 1 + config.ratio_clip)

        change = self._value(params, normalisers, steps.raw, key) - steps.value
        error = (change - steps.advantage) ** 2
        if (limit := config.value_clip) is not None:
            error = jnp.maximum(error, (jnp.clip(change, -limit, limit) - steps.advantage) ** 2)

        per_step = {
            "loss/actor": -jnp.minimum(ratio * advantage, clipped * advantage),
            "loss/critic": config.value_weight * error,
            "actor/entropy": policy.entropy(),
            "actor/kl": ratio - 1 - log_ratio,
            "actor/clipped_share": ratio != clipped,
            "critic/value": steps.value,
        }
        means = {name: masked_mean(values, weight) for name, values in per_step.items()}
        bonus = config.entropy_weight * means["actor/entropy"]
        return means["loss/actor"] + means["loss/critic"] - bonus, means

    def _prepare(
        self, state: TrainState, rollout: Rows, reward: jax.Array
    ) -> tuple[TrainState, Experience]:
        """Scales the rewards, and estimates the advantages (Schulman et al. 2016)."""
        config = self.config
        steps = self.inputs.transitions(rollout)
        last = rollout.map(lambda x: x[:, -1])
        if config.scale_rewards:
            running = losses.running_returns(reward, last.is_last, config.discount)
            normaliser = state.normalisers["return"].update(running, last.valid)
            state = state.with_entries(normalisers={"return": normaliser})
            reward /= normaliser.scale(_MIN_RETURN_STD)
            reward = jnp.clip(reward, -_REWARD_LIMIT, _REWARD_LIMIT)

        value_of = functools.partial(self._value, state.params, state.normalisers)
        value = self.over_rollout(value_of, steps.obs)
        next_value = self.over_rollout(value_of, steps.next_obs)
        ends = last.is_terminal, last.is_last
        advantage = losses.advantages(
            reward, value, next_value, *ends, config.discount, config.gae_lambda
        )
        stored = last.extras["sample"], last.extras["log_probability"]
        return state, Experience(steps.obs, *stored, value, advantage, steps.weight)

    def over_rollout(self, function: Callable[..., jax.Array], *inputs: PyTree) -> jax.Array:
        """`function(*inputs)`, [B]. A whole rollout of frames would not fit in memory at once."""
        if self.spec.images:
            return map_rows(lambda rows: function(*rows), inputs, self.config.minibatch)
        return function(*inputs)

    def _value(
        self, params: Params, normalisers: Normalisers, raw: Features, key: jax.Array | None = None
    ) -> jax.Array:
        obs = self.inputs.encode(params["critic_trunk"], normalisers, raw, key)
        return self._critic(params["critic"], obs)[0]


def _shuffled(key: jax.Array, count: int, length: int) -> jax.Array:
    """Random orders, [count, length]. A CPU sorts one array far sooner than an `argsort` two."""
    index_bits = (length - 1).bit_length()
    noise = jax.random.bits(key, (count, length)) << index_bits
    return jnp.sort(noise | jnp.arange(length, dtype=noise.dtype), stable=False) % 2**index_bits
