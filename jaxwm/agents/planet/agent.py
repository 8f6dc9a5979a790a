"""PlaNet (Hafner et al. 2019): learn a latent model from replay, and plan in it at every step."""

import dataclasses
import math
import operator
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
    Loss,
    Outcome,
    Report,
)
from jaxwm.agents.parts import world_models
from jaxwm.agents.parts.train_state import OptimiserConfig, TrainState, Updated
from jaxwm.agents.parts.world_models import LatentHooks
from jaxwm.agents.planet.model import WorldModel, WorldModelConfig
from jaxwm.aliases import Array, Params, PyTree, Settings
from jaxwm.backend.control_flow import unrolled_scan
from jaxwm.data.rows import Rows
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.nn import observation
from jaxwm.nn.distributions import Gaussian, masked
from jaxwm.nn.losses import masked_mean
from jaxwm.nn.rssm import Latent
from jaxwm.planning import cem
from jaxwm.settings import (
    FOR_IMAGES,
    FOR_VECTORS,
    Fraction,
    Needs,
    NoneOrSeveral,
    NonNegative,
    Range,
)

# The model numbers its own keys from zero.
_EXTRA_KEY = 1000


@dataclasses.dataclass(frozen=True)
class LossConfig:
    """Weights of the loss terms. The defaults are the official implementation's."""

    # The weight of the squared error of images, summed over pixels.
    image: Annotated[NonNegative, FOR_IMAGES] = 0.5
    # The weight of the same error after a blur. A thin object that is drawn slightly out of place
    # shares no pixel with the real one, so only this term says which way to move it.
    blurred_image: Annotated[NonNegative, FOR_IMAGES] = 0.0
    # That error is blurred and shrunk until its shorter side is this many pixels.
    blurred_side: Annotated[int, Range(1, 2**16), Needs("blurred_image"), FOR_IMAGES] = 10
    # The weight of the squared error of vectors, summed over entries.
    vector: Annotated[NonNegative, FOR_VECTORS] = 0.5
    # The weight of the squared error of the reward, or of the cross-entropy of its bins.
    reward: NonNegative = 5.0
    # The weight of the cross-entropy of the continuation head.
    continuation: Annotated[NonNegative, Needs("agent.model.continuation")] = 5.0
    # The weight of the KL from the posterior to the prior.
    kl: NonNegative = 1.0
    # The share of the KL's gradient that reaches the posterior. Below 1, the prior follows the
    # posterior more than it holds it back: KL balancing (Hafner et al. 2021).
    kl_posterior_share: Fraction = 1.0
    # Each step's KL is free up to this many nats.
    free_nats: NonNegative = 3.0
    # The weight of the KL from the posterior to a standard normal.
    global_kl: NonNegative = 0.0
    # Latent overshooting trains predictions from 2 to this many steps ahead.
    overshooting_distance: NoneOrSeveral = 0
    # The weight of the KL from the posterior to overshooting's predictions.
    overshooting_kl: NonNegative = 0.0
    # The weight of the same loss as `reward`, for overshooting's rewards.
    overshooting_reward: NonNegative = 0.0

    def check(self) -> None:
        """Refuses overshooting settings that would do nothing."""
        weighted = self.overshooting_kl > 0 or self.overshooting_reward > 0
        if weighted != (self.overshooting_distance > 0) or self.overshooting_distance == 1:
            raise UserError(
                "overshooting needs both agent.loss.overshooting_distance of at least 2 and a "
                "weight in agent.loss.overshooting_kl or agent.loss.overshooting_reward"
            )


@dataclasses.dataclass(frozen=True)
class PlanetConfig(AgentConfig):
    """The settings of PlaNet. The defaults are the paper's."""

    # While collecting: the noise added to continuous actions, as a standard deviation, or the
    # probability of a random discrete action.
    exploration: NonNegative = 0.3
    # Acts on sampled latent states; otherwise on their means.
    sample_latents: bool = True
    model: WorldModelConfig = WorldModelConfig()
    loss: LossConfig = LossConfig()
    optimiser: OptimiserConfig = OptimiserConfig(1e-3, epsilon=1e-4, clip=1e3, final_fraction=0.1)
    planner: cem.CEMConfig = cem.CEMConfig()

    takes_raw_inputs: ClassVar[bool] = False
    benchmarks: ClassVar[tuple[str, ...]] = ("dmc/*",)
    acting_keys = (
        "agent.sample_latents",
        "agent.planner",
        "agent.model.precision",
        "agent.model.coder.convolution",
    )

    def build(self, spec: Spec) -> "PlaNet":
        return PlaNet(self, spec)

    def defaults_for(self, env: EnvConfig) -> Settings:
        return {"agent.model.coder.keep_edges": not env.has_empty_edges}

    def describe_image(self, shape: tuple[int, ...]) -> str:
        notes = [str(seen := self.model.shrunk(shape))]
        if seen != shape:
            notes.append(f"blurred and shrunk from {shape[0]}x{shape[1]} (agent.model.image_side)")
        if self.model.image_bits < 8:
            notes.append(f"the top {self.model.image_bits} bits (agent.model.image_bits)")
        return ", ".join(notes)

    def weight_settings(self, spec: Spec) -> dict[str, Settings]:
        def of(*keys: str) -> Settings:
            names = "activation", *keys
            return {f"agent.model.{x}": operator.attrgetter(x)(self.model) for x in names}

        if spec.images:
            coder = of("normalise", "image_bits", "image_side")
        else:
            coder = of("normalise", "coder.hidden", "coder.embedding")
        is_convolutional = spec.images and self.model.coder.images == "convolutional"
        encoder = coder | of("coder.keep_edges") if is_convolutional else coder
        reward = of("reward_bins", "reward_limit") if self.model.reward_bins else of("reward_bins")
        rssm = of("min_std", "belief", "state", "hidden")
        heads = {"reward": reward, "continuation": of()}
        return {"encoder": encoder, "decoder": coder, "rssm": rssm, **heads}


class PlaNetState(TrainState):
    """A `TrainState` whose one optimiser is stored as an Optax chain, with its step count."""

    stored_as: ClassVar = {"^optimisers/[^/]+/": "optimiser/0/", "^updates$": "optimiser/1/count"}


class Carry(NamedTuple):
    """What an environment's last decision leaves for the next."""

    latent: Latent
    action: jax.Array  # [A], as executed.
    plan: jax.Array  # [H, A].


class PlaNet(LatentHooks, Agent):
    """PlaNet. Its latent at row t follows action t and observation t, and predicts reward t."""

    def __init__(self, config: PlanetConfig, spec: Spec) -> None:
        self.config = config
        self.spec = spec
        self.model = WorldModel(config.model, spec, self.encoder())
        choices = spec.action.choices
        self._space = cem.Categorical(choices.counts) if choices else cem.Continuous()
        if config.model.reward_bins:
            self.reward_limit = math.expm1(config.model.reward_limit)

    def init(self, key: jax.Array) -> TrainState:
        state = PlaNetState.create(self.model.initial_normalisers())
        extra = self.extra_params(jax.random.fold_in(key, _EXTRA_KEY), self.model.rssm.initial(1))
        return state.add_params(self.config.optimiser, **self.model.init(key), **extra)

    def policy(self, state: TrainState) -> PyTree:
        params = {name: tree for name, tree in state.params.items() if name != "decoder"}
        return params, state.normalisers

    def update(self, state: TrainState, batch: Rows, key: jax.Array) -> Updated:
        image_key, latent_key = jax.random.split(key)
        observation = self.model.preprocess(batch.observation, image_key)
        normalisers = {
            name: normaliser.update(observation[name], batch.valid)
            for name, normaliser in state.normalisers.items()
        }
        batch = batch._replace(observation=self.model.normalise(normalisers, observation))
        rollouts = 1 + self.config.loss.overshooting_distance
        shape = (*batch.valid.shape, rollouts, self.config.model.state)
        noise = jax.random.normal(latent_key, shape)

        grads, metrics = jax.grad(self.loss, has_aux=True)(state.params, batch, noise)
        metrics["model/gradient_norm"] = optax.tree.norm(grads)
        state = state.apply_gradients(self.config.optimiser, **grads)
        return state.with_entries(normalisers=normalisers).count_update(), metrics

    def loss(self, params: Params, batch: Rows, noise: jax.Array) -> Loss:
        """The weighted sum of the losses, and each one as a metric.

        Args:
            params: the model's parameters.
            batch: [B, T, ...], with observations preprocessed and normalised.
            noise: [B, T, 1 + overshooting distance, state]: to filter, then for each step ahead.
        """
        chex.assert_rank([batch.reward, noise], [2, 4])
        model = self.model
        weights = self.config.loss
        valid = batch.valid
        embedding = model.encode_batch(params, batch.observation)
        start = model.rssm.initial(len(valid))
        latents, posterior = model.rssm.observe(
            params["rssm"], start, embedding, batch.action, batch.is_first, noise[:, :, 0]
        )
        features = latents.features
        prior = model.rssm.prior(params["rssm"], latents.belief)
        kl = optax.scale_gradient(posterior, weights.kl_posterior_share).kl(prior)

        seen = valid & ~batch.is_unseen
        share = seen / jnp.maximum(valid.sum(), 1)
        reward_error = model.reward_error(params, features, batch.reward)
        losses = {
            "observation": model.error(params, features, batch.observation, share, self._cost),
            "reward": weights.reward * masked_mean(reward_error, valid),
            "kl": weights.kl * masked_mean(self._beyond_free_nats(kl), seen),
        }
        if self.config.model.continuation:
            logit = model.continuation_logit(params, features)
            nll = optax.sigmoid_binary_cross_entropy(logit, ~batch.is_terminal)
            losses["continuation"] = weights.continuation * masked_mean(nll, valid)
        losses |= model.mask.losses(params, features, batch.observation, seen)
        if weights.global_kl:
            standard = Gaussian(jnp.zeros_like(posterior.mean), jnp.ones_like(posterior.std))
            losses["global_kl"] = weights.global_kl * masked_mean(posterior.kl(standard), seen)
        if weights.overshooting_distance:
            losses |= self._overshooting(params, batch, latents, posterior, noise[:, :, 1:])
        losses |= self.latent_losses(params, batch, latents)

        losses["total"] = jnp.stack(list(losses.values())).sum()
        metrics = {f"loss/{name}": value for name, value in losses.items()}
        return losses["total"], {**metrics, "model/kl": masked_mean(kl, valid)}

    def _cost(self, name: str, difference: jax.Array) -> jax.Array:
        """The loss, [B, T], for the `difference`, [B, T, *shape], of a decoded observation."""
        weights = self.config.loss
        if name not in self.model.image_keys:
            return weights.vector * jnp.sum(difference**2, -1)
        cost = weights.image * jnp.sum(difference**2, (-3, -2, -1))
        if weights.blurred_image:
            size = observation.fitted(difference.shape[-3:-1], weights.blurred_side)
            blurred = observation.shrink(difference, size)
            cost += weights.blurred_image * jnp.sum(blurred**2, (-3, -2, -1))
        return cost

    def _overshooting(
        self, params: Params, batch: Rows, latents: Latent, posterior: Gaussian, noise: jax.Array
    ) -> Arrays:
        """Rolls the prior on from every step at once, along the recorded actions."""
        length = batch.valid.shape[1]
        future = (
            batch.action,
            batch.reward,
            batch.valid & ~batch.is_first,
            ~batch.is_unseen,
            stop_gradient(posterior),
        )

        def step(carry: PyTree, inputs: PyTree) -> tuple[PyTree, PyTree]:
            latent, mask = carry
            distance, noise = inputs
            action, reward, goes_on, seen, target = jax.tree.map(
                lambda x: jnp.roll(x, -distance, 1), future
            )
            mask &= goes_on & (jnp.arange(length) + distance < length)
            latent, prior = self.model.rssm.imagine(params["rssm"], latent, action, noise)
            kl = self._beyond_free_nats(target.kl(prior))
            error = self.model.reward_error(params, latent.features, reward)
            return (latent, mask), (kl, error, mask & (distance > 1), seen)

        start = Latent(latents.belief, stop_gradient(latents.state)), batch.valid
        distances = jnp.arange(noise.shape[2]) + 1
        weights = self.config.loss
        _, (kl, error, mask, seen) = jax.lax.scan(
            step, start, (distances, jnp.moveaxis(noise, 2, 0))
        )
        return {
            "overshooting_kl": weights.overshooting_kl * masked_mean(kl, mask & seen),
            "overshooting_reward": weights.overshooting_reward * masked_mean(error, mask),
        }

    def _beyond_free_nats(self, kl: jax.Array) -> jax.Array:
        return jnp.maximum(kl - self.config.loss.free_nats, 0)

    def initial_carry(self, count: int) -> Carry:
        action = jnp.zeros((count, self.spec.action.size))
        plan = jnp.zeros((count, self.config.planner.horizon, self.spec.action.size))
        return Carry(self.model.rssm.initial(count), action, plan)

    def act(
        self, policy: PyTree, carry: Carry, observation: Arrays, key: jax.Array, explore: bool
    ) -> Decided:
        params, normalisers = policy
        model = self.model

        def decide(carry: Carry, observation: Arrays, key: jax.Array) -> Decided:
            image_key, latent_key, plan_key, explore_key = jax.random.split(key, 4)
            observation = model.normalise(normalisers, model.preprocess(observation, image_key))
            embedding = model.encode(params, observation)
            noise = self._noise(latent_key)
            latent = model.rssm.filter(params["rssm"], carry.latent, embedding, carry.action, noise)

            mask = self.spec.mask_in(observation)
            plan = self.plan(params, latent, carry.plan, plan_key, mask)
            action = self._explore(plan[0], explore_key, mask) if explore else plan[0]

            expected, _ = model.rssm.imagine(params["rssm"], latent, action, jnp.zeros_like(noise))
            extras = {"plan": plan, "predicted_reward": model.reward(params, expected.features)}
            return action, Carry(latent, action, plan), extras

        return jax.vmap(decide)(carry, observation, key)

    def plan(
        self,
        params: Params,
        latent: Latent,
        previous: jax.Array,
        key: jax.Array,
        mask: Array = None,
    ) -> jax.Array:
        """The best actions found, [H, A], from one latent and the `previous` plan, [H, A].

        The first is one that the `mask`, [A], allows.
        """

        def objective(candidates: jax.Array, key: jax.Array) -> jax.Array:
            count, horizon, _ = candidates.shape
            return self.score(params, latent, candidates, self._noise(key, horizon, count), mask)

        # As in the paper, it acts on the elites' mean. A learned reward forbids nothing.
        plan, _ = cem.search(objective, self._space, previous, key, self.config.planner)
        return plan if mask is None else plan.at[0].set(self._allowed(plan[0], mask))

    def _allowed(self, action: jax.Array, mask: Array) -> jax.Array:
        """`action`, [..., A], or in place of a masked choice the next one that is allowed."""
        if mask is None:
            return action
        is_at_or_after = jnp.cumsum(action, -1)  # Within a block, it rises at the choice.
        return self._space.mode(masked(is_at_or_after, mask))

    def score(
        self,
        params: Params,
        latent: Latent,
        candidates: jax.Array,
        noise: jax.Array,
        mask: Array = None,
    ) -> jax.Array:
        """The imagined return, [J], of `candidates`, [J, H, A], under `noise`, [H, J, state].

        The first action heeds the `mask`, [A], and the later ones the masks that are predicted.
        """

        def step(carry: PyTree, inputs: PyTree) -> tuple[PyTree, jax.Array]:
            (latent, mask), (action, noise) = carry, inputs
            action = self._allowed(action, mask)
            latent, _ = self.model.rssm.imagine(params["rssm"], latent, action, noise)
            mask = None if mask is None else self.model.mask.predict(params, latent.features)
            return (latent, mask), latent.features

        count = len(candidates)
        now = latent, None if mask is None else mask > 0
        start = jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), now)
        _, features = unrolled_scan(step, start, (candidates.swapaxes(0, 1), noise))
        # The recurrence does not need the heads, so they read all steps at once.
        rewards = self.model.reward(params, features)
        if self.config.model.continuation:
            goes_on = jax.nn.sigmoid(self.model.continuation_logit(params, features[:-1]))
            rewards = jnp.concatenate([rewards[:1], rewards[1:] * jnp.cumprod(goes_on, 0)])
        return rewards.sum(0)

    def _noise(self, key: jax.Array, *batch: int) -> jax.Array:
        shape = (*batch, self.config.model.state)
        return jax.random.normal(key, shape) if self.config.sample_latents else jnp.zeros(shape)

    def _explore(self, action: jax.Array, key: jax.Array, mask: Array = None) -> jax.Array:
        noise_key, choice_key = jax.random.split(key)
        noise = jax.random.normal(noise_key, action.shape)
        if self.spec.action.choices:
            is_random = jax.random.uniform(choice_key) < self.config.exploration
            return jnp.where(is_random, self._space.mode(masked(noise, mask)), action)
        return jnp.clip(action + self.config.exploration * noise, -1, 1)

    def predictor(self) -> "PlaNetPredictor":
        return PlaNetPredictor(self.model)

    def report(self, state: TrainState, evaluation: Evaluation) -> Report:
        return world_models.predictions(self.predict, self.initial_carry(1), state, evaluation)

    def predict(self, state: TrainState, carry: Carry, rows: Rows, known: jax.Array) -> PyTree:
        """The new carry, and what the model expects of `rows`, [B, T, ...]."""
        return self.predictor().predict(state, carry, rows, known)


class PlaNetPredictor(world_models.RSSMPredictor):
    """PlaNet's model. Without a continuation head, its episodes never end."""

    def __init__(self, model: WorldModel) -> None:
        super().__init__(model.rssm, model.spec.action.size)
        self._model = model

    def weights(self, state: TrainState) -> TrainState:
        return state.subset(*state.params, *state.normalisers)

    def embed(self, weights: TrainState, observation: Arrays) -> jax.Array:
        model = self._model
        observation = model.normalise(weights.normalisers, model.preprocess(observation, None))
        return model.encode(weights.params, observation)

    def noise(self, key: jax.Array, count: int) -> jax.Array:
        return jax.random.normal(key, (count, self._model.config.state))

    def outcome(self, params: Params, latent: Latent) -> Outcome:
        reward = self._model.reward(params, latent.features)
        if not self._model.config.continuation:
            return Outcome(latent, reward, jnp.ones(reward.shape))
        logit = self._model.continuation_logit(params, latent.features)
        return Outcome(latent, reward, jax.nn.sigmoid(logit))

    def decode(self, weights: TrainState, latent: Latent) -> Arrays:
        decoded = self._model.decode(weights.params, latent.features)
        return self._model.postprocess(weights.normalisers, decoded)
