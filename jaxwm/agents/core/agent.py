"""CoRe (Srivastava et al. 2021): SAC on the filtered states of a contrastive world model.

Its baselines are settings of this agent: reconstruction, recurrent SAC, pixel SAC, RAD and CURL.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient

from jaxwm.agents.base import Arrays, Metrics
from jaxwm.agents.core import pictures
from jaxwm.agents.core.config import CoreSettings
from jaxwm.agents.core.model import CoreModel
from jaxwm.agents.core.perception import Perception
from jaxwm.agents.parts.critics import continuous_size
from jaxwm.agents.parts.inputs import Transitions
from jaxwm.agents.parts.train_state import Learned
from jaxwm.agents.sac import SoftActorCritic
from jaxwm.agents.schedule import Budget, Phase
from jaxwm.data.draws import Draw
from jaxwm.data.rows import Rows, blank, layout
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.maths.contrastive import info_nce
from jaxwm.models.heads import Features
from jaxwm.models.layers import Style

_NOT_OF_MODEL = ("actor", "critic", "log_temperature", "logit_scale", "bilinear")


@dataclasses.dataclass(frozen=True)
class CoreConfig(CoreSettings):
    """The defaults are those of the paper's code."""

    def build(self, spec: Spec) -> "Core":
        self.require_fitting(spec)
        return Core(self, spec)


class Carry(NamedTuple):
    """What an environment's last decision leaves for the next."""

    history: Any  # The frame stack.
    latent: Any  # None without a model.
    action: jax.Array  # [A].
    is_first: jax.Array


class Core:
    """The model's loss, CURL's and the critics' each step the encoder, through their own Adam."""

    def __init__(self, config: CoreConfig, spec: Spec) -> None:
        self.config, self.spec, size = config, spec, continuous_size(spec, "CoRe")
        style = Style(config.activation, config.precision, is_orthogonal=True)
        view = config.view_for([entry.shape for entry in spec.images])
        self.perception = Perception(view, config.encoder, style, spec)
        self.model: CoreModel | None = None
        self._shared: tuple[str, ...] = Perception.names  # Between an observation and SAC's state.
        if config.model.kind != "none":
            self.model = CoreModel(config.model, config.loss, style, self.perception, size)
            self._shared += CoreModel.filtering
        self.sac = SoftActorCritic(config, size, reports_gradients=True)

    def init(self, key: jax.Array) -> Learned:
        config, keys = self.config, jax.random.split(key, 4)
        params, features = self.perception.init(keys[0])
        rows = self.perception.viewed(blank(layout(self.spec), 1, self.perception.lead + 1), None)
        if self.model:
            params |= self.model.init(keys[1], features, rows.observation)
        state, shared = Learned.empty({}), {name: params[name] for name in self._shared}
        state = state.holding(params=shared)
        if config.trains_model:
            state = state.adding(config.optimiser, **params)
            if config.loss.contrastive:
                state = state.adding(config.scale_optimiser, logit_scale=jnp.ones(()))
        if config.curl.enabled:
            size = config.encoder.features * len(self.perception.cameras)
            bilinear = jax.random.uniform(keys[2], (size, size))
            state = state.adding(
                config.curl.optimiser, encoder=params["encoder"], bilinear=bilinear
            )
            state = state.with_targets("encoder")
        if config.critic_trains_encoder:
            state = state.adding(config.encoder_optimiser, **shared)
        return self.sac.init(state, Features(self.states(params, rows, key)[0]), keys[3])

    def phases(self, budget: Budget) -> list[Phase]:
        """`updates` on a dataset, then `steps` online, from windows of the replay."""
        schedule = budget.schedule
        if schedule.batch_length < 2:
            raise UserError("schedule.batch_length must be at least 2, to hold a step")
        loss = self.config.loss
        steps = schedule.batch_length - (loss.predict_from == "prior")
        choices = {"same_sequence": steps, "other_sequences": schedule.batch_size}
        if self.model and loss.contrastive and choices.get(loss.negatives, 2) < 2:
            raise UserError(f"agent.loss.negatives={loss.negatives} leaves this batch no negatives")
        draw = Draw("windows", schedule.batch_size, self.perception.lead + schedule.batch_length)
        return budget.off_policy_phases(self.update, draw)

    def update(self, state: Learned, batch: Rows, key: jax.Array) -> tuple[Learned, Metrics]:
        crop_key, model_key, curl_key, control_key = jax.random.split(key, 4)
        rows, metrics = self.perception.viewed(batch, crop_key), Metrics()
        if self.config.trains_model:
            state, metrics = self.fit_model(state, rows, model_key)
        if self.config.curl.enabled:
            state, metrics["loss/curl"] = self.fit_curl(state, batch, curl_key)
        state, more = self.fit_control(state, rows, control_key)
        return state.counted(), metrics | more

    @jax.named_call
    def fit_model(self, state: Learned, rows: Rows, key: jax.Array) -> tuple[Learned, Metrics]:
        """One step of the world model on viewed `rows`, [B, T, ...]."""
        assert self.model
        config, names = self.config, [name for name in state.params if name not in _NOT_OF_MODEL]
        params = state.select(*names, *["logit_scale"] * bool(config.loss.contrastive))
        gradients, metrics = jax.grad(self.model.loss, has_aux=True)(params, rows, key)
        metrics["model/gradient_norm"] = optax.tree.norm(gradients)
        if config.weight_decay:
            decay = config.weight_decay
            gradients = jax.tree.map(lambda g, x: g + decay * x * (x.ndim > 1), gradients, params)
        if config.loss.contrastive:
            state = state.stepped(config.scale_optimiser, logit_scale=gradients.pop("logit_scale"))
        return state.stepped(config.optimiser, **gradients), metrics

    @jax.named_call
    def fit_curl(self, state: Learned, batch: Rows, key: jax.Array) -> tuple[Learned, jax.Array]:
        """One step of matching two crops of each frame (Laskin et al. 2020)."""
        query, other = (self.perception.viewed(batch, x, True) for x in jax.random.split(key))

        def encode(encoder: Any, rows: Rows) -> jax.Array:
            params = {"gate": state.params["gate"], "encoder": encoder}
            parts = self.perception.image_features(params, rows.observation)
            return jnp.concatenate(parts, -1).reshape(rows.valid.size, -1)

        def loss(params: Any) -> jax.Array:
            keys = encode(state.targets["encoder"], other) @ params["bilinear"]
            logits = jnp.inner(encode(params["encoder"], query), keys, precision="highest")
            return info_nce(logits, (query.valid & ~query.is_unseen).ravel())

        value, gradients = jax.value_and_grad(loss)(state.select("encoder", "bilinear"))
        state = state.stepped(self.config.curl.optimiser, **gradients)
        return state.tracked("encoder", self.config.curl.target_rate), value

    @jax.named_call
    def fit_control(self, state: Learned, rows: Rows, key: jax.Array) -> tuple[Learned, Metrics]:
        """SAC's update, on states that are filtered again with the new weights."""
        filter_key, sac_key = jax.random.split(key)
        filtering = functools.partial(self.states, rows=rows, key=filter_key)
        states, pull_back = jax.vjp(filtering, state.select(*self._shared))
        steps = transitions(states, rows)
        state, metrics, by_steps = self.sac.update(state, steps, steps.then, sac_key)
        if self.config.critic_trains_encoder:
            by_states = by_steps.vector.reshape(states[:, :-1].shape)
            (gradients,) = pull_back(jnp.pad(by_states, ((0, 0), (0, 1), (0, 0))))
            metrics["critic/encoder_gradient_norm"] = optax.tree.norm(gradients)
            state = state.stepped(self.config.encoder_optimiser, **gradients)
        return state, metrics

    def states(self, params: Any, rows: Rows, key: jax.Array) -> jax.Array:
        """What SAC reads of viewed `rows`, [B, T, X]."""
        view, encode = rows.observation, self.perception.features
        if self.model:
            return self.model.control_state(
                self.model.filter(params, encode(params, view), rows, key)
            )
        # The last frame serves only a target, so its share of the backward pass is spared.
        last = encode(stop_gradient(params), {name: x[:, -1:] for name, x in view.items()})
        if rows.valid.shape[1] == 1:
            return last
        return jnp.hstack([encode(params, {name: x[:, :-1] for name, x in view.items()}), last])

    def policy(self, state: Learned) -> Any:
        return state.select(*self._shared, "actor")

    def initial_carry(self, count: int) -> Carry:
        latent = self.model.rssm.initial(count) if self.model else None
        action = jnp.zeros((count, self.spec.action.size))
        return Carry(self.perception.initial_history(count), latent, action, jnp.ones(count, bool))

    def act(
        self, policy: Any, carry: Carry, observation: Arrays, key: jax.Array, explore: bool
    ) -> tuple[jax.Array, Carry, Arrays]:
        filter_keys, action_keys = jax.vmap(jax.random.split, out_axes=1)(key)
        view, history = self.perception.observe(carry.history, observation)
        state, latent = self.perception.features(policy, view)[:, 0], None
        if self.model:
            step = jax.vmap(functools.partial(self.model.step, policy))
            state, latent = step(carry.latent, state, carry.action, carry.is_first, filter_keys)
        action = self.sac.decide(policy["actor"], Features(state), action_keys, explore)
        return action, Carry(history, latent, action, jnp.zeros_like(carry.is_first)), {}

    def assess(self, state: Learned, batch: Rows) -> Metrics:
        """The model's losses on held-out sequences, with centre crops and every negative."""
        if not (self.model and self.config.trains_model):
            return {}
        rows = self.perception.viewed(batch, None)
        _, metrics = self.model.loss(state.params, rows, jax.random.key(0), is_training=False)
        return {name.replace("/", "_"): x for name, x in metrics.items() if "loss/" in name}

    def illustrate(self, state: Learned, rows: Rows, known: jax.Array, key: Any) -> Arrays:
        """See `Illustrator`."""
        viewed, known = self.perception.viewed(rows, key), known[:, self.perception.lead :]
        return pictures.clips(self.perception, self.model, state.params, viewed, known)

    def samples(self, state: Learned, batch: Rows, key: jax.Array) -> Arrays:
        """See `Illustrator`."""
        crop_key, filter_key, sac_key = jax.random.split(key, 3)
        rows = self.perception.viewed(batch, crop_key)
        steps = transitions(self.states(state.params, rows, filter_key), rows)
        return self.sac.samples(state, steps, sac_key)


def transitions(states: jax.Array, rows: Rows) -> Transitions:
    """The B (T - 1) steps between `states`, [B, T, X]. One into a new episode has no weight."""
    weight = (rows.valid & ~rows.is_first).astype(jnp.float32)
    now = states[:, :-1].reshape(-1, states.shape[2])
    action, reward, then, is_terminal, weight = (
        x[:, 1:].reshape(-1, *x.shape[2:])
        for x in (rows.action, rows.reward, states, rows.is_terminal, weight)
    )
    return Transitions(Features(now), action, reward, Features(then), is_terminal, weight)
