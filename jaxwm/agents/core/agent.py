"""CoRe (Srivastava et al. 2021): SAC on the filtered states of a contrastive world model.

Its baselines are settings of this agent: reconstruction, recurrent SAC, pixel SAC, RAD and CURL.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Annotated, ClassVar, NamedTuple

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
    Metrics,
    Outcome,
    Predictor,
    Report,
    continuous_size,
    count_of,
    normal_or_zeros,
)
from jaxwm.agents.core.model import IF_TRAINED, CoreLossConfig, CoreModel, CoreModelConfig
from jaxwm.agents.core.perception import EncoderConfig, Perception, ViewConfig
from jaxwm.agents.parts import world_models
from jaxwm.agents.parts.actor_critic import ActorConfig, CriticConfig
from jaxwm.agents.parts.model_free import network_settings
from jaxwm.agents.parts.preprocessing import Transitions
from jaxwm.agents.parts.train_state import OptimiserConfig, TrainState, Updated
from jaxwm.agents.sac import SAC, EntropyConfig, SoftConfig
from jaxwm.agents.schedule import Budget, Phase
from jaxwm.aliases import Array, Params, PyTree, Settings
from jaxwm.data.draws import Draw
from jaxwm.data.rows import Rows, blank, layout
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.spec import CLEAN_IMAGE, Spec
from jaxwm.errors import UserError
from jaxwm.nn.heads import Features
from jaxwm.nn.layers import Activation, Style
from jaxwm.nn.losses import info_nce
from jaxwm.settings import FOR_IMAGES, Fraction, Needs, NonNegative

# The settings of CoRe and its baselines, and which of them contradict each other or do nothing.

_HIDDEN = (1024, 1024, 1024)
_IF_MODEL = Needs("model.kind", none_of=("none",))
_IF_SCALED = Needs("loss.contrastive")
_IF_SHARED = Needs("critic_trains_encoder")


@dataclasses.dataclass(frozen=True)
class CurlConfig:
    """The `agent.curl` section."""

    # Also trains the convolutions to match two crops of a frame.
    enabled: bool = False
    # The share by which CURL's encoder of the second crop moves towards the learned one.
    target_rate: Fraction = 0.05
    optimiser: OptimiserConfig = OptimiserConfig(1e-3)


@dataclasses.dataclass(frozen=True)
class CoreSettings(SoftConfig, AgentConfig):
    """Everything of `CoreConfig` but how to build the agent."""

    # The activation of the world model, and of the network for vectors.
    activation: Activation = "elu"
    # The critics' gradient reaches the encoder and the filter.
    critic_trains_encoder: bool = True
    # Adds this times each kernel to the gradient of the model's loss.
    weight_decay: Annotated[NonNegative, IF_TRAINED] = 0.0
    view: Annotated[ViewConfig, FOR_IMAGES] = ViewConfig()
    encoder: EncoderConfig = EncoderConfig()
    model: Annotated[CoreModelConfig, _IF_MODEL] = CoreModelConfig()
    loss: Annotated[CoreLossConfig, _IF_MODEL] = CoreLossConfig()
    curl: Annotated[CurlConfig, Needs("curl.enabled")] = CurlConfig()
    optimiser: Annotated[OptimiserConfig, IF_TRAINED] = OptimiserConfig(3e-4, clip=10.0)
    scale_optimiser: Annotated[OptimiserConfig, _IF_SCALED, _IF_MODEL] = OptimiserConfig(
        2e-3, clip=10.0
    )
    encoder_optimiser: Annotated[OptimiserConfig, _IF_SHARED] = OptimiserConfig(3e-4, clip=100.0)
    actor: ActorConfig = ActorConfig(_HIDDEN, period=1, optimiser=OptimiserConfig(1e-3, clip=10.0))
    critic: CriticConfig = CriticConfig(
        _HIDDEN, target_period=1, optimiser=OptimiserConfig(1e-3, clip=100.0)
    )
    entropy: EntropyConfig = EntropyConfig(
        log_std_range=(-10.0, 2.0),
        initial_log_std=-4.0,
        mean_limit=5.0,
        max_temperature=20.0,
        optimiser=OptimiserConfig(1e-3, beta1=0.5, clip=1.0),
    )

    takes_raw_inputs: ClassVar[bool] = False
    benchmarks: ClassVar[tuple[str, ...]] = ("dmc/*",)
    reads_clean_image: ClassVar[bool] = True
    acting_keys: ClassVar[tuple[str, ...]] = ("agent.precision", "agent.encoder.convolution")
    exploring_keys: ClassVar[tuple[str, ...]] = ()

    @property
    def trains_model(self) -> bool:
        """Whether there is a world model with a loss of its own."""
        return self.model.kind != "none" and self.loss.trains_model

    def check(self) -> None:
        """Refuses an encoder that nothing trains, and switches that exclude each other."""
        loss = self.loss
        model = self.model
        without_probe = dataclasses.replace(loss, pixels=0) if loss.pixels_as_probe else loss
        by_model = self.trains_model and without_probe.trains_model
        by_curl = self.curl.enabled and model.kind == "none" and self.encoder.gate == "off"
        if not (self.critic_trains_encoder or by_curl or by_model):
            raise UserError("nothing would train the encoder; set agent.critic_trains_encoder")
        if self.curl.enabled and not (self.view.random_crop and self.view.has_room):
            raise UserError("agent.curl needs agent.view.random_crop, with room to move the crop")
        if loss.divergence == "likelihood" and (model.classes or not model.propagate_means):
            raise UserError(
                "agent.loss.divergence=likelihood needs agent.model.propagate_means, and no classes"
            )

    def defaults_for(self, env: EnvConfig) -> Settings:
        return self.view.defaults_for(env, "agent.view", "agent.encoder.keep_edges")

    def describe_image(self, shape: tuple[int, ...]) -> str:
        return self.view_for([shape]).describe(shape)

    def view_for(self, shapes: Sequence[tuple[int, ...]]) -> ViewConfig:
        """The view of frames of `shapes`. CURL compares two crops, so it shifts even small ones."""
        is_still = self.view.padding is None and not all(map(self.view.shift, shapes))
        if self.curl.enabled and is_still:
            return dataclasses.replace(self.view, padding=1)
        return self.view

    def require_fitting(self, spec: Spec) -> None:
        """Refuses parts that need frames where there are none, and frames that no part reads."""
        shapes = {entry.key: entry.shape for entry in spec.images}
        clean = shapes.pop(CLEAN_IMAGE, None)
        decodes = self.trains_model and self.loss.pixels
        parts = {
            "loss.pixels": decodes,
            "curl": self.curl.enabled,
            "encoder.gate": self.encoder.gate != "off",
        }
        if not shapes and (name := next(filter(parts.get, parts), None)):
            raise UserError(f"agent.{name} needs an image, and this environment shows none")
        if clean and not (decodes and list(shapes.values()) == [clean]):
            raise UserError(
                f"{CLEAN_IMAGE!r} is the decoder's target, so it needs agent.loss.pixels and one "
                "other image of its shape"
            )

    def unused(self, spec: Spec) -> dict[str, str]:
        keys = {"agent.critic.trunk_target_rate": "the critics read the learned encoder"}
        if not self.view.has_room:
            keys["agent.view.random_crop"] = "the crop cannot move"
        if self.model.kind == "none" and not spec.vectors:
            keys["agent.activation"] = "no layer has it"
        return keys

    def weight_settings(self, spec: Spec) -> dict[str, Settings]:
        encoder = {
            f"agent.encoder.{key}": getattr(self.encoder, key)
            for key in ("strides", "padded", "gate", "keep_edges")
        }
        model = {"agent.activation": self.activation, "agent.model.classes": self.model.classes}
        encoder["agent.view.crop"] = self.view.crop
        for key in ("propagate_means", "control_means"):
            model[f"agent.model.{key}"] = getattr(self.model, key)
        own = dict.fromkeys(("vectors", "embedding", "cell", "posterior", "prior"), model)
        return network_settings(self) | own | {"encoder": encoder, "gate": encoder}


_NETWORKS = (*Perception.names, *CoreModel.filtering, "prior", "reward", "predictor", "decoder")


class CorePredictor(Predictor):
    """A latent comes with the last frames that were seen. Its episodes never end."""

    def __init__(self, model: CoreModel, perception: Perception, loss: CoreLossConfig) -> None:
        self._model = model
        self._perception = perception
        if not loss.pixels:
            self.lacks_observations = "it has no decoder, since agent.loss.pixels was 0"
        elif vectors := perception.spec.vectors:
            self.lacks_observations = f"CoRe's decoder draws frames, and not {vectors[0].key!r}"
        if not loss.reward:
            self.lacks_rewards = "it has no reward head, since agent.loss.reward was 0"

    def weights(self, state: TrainState) -> Params:
        return state.subset(*_NETWORKS).params

    def observe(
        self, weights: Params, observation: Arrays, latent: PyTree, action: PyTree, key: PyTree
    ) -> PyTree:
        perception, rssm, count = self._perception, self._model.rssm, count_of(observation)
        is_first = jnp.full((count, 1), latent is None)
        if latent is None:
            latent = rssm.initial(count), perception.initial_history(count)
            action = jnp.zeros((count, perception.spec.action.size))
        before, history = latent
        raw, history = perception.observe(history, observation)
        features = perception.features(weights, perception.view_of(raw))
        embedding = self._model.embed(weights, features)
        noise = normal_or_zeros(key, (count, 1, rssm.state_size))
        after, _ = rssm.observe(weights, before, embedding, action[:, None], is_first, noise)
        return jax.tree.map(lambda x: x[:, 0], after), history

    def step(self, weights: Params, latent: PyTree, action: jax.Array, key: PyTree) -> Outcome:
        before, history = latent
        noise = normal_or_zeros(key, before.state.shape)
        latent = self._model.rssm.imagine(weights, before, action, noise)[0], history
        reward = jnp.zeros(len(action))
        if not self.lacks_rewards:
            reward = self._model.reward(weights, self.features(latent))
        return Outcome(latent, reward, jnp.ones(len(action)))

    def features(self, latent: PyTree) -> jax.Array:
        return self._model.joined(*latent[0])

    def decode(self, weights: Params, latent: PyTree) -> Arrays:
        """The model sees a crop, so the edges of a frame repeat those of the crop."""
        perception = self._perception
        view = perception.view_of(perception.example())
        size = jax.eval_shape(perception.features, weights, view).shape[-1]
        predicted = self._model.predict(weights, self.features(latent), size)
        crops = {
            f"target{index}": view[f"image{index}"][..., : camera.shape[2]]
            for index, camera in enumerate(perception.spec.images)
        }
        decoded = self._model.decode(weights["decoder"], predicted, crops)
        observation = {}
        for name, camera in zip(crops, perception.spec.images, strict=True):
            slack = [a - b for a, b in zip(camera.shape, decoded[name].shape[1:], strict=True)]
            frame = jnp.pad(decoded[name], [(0, 0), *((x // 2, x - x // 2) for x in slack)], "edge")
            observation[camera.key] = jnp.round(255 * frame.clip(0, 1)).astype(jnp.uint8)
            if perception.has_clean_image:
                observation[CLEAN_IMAGE] = observation[camera.key]
        return observation


_NOT_OF_MODEL = ("actor", "critic", "log_temperature", "bilinear")


@dataclasses.dataclass(frozen=True)
class CoreConfig(CoreSettings):
    """The settings of CoRe and its baselines. The defaults are those of the paper's code."""

    def build(self, spec: Spec) -> "CoRe":
        self.require_fitting(spec)
        return CoRe(self, spec)


class Carry(NamedTuple):
    """What an environment's last decision leaves for the next."""

    history: PyTree  # The frame stack.
    latent: PyTree  # None without a model.
    action: jax.Array  # [A].
    is_first: jax.Array


class CoRe(Agent):
    """CoRe. The model, CURL and the critics each step the encoder, through their own Adam."""

    scores_episodes = True

    def __init__(self, config: CoreConfig, spec: Spec) -> None:
        self.config = config
        self.spec = spec
        self.sac = SAC(config, continuous_size(spec, "CoRe"))
        self.sac.reports_gradients = True
        style = Style(config.activation, config.precision, gain=1.0)
        view = config.view_for([entry.shape for entry in spec.images])
        self.perception = Perception(view, config.encoder, style, spec)
        self.model: CoreModel | None = None
        self._shared: tuple[str, ...] = Perception.names  # Between an observation and SAC's state.
        if config.model.kind != "none":
            self.model = CoreModel(config.model, config.loss, style, self.perception)
            self._shared += CoreModel.filtering

    def init(self, key: jax.Array) -> TrainState:
        config = self.config
        keys = jax.random.split(key, 4)
        params, features = self.perception.init(keys[0])
        rows = self.perception.viewed(blank(layout(self.spec), 1, self.perception.frames), None)
        if self.model:
            params |= self.model.init(keys[1], features, rows.observation)
        shared = {name: params[name] for name in self._shared}
        state = TrainState.create().with_entries(params=shared)
        if config.trains_model:
            state = state.add_params(config.optimiser, **params)
            if config.loss.contrastive:
                state = state.add_params(config.scale_optimiser, logit_scale=jnp.ones(()))
        if config.curl.enabled:
            size = config.encoder.features * len(self.perception.spec.images)
            bilinear = jax.random.uniform(keys[2], (size, size))
            own = {"encoder": params["encoder"], "bilinear": bilinear}
            state = state.add_params(config.curl.optimiser, **own).add_targets("encoder")
        if config.critic_trains_encoder:
            state = state.add_params(config.encoder_optimiser, **shared)
        return self.sac.init(state, Features(self.states(params, rows, key)[0]), keys[3])

    def phases(self, budget: Budget) -> list[Phase]:
        """`updates` on a dataset, then `steps` online, from windows of the replay."""
        schedule = budget.schedule
        if schedule.batch_length < 2:
            raise UserError("schedule.batch_length must be at least 2, to hold a step")
        loss = self.config.loss
        steps = schedule.batch_length - 1 if loss.predict_from == "prior" else schedule.batch_length
        choices = {"same_sequence": steps, "other_sequences": schedule.batch_size}
        if self.model and loss.contrastive and choices.get(loss.negatives, 2) < 2:
            raise UserError(f"agent.loss.negatives={loss.negatives} leaves this batch no negatives")
        draw = Draw("windows", schedule.batch_size, self.perception.lead + schedule.batch_length)
        return budget.off_policy_phases(self.update, draw)

    def update(self, state: TrainState, batch: Rows, key: jax.Array) -> Updated:
        crop_key, model_key, curl_key, control_key = jax.random.split(key, 4)
        rows = self.perception.viewed(batch, crop_key)
        metrics: Metrics = {}
        if self.config.trains_model:
            state, metrics = self.fit_model(state, rows, model_key)
        if self.config.curl.enabled:
            state, metrics["loss/curl"] = self.fit_curl(state, batch, curl_key)
        state, more = self.fit_control(state, rows, control_key)
        return state.count_update(), metrics | more

    @jax.named_call
    def fit_model(self, state: TrainState, rows: Rows, key: jax.Array) -> Updated:
        """One step of the world model on viewed `rows`, [B, T, ...]."""
        assert self.model
        config = self.config
        params = {name: x for name, x in state.params.items() if name not in _NOT_OF_MODEL}
        grads, metrics = jax.grad(self.model.loss, has_aux=True)(params, rows, key)
        metrics["model/gradient_norm"] = optax.tree.norm(grads)
        if config.weight_decay:
            decay = config.weight_decay
            grads = jax.tree.map(lambda g, x: g + decay * x * (x.ndim > 1), grads, params)
        if config.loss.contrastive:
            state = state.apply_gradients(
                config.scale_optimiser, logit_scale=grads.pop("logit_scale")
            )
        return state.apply_gradients(config.optimiser, **grads), metrics

    @jax.named_call
    def fit_curl(
        self, state: TrainState, batch: Rows, key: jax.Array
    ) -> tuple[TrainState, jax.Array]:
        """One step of matching two crops of each frame (Laskin et al. 2020)."""
        query, other = (self.perception.viewed(batch, x, True) for x in jax.random.split(key))

        def encode(encoder: Params, rows: Rows) -> jax.Array:
            params = {"gate": state.params["gate"], "encoder": encoder}
            parts = self.perception.image_features(params, rows.observation)
            return jnp.concatenate(parts, -1).reshape(rows.valid.size, -1)

        def curl_loss(params: Params) -> jax.Array:
            keys = encode(state.targets["encoder"], other) @ params["bilinear"]
            logits = jnp.inner(encode(params["encoder"], query), keys, precision="highest")
            return info_nce(logits, (query.valid & ~query.is_unseen).ravel())

        loss, grads = jax.value_and_grad(curl_loss)(state.select("encoder", "bilinear"))
        state = state.apply_gradients(self.config.curl.optimiser, **grads)
        return state.update_target("encoder", self.config.curl.target_rate), loss

    @jax.named_call
    def fit_control(self, state: TrainState, rows: Rows, key: jax.Array) -> Updated:
        """SAC's update, on states that are filtered again with the new weights."""
        filter_key, sac_key = jax.random.split(key)
        filtering = functools.partial(self.states, rows=rows, key=filter_key)
        states, pull_back = jax.vjp(filtering, state.select(*self._shared))
        steps = transitions(states, rows)
        state, metrics, obs_grads = self.sac.update(state, steps, steps.next_obs, sac_key)
        if self.config.critic_trains_encoder:
            state_grads = obs_grads.vector.reshape(states[:, :-1].shape)
            (grads,) = pull_back(jnp.pad(state_grads, ((0, 0), (0, 1), (0, 0))))
            metrics["critic/encoder_gradient_norm"] = optax.tree.norm(grads)
            state = state.apply_gradients(self.config.encoder_optimiser, **grads)
        return state, metrics

    def states(self, params: Params, rows: Rows, key: jax.Array) -> jax.Array:
        """The states that SAC reads of viewed `rows`, [B, T, X]."""
        view = rows.observation
        encode = self.perception.features
        if self.model:
            filtered = self.model.filter(params, encode(params, view), rows, key)
            return self.model.control_state(filtered)
        # The last frame serves only a target, so its share of the backward pass is spared.
        last = encode(stop_gradient(params), {name: x[:, -1:] for name, x in view.items()})
        if rows.valid.shape[1] == 1:
            return last
        return jnp.hstack([encode(params, {name: x[:, :-1] for name, x in view.items()}), last])

    def policy(self, state: TrainState) -> PyTree:
        return state.select(*self._shared, "actor")

    def initial_carry(self, count: int) -> Carry:
        latent = self.model.rssm.initial(count) if self.model else None
        action = jnp.zeros((count, self.spec.action.size))
        return Carry(self.perception.initial_history(count), latent, action, jnp.ones(count, bool))

    def act(
        self, policy: PyTree, carry: Carry, observation: Arrays, key: jax.Array, explore: bool
    ) -> Decided:
        filter_keys, action_keys = jax.vmap(jax.random.split, out_axes=1)(key)
        raw, history = self.perception.observe(carry.history, observation)
        state = self.perception.features(policy, self.perception.view_of(raw))[:, 0]
        latent = None
        if self.model:
            step = jax.vmap(functools.partial(self.model.step, policy))
            state, latent = step(carry.latent, (state, carry.action, carry.is_first), filter_keys)
        action = self.sac.decide(policy["actor"], Features(state), action_keys, explore)
        return action, Carry(history, latent, action, jnp.zeros_like(carry.is_first)), {}

    def predictor(self) -> CorePredictor | None:
        if not (self.model and self.config.trains_model):
            return None
        return CorePredictor(self.model, self.perception, self.config.loss)

    def report(self, state: TrainState, evaluation: Evaluation) -> Report:
        metrics = world_models.model_metrics(self.assess, state, evaluation)
        return metrics | world_models.illustrations(
            self.illustrate, self.samples, state, evaluation
        )

    def assess(self, state: TrainState, batch: Rows) -> Metrics:
        """The model's losses on held-out sequences, with centre crops and every negative."""
        if not (self.model and self.config.trains_model):
            return {}
        rows = self.perception.viewed(batch, None)
        _, metrics = self.model.loss(state.params, rows, jax.random.key(0), is_training=False)
        return {name.replace("/", "_"): x for name, x in metrics.items() if "loss/" in name}

    def illustrate(self, state: TrainState, rows: Rows, known: jax.Array, key: Array) -> Arrays:
        """Clips of what the agent sees and expects of `rows`. With a `key`, crops are random."""
        viewed = self.perception.viewed(rows, key)
        known = known[:, self.perception.lead :]
        return picture_clips(self.perception, self.model, state.params, viewed, known)

    def samples(self, state: TrainState, batch: Rows, key: jax.Array) -> Arrays:
        """The values that SAC's update would work with on a training batch."""
        crop_key, filter_key, sac_key = jax.random.split(key, 3)
        rows = self.perception.viewed(batch, crop_key)
        steps = transitions(self.states(state.params, rows, filter_key), rows)
        return self.sac.samples(state, steps, sac_key)


def transitions(states: jax.Array, rows: Rows) -> Transitions:
    """The B (T - 1) steps between `states`, [B, T, X]. One into a new episode has no weight."""
    weight = (rows.valid & ~rows.is_first).astype(jnp.float32)
    obs = states[:, :-1].reshape(-1, states.shape[2])
    action, reward, next_obs, is_terminal, weight = (
        x[:, 1:].reshape(-1, *x.shape[2:])
        for x in (rows.action, rows.reward, states, rows.is_terminal, weight)
    )
    return Transitions(Features(obs), action, reward, Features(next_obs), is_terminal, weight)


# What CoRe and its baselines see, let through their gate, and expect.


def picture_clips(
    perception: Perception, model: CoreModel | None, params: Params, rows: Rows, known: jax.Array
) -> Arrays:
    """Clips, uint8 [B, T, H, W, C], for each camera and kind, of viewed `rows`, [B, T, ...].

    The open loop sees only the steps that `known`, [B, T], marks.
    """
    view = rows.observation
    decoded = {}
    if model and "decoder" in params:
        features = perception.features(params, view)
        key, prior_key = jax.random.split(jax.random.key(0))
        states, _ = model.head_states(params, model.filter(params, features, rows, key), prior_key)
        blind = model.filter(params, features, rows, key, known)
        states["open loop"] = model.head_states(params, blind, prior_key)[0]["posterior"]
        for title, state in states.items():
            predicted = model.predict(params, state, features.shape[-1])
            decoded[title] = model.decode(params["decoder"], predicted, view)

    shown: Arrays = {}
    for index, camera in enumerate(perception.spec.images):
        stacks = view[f"image{index}"] / 255
        newest = slice(-camera.shape[2], None)
        own = {"input": stacks[..., newest]}
        if gate := params["gate"].get(f"image{index}"):
            own["gate"] = perception.masks(gate, stacks)[..., newest]
        if perception.has_clean_image:
            own["clean"] = view[f"target{index}"] / 255
        own |= {title: frames[f"target{index}"] for title, frames in decoded.items()}
        # The numbers keep the rows in order, since a compiled call sorts its keys.
        shown |= {f"{index:02d}{row} {title}": x for row, (title, x) in enumerate(own.items())}
    return jax.tree.map(lambda x: jnp.round(255 * jnp.clip(x, 0, 1)).astype(jnp.uint8), shown)
