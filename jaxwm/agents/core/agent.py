"""CoRe (Srivastava et al. 2021): SAC on the filtered states of a contrastive world model.

Its baselines are settings of this agent: reconstruction, recurrent SAC, pixel SAC, RAD and CURL.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient

from jaxwm.agents.base import Agent, Arrays, Decided, Metrics, continuous_size
from jaxwm.agents.core import pictures
from jaxwm.agents.core.config import CoreSettings
from jaxwm.agents.core.model import CoreModel
from jaxwm.agents.core.perception import Perception
from jaxwm.agents.core.predictor import CorePredictor
from jaxwm.agents.parts import reports
from jaxwm.agents.parts.preprocessing import Transitions
from jaxwm.agents.parts.train_state import TrainState, Updated
from jaxwm.agents.report import Evaluation, Report
from jaxwm.agents.sac import SAC
from jaxwm.agents.schedule import Budget, Phase
from jaxwm.aliases import Array, Params, PyTree
from jaxwm.data.draws import Draw
from jaxwm.data.rows import Rows, blank, layout
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.maths.contrastive import info_nce
from jaxwm.models.heads import Features
from jaxwm.models.layers import Style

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
        metrics = reports.model_metrics(self.assess, state, evaluation)
        return metrics | reports.illustrations(self.illustrate, self.samples, state, evaluation)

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
        return pictures.clips(self.perception, self.model, state.params, viewed, known)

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
