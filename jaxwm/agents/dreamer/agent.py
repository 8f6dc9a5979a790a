"""DreamerV3's settings, its update, its decisions and its model for `jaxwm.load_model`."""

import dataclasses
import fractions
import functools
from typing import Annotated, ClassVar, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient

from jaxwm.agents.base import (
    Agent,
    AgentConfig,
    Arrays,
    Decided,
    Evaluation,
    Outcome,
    PrecisionConfig,
    Report,
)
from jaxwm.agents.dreamer.behaviour import ActorCriticLoss, Behaviour, BehaviourConfig
from jaxwm.agents.dreamer.model import DreamerModel, DreamerModelConfig
from jaxwm.agents.parts import world_models
from jaxwm.agents.parts.train_state import OptimiserConfig, TrainState, Updated
from jaxwm.agents.parts.world_models import LatentHooks
from jaxwm.agents.schedule import UPDATE, Budget, Job, Phase, Update
from jaxwm.aliases import Array, Params, PyTree, Settings
from jaxwm.backend.arrays import global_norm, leaf_norms
from jaxwm.data.draws import Draw
from jaxwm.data.rows import Rows
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.nn.distributions import OneHots
from jaxwm.nn.losses import barlow_twins, lambda_returns, masked_mean
from jaxwm.nn.rssm import Latent
from jaxwm.settings import FOR_COLLECTING, RESUMABLE, Needs, NonNegative, Range

_BETA2 = 0.999
# A tensor of zeros counts as this long, so that it can move.
_LEAST_NORM = 1e-3


@dataclasses.dataclass(frozen=True)
class LaPropConfig(OptimiserConfig):
    """LaProp (Ziyin et al. 2020) with adaptive gradient clipping (Brock et al. 2021)."""

    # The largest norm of a tensor's gradient, as a share of that tensor's own.
    clip: Annotated[Annotated[float, Range(1e-30)] | None, RESUMABLE] = 0.3

    def direction(self) -> optax.GradientTransformation:
        return optax.chain(
            optax.stateless(self._clipped) if self.clip else optax.identity(),
            optax.scale_by_rms(_BETA2, self.epsilon, eps_in_sqrt=False, bias_correction=True),
            optax.ema(self.beta1),
        )

    def _clipped(self, grads: Params, params: Params) -> Params:
        """Clips whole tensors. Optax's own clips each unit of a tensor by itself."""

        def clip(grad: jax.Array, grad_norm: jax.Array, param_norm: jax.Array) -> jax.Array:
            assert self.clip
            limit = self.clip * jnp.maximum(param_norm, _LEAST_NORM)
            return grad / jnp.maximum(grad_norm / limit, 1)

        return jax.tree.map(clip, grads, leaf_norms(grads), leaf_norms(params))


_WITHOUT_DECODER = Needs("agent.model.decoder", one_of=(False,))


@dataclasses.dataclass(frozen=True)
class LossConfig:
    """Weights of the loss terms. The actor's and the critic's are 1."""

    # The weight of the decoder's squared error, summed over pixels and entries.
    observation: Annotated[NonNegative, Needs("agent.model.decoder")] = 1.0
    # Without a decoder: the weight of the loss on the correlations of latent and embedding.
    correlation: Annotated[NonNegative, _WITHOUT_DECODER] = 0.05
    # Within that loss, the weight of the correlations between different entries.
    redundancy: Annotated[NonNegative, _WITHOUT_DECODER] = 5e-4
    # The weight of the reward's cross-entropy.
    reward: NonNegative = 1.0
    # The weight of the continuation head's cross-entropy.
    continuation: NonNegative = 1.0
    # The weight of the KL that moves the prior towards the posterior.
    dynamics: NonNegative = 1.0
    # The weight of the KL that moves the posterior towards the prior.
    representation: NonNegative = 0.1
    # Each step's KL is free up to this many nats.
    free_nats: NonNegative = 1.0
    # The weight of the critic's loss on the replay's own states and rewards.
    replay_critic: NonNegative = 0.3


@dataclasses.dataclass(frozen=True)
class DreamerConfig(PrecisionConfig, AgentConfig):
    """The settings of DreamerV3. The defaults are the paper's."""

    # The discount of one decision.
    discount: Annotated[float, Range(0.01, 1)] = 1 - 1 / 333
    # Rows that updates read for each decision. Divide by the rows in a batch to count updates.
    replay_ratio: Annotated[float, Range(1e-3, 10**6), FOR_COLLECTING] = 512.0
    # Each batch starts with the newest sequences that no update has read.
    fresh_first: Annotated[bool, FOR_COLLECTING] = True
    # Stores the latent of each decision, and starts sequences from it. Otherwise, from zeros.
    stores_latents: Annotated[bool, FOR_COLLECTING] = True
    # Samples actions in evaluation too. Otherwise it takes the likeliest.
    sample_actions: bool = True
    model: DreamerModelConfig = DreamerModelConfig()
    loss: LossConfig = LossConfig()
    behaviour: BehaviourConfig = BehaviourConfig()
    # LaProp, whose `clip` is the largest norm of a tensor's gradient as a share of its own.
    optimiser: LaPropConfig = LaPropConfig(4e-5, epsilon=1e-20, warmup_updates=1000)

    takes_raw_inputs: ClassVar[bool] = False
    benchmarks: ClassVar[tuple[str, ...]] = ("dmc/*", "atari/*", "crafter/*")
    acting_keys: ClassVar[tuple[str, ...]] = (
        "agent.sample_actions",
        "agent.precision",
        "agent.model.convolution",
    )
    exploring_keys: ClassVar[tuple[str, ...]] = ()

    def build(self, spec: Spec) -> "Dreamer":
        return Dreamer(self, spec)

    def unused(self, spec: Spec) -> dict[str, str]:
        keys = dict.fromkeys(("schedule.every", "schedule.updates"), "set agent.replay_ratio")
        model = self.model
        depth = model.depth if spec.images else 0
        if None not in (model.belief, model.hidden, model.classes, depth):
            keys["agent.model.size"] = "each size that it would give is set"
        return keys

    def weight_settings(self, spec: Spec) -> dict[str, Settings]:
        bins: Settings = {"agent.model.bin_limit": self.model.bin_limit}
        units: Settings = {"agent.model.normalise": self.model.normalise}
        return {
            "encoder": units,
            "decoder": units,
            "rssm": {"agent.model.classes": self.model.sizes.classes},
            "continuation": {"agent.discount": self.discount},
            "reward": bins,
            "critic": bins,
        }

    def for_one_update(self, rows_per_decision: float) -> Settings:
        return {"agent.replay_ratio": rows_per_decision}


class Carry(NamedTuple):
    """What an environment's last decision leaves for the next."""

    latent: Latent
    action: jax.Array  # [A], as executed.


class UpdateNoise(NamedTuple):
    """All that is random in an update."""

    filtering: jax.Array  # [B, T, state].
    rollout: tuple[jax.Array, jax.Array]  # [H, B * T, ...].


class LossOutputs(NamedTuple):
    """What computing the loss leaves for the rest of an update."""

    latents: Latent  # [B, T, ...].
    posterior: OneHots
    actor_critic: ActorCriticLoss
    metrics: Arrays


class Dreamer(LatentHooks, Agent):
    """DreamerV3. Its latent at row t follows action t and observation t, and predicts reward t."""

    # The networks that a subclass adds with an optimiser of their own.
    trained_apart: tuple[str, ...] = ()
    reward_metrics = ("critic/value", "critic/imagined_reward")

    def __init__(self, config: DreamerConfig, spec: Spec) -> None:
        self.config = config
        self.spec = spec
        self.model = DreamerModel(config.model, spec, config.precision, self.encoder())
        self.task = Behaviour(config.behaviour, self.model, config.precision)
        self.reward_limit = self.model.bins.largest_reward(config.discount)
        if config.stores_latents:
            self.stored_extras = {
                "belief": jax.ShapeDtypeStruct((self.model.rssm.belief_size,), jnp.float16),
                "classes": jax.ShapeDtypeStruct((config.model.variables,), jnp.uint8),
            }
            self.start_extras = tuple(self.stored_extras)

    def init(self, key: jax.Array) -> TrainState:
        model_key, task_key, extra_key = jax.random.split(key, 3)
        params = self.model.init(model_key) | self.task.init(task_key)
        extra = self.extra_params(extra_key, self.model.rssm.initial(1))
        state = TrainState.create(self.model.initial_normalisers())
        return self.task.start_tracking(state.add_params(self.config.optimiser, **params, **extra))

    def policy(self, state: TrainState) -> PyTree:
        return state.subset("encoder", "rssm", "reward", "actor", *state.normalisers)

    def phases(self, budget: Budget) -> list[Phase]:
        """`updates` on a dataset, then `steps` online."""
        online = self.job(self.update, budget, budget.schedule.random_steps)
        offline = Job(UPDATE, self.update, online.draws)
        return [
            Phase("offline", [offline], budget.updates),
            Phase("online", [online], budget.steps, collects=True),
        ]

    def job(self, update: Update, budget: Budget, start: int) -> Job:
        """Updates at the replay ratio, from step `start` of a phase that collects."""
        size, length = budget.schedule.batch_size, budget.schedule.batch_length
        if length < 2:
            raise UserError("schedule.batch_length must be at least 2, to hold a step")
        draw = Draw("windows", size, length, fresh_first=self.config.fresh_first)
        per_decision = fractions.Fraction(str(self.config.replay_ratio)) / (size * length)
        return Job(UPDATE, update, draw, budget.action_repeat, per_decision, start)

    def update(self, state: TrainState, batch: Rows, key: jax.Array) -> Updated:
        state, outputs = self.learn(state, batch, self.noise(key, *batch.valid.shape))
        return state.count_update(), outputs.metrics

    def noise(self, key: jax.Array, size: int, length: int) -> UpdateNoise:
        """The noise for `size` sequences. Padding at their end changes none of the others'."""
        filter_key, rollout_key = jax.random.split(key)
        rollout = self.task.rollout_noise(rollout_key, size * length)
        return UpdateNoise(self.model.noise(filter_key, size, length), rollout)

    def learn(
        self, state: TrainState, batch: Rows, noise: UpdateNoise, task_shapes_model: bool = True
    ) -> tuple[TrainState, LossOutputs]:
        """One step of the model, the actor and the critic together."""
        normalisers = {
            name: normaliser.update(batch.observation[name], batch.valid)
            for name, normaliser in state.normalisers.items()
        }
        state = state.with_entries(normalisers=normalisers)
        batch = batch._replace(observation=self.model.normalise(normalisers, batch.observation))
        gradient = jax.grad(self.loss, has_aux=True)
        params = {name: x for name, x in state.params.items() if name not in self.trained_apart}
        grads, outputs = gradient(params, state, batch, noise, task_shapes_model)
        outputs.metrics["model/gradient_norm"] = global_norm(grads)
        state = state.apply_gradients(self.config.optimiser, **grads)
        return self.task.track(state, outputs.actor_critic), outputs

    def loss(
        self,
        params: Params,
        state: TrainState,
        batch: Rows,
        noise: UpdateNoise,
        task_shapes_model: bool = True,
    ) -> tuple[jax.Array, LossOutputs]:
        """The weighted sum of all losses on `batch`, [B, T, ...].

        Unless `task_shapes_model`, no gradient of a reward reaches the encoder or the RSSM.
        """
        chex.assert_rank(batch.reward, 2)
        model, weights = self.model, self.config.loss
        embedding = model.encode_batch(params, batch.observation)
        start = self._start(batch)
        latents, posterior = model.rssm.observe(
            params["rssm"], start, embedding, batch.action, batch.is_first, noise.filtering
        )
        losses, metrics = self._model_losses(params, batch, embedding, latents, posterior)

        features = latents.features if task_shapes_model else stop_gradient(latents.features)
        error = model.bins.cross_entropy(model.reward_logits(params, features), batch.reward)
        losses["reward"] = weights.reward * masked_mean(error, batch.valid)

        rollout = self.task.imagine(params, flattened(latents), noise.rollout)
        rewards = rollout.at_each_state(functools.partial(model.reward, stop_gradient(params)))[1:]
        actor_critic = self.task.actor_critic(params, state, rollout, rewards, batch.valid.ravel())
        imagined = actor_critic.returns.reshape(batch.valid.shape)
        error = self._replay_critic_loss(params, state, batch, features, imagined)
        losses |= actor_critic.losses | {"replay_critic": weights.replay_critic * error}
        losses |= self.latent_losses(params, batch, latents)

        losses["total"] = jnp.stack(list(losses.values())).sum()
        metrics |= actor_critic.metrics | {f"loss/{name}": value for name, value in losses.items()}
        return losses["total"], LossOutputs(latents, posterior, actor_critic, metrics)

    def _start(self, batch: Rows) -> Latent:
        """The latent, [B, ...], in which the action of each sequence's first row was chosen."""
        if not self.config.stores_latents:
            return self.model.rssm.initial(len(batch.valid))
        belief = batch.extras["belief"][:, 0].astype(jnp.float32)
        state = jax.nn.one_hot(batch.extras["classes"][:, 0], self.config.model.sizes.classes)
        # Random steps and datasets have no latent.
        was_stored = belief.any(-1, keepdims=True)
        return Latent(belief, was_stored * state.reshape(len(belief), -1))

    def _model_losses(
        self, params: Params, batch: Rows, embedding: jax.Array, latents: Latent, posterior: OneHots
    ) -> tuple[Arrays, Arrays]:
        """The weighted losses that do not depend on the reward, and metrics."""
        model, weights = self.model, self.config.loss
        seen = batch.valid & ~batch.is_unseen
        prior = model.rssm.prior(params["rssm"], latents.belief)

        def clamped(kl: jax.Array) -> jax.Array:
            return masked_mean(jnp.maximum(kl, weights.free_nats), seen)

        # The head learns the discount as well, so imagination must not apply it again.
        target = self.config.discount * ~batch.is_terminal
        logit = model.discount_logit(params, latents.features)
        error = optax.sigmoid_binary_cross_entropy(logit, target)
        losses = {
            "dynamics": weights.dynamics * clamped(stop_gradient(posterior).kl(prior)),
            "representation": weights.representation * clamped(posterior.kl(stop_gradient(prior))),
            "continuation": weights.continuation * masked_mean(error, batch.valid),
        }
        losses |= model.mask.losses(params, latents.features, batch.observation, seen)
        if self.config.model.decoder:
            share = seen / jnp.maximum(batch.valid.sum(), 1)
            error = model.squared_error(params, latents, batch.observation, share)
            losses["observation"] = weights.observation * error
        else:
            projected = model.project(params, latents.features)
            target = stop_gradient(embedding).astype(jnp.float32)
            projected, target, counts = flattened((projected, target, seen))
            error = barlow_twins(projected, target, counts, weights.redundancy)
            losses["correlation"] = weights.correlation * error
        metrics = {
            "model/kl": masked_mean(posterior.kl(prior), seen),
            "model/prior_entropy": masked_mean(prior.entropy(), seen),
        }
        return losses, metrics

    def _replay_critic_loss(
        self,
        params: Params,
        state: TrainState,
        batch: Rows,
        features: jax.Array,
        imagined: jax.Array,
    ) -> jax.Array:
        """Towards real rewards, which bootstrap from each state's `imagined` return, [B, T]."""
        after = batch._replace(observation={}, extras={}).map(lambda x: x[:, 1:].swapaxes(0, 1))
        discounts = self.config.discount * ~after.is_terminal
        lambda_ = self.config.behaviour.return_lambda * ~after.is_last
        returns = lambda_returns(after.reward, discounts, imagined[:, 1:].T, lambda_).T
        errors = self.task.critic_error(params, state, features[:, :-1], returns)
        return masked_mean(errors * ~batch.is_last[:, :-1], batch.valid[:, :-1])

    def initial_carry(self, count: int) -> Carry:
        return Carry(self.model.rssm.initial(count), jnp.zeros((count, self.spec.action.size)))

    def act(
        self, policy: TrainState, carry: Carry, observation: Arrays, key: jax.Array, explore: bool
    ) -> Decided:
        model, params = self.model, policy.params
        latent_keys, action_keys = jax.vmap(jax.random.split, out_axes=1)(key)
        embedding = model.encode(params, model.normalise(policy.normalisers, observation))
        noise = jax.vmap(model.noise)(latent_keys)
        latent = model.rssm.filter(params["rssm"], carry.latent, embedding, carry.action, noise)
        mask = self.spec.mask_in(observation)
        action = self.choose(policy, latent.features, action_keys, explore, mask).clip(-1, 1)

        extras = {}
        if not explore:
            expected, _ = model.rssm.imagine(params["rssm"], latent, action, jnp.zeros_like(noise))
            extras["predicted_reward"] = model.reward(params, expected.features)
        elif self.stored_extras:
            one_hots = latent.state.reshape(len(action), self.config.model.variables, -1)
            extras = {"belief": latent.belief, "classes": one_hots.argmax(-1)}
        return action, Carry(latent, action), extras

    def choose(
        self, policy: TrainState, features: jax.Array, keys: jax.Array, explore: bool, mask: Array
    ) -> jax.Array:
        """The actions, [N, A], in `features`, [N, F], under any `mask`, [N, A]."""
        distribution = self.task.policy(policy.params, features, mask)
        if explore or self.config.sample_actions:
            return distribution.sample(jax.vmap(self.task.action_noise)(keys))
        return distribution.mode()

    def predictor(self) -> "DreamerPredictor":
        return DreamerPredictor(self.model, self.config.discount)

    def report(self, state: TrainState, evaluation: Evaluation) -> Report:
        if not self.config.model.decoder:
            return {"rewards": lambda: world_models.predicted_rewards(evaluation)}
        return world_models.predictions(self.predict, self.initial_carry(1), state, evaluation)

    def predict(self, state: TrainState, carry: Carry, rows: Rows, known: jax.Array) -> PyTree:
        """The new carry, and what the model expects of `rows`, [B, T, ...]."""
        return self.predictor().predict(state, carry, rows, known)


class DreamerPredictor(world_models.RSSMPredictor):
    """DreamerV3's model. Without a key, each categorical variable takes its likeliest class."""

    def __init__(self, model: DreamerModel, discount: float) -> None:
        super().__init__(model.rssm, model.spec.action.size)
        self._model = model
        self._discount = discount
        if not model.config.decoder:
            self.lacks_observations = "it has no decoder, since agent.model.decoder was false"

    def weights(self, state: TrainState) -> TrainState:
        networks = "encoder", "rssm", "reward", "continuation", "decoder"
        return state.subset(*networks, *state.normalisers)

    def embed(self, weights: TrainState, observation: Arrays) -> jax.Array:
        model = self._model
        return model.encode(weights.params, model.normalise(weights.normalisers, observation))

    def noise(self, key: jax.Array, count: int) -> jax.Array:
        return self._model.noise(key, count)

    def outcome(self, params: Params, latent: Latent) -> Outcome:
        discount = jax.nn.sigmoid(self._model.discount_logit(params, latent.features))
        continues = jnp.minimum(discount / self._discount, 1)
        return Outcome(latent, self._model.reward(params, latent.features), continues)

    def decode(self, weights: TrainState, latent: Latent) -> Arrays:
        return self._model.restore(weights.normalisers, self._model.decode(weights.params, latent))


def flattened(tree: PyTree) -> PyTree:
    """[B, T, ...] to [B * T, ...]."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)
