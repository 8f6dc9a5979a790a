"""Behavioural cloning (Pomerleau 1991): predict the demonstrated action."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from jaxwm.agents.base import Arrays, Loss
from jaxwm.agents.parts.model_free import ModelFree, ModelFreeConfig
from jaxwm.agents.parts.train_state import Normalisers, OptimiserConfig, TrainState, Updated
from jaxwm.agents.schedule import UPDATE, Budget, Job, Phase
from jaxwm.aliases import Params
from jaxwm.data.draws import Draw
from jaxwm.data.rows import Rows
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.integers import ceil_div
from jaxwm.nn.distributions import Categoricals, draw_each
from jaxwm.nn.heads import ActorNetwork, Features, NetworkConfig
from jaxwm.nn.layers import Network
from jaxwm.nn.losses import masked_mean

_MAX_VALIDATED_STEPS = {"vectors": 2**14, "images": 2**8}
# Longer actions report only their mean error, since each entry would get a plot.
_MAX_REPORTED_ENTRIES = 32


@dataclasses.dataclass(frozen=True)
class BCConfig(ModelFreeConfig):
    """The settings of BC, which uses the environment only for evaluation."""

    actor: NetworkConfig = NetworkConfig()
    optimiser: OptimiserConfig = OptimiserConfig(1e-3, decay="halving")

    keeps_dataset = True
    learns_from_rewards = False

    def build(self, spec: Spec) -> "BC":
        return BC(self, spec)


class BC(ModelFree):
    """The agent. Its loss compares the action as it is taken, after the tanh."""

    def __init__(self, config: BCConfig, spec: Spec) -> None:
        super().__init__(config, spec)
        self.config = config
        self._choices = spec.action.choices
        self._actor = Network(ActorNetwork(config.actor, spec.action.size, config.precision))

    def init(self, key: jax.Array) -> TrainState:
        trunk_key, actor_key = jax.random.split(key)
        trunk, obs = self.inputs.init_trunk(trunk_key)
        actor = self._actor.init(actor_key, obs)
        state = self.inputs.initial_state()
        return state.add_params(self.config.optimiser, trunk=trunk, actor=actor)

    def phases(self, budget: Budget) -> list[Phase]:
        """Updates, with a validation after as many as would pass over the training steps once."""
        if budget.steps:
            raise UserError("BC collects nothing, so steps must be 0; its budget is updates")
        budget.require_dataset("BC")
        size = budget.schedule.batch_size
        length = self.inputs.length
        jobs = [Job(UPDATE, self.update, Draw("steps", size, length, "dataset"))]
        if budget.holdout_steps:
            limit = _MAX_VALIDATED_STEPS["images" if self.spec.images else "vectors"]
            room = 1 << budget.holdout_steps.bit_length()  # Seeds can share calls of one shape.
            draw = Draw("survey", min(room, limit), length, "holdout")
            epoch = min(ceil_div(budget.training_steps, size), budget.updates)
            jobs.append(Job("validate", self.validate, draw, epoch))
        return [*self.inputs.phases_before(budget), Phase("offline", jobs, budget.updates)]

    def decide(
        self, params: Params, obs: Features, key: jax.Array, explore: bool
    ) -> tuple[jax.Array, Arrays]:
        output = self._actor(params["actor"], obs)
        if not self._choices:
            return jnp.tanh(output), {}
        policy = Categoricals.from_logits(output, self._choices.counts, mask=obs.mask)
        noise = draw_each(jax.random.gumbel, key, self.spec.action.size)
        return policy.sample(noise) if explore else policy.mode(), {}

    def update(self, state: TrainState, batch: Rows, key: jax.Array) -> Updated:
        grad = jax.value_and_grad(self.loss, has_aux=True)
        (loss, metrics), grads = grad(state.params, state.normalisers, batch, key)
        metrics |= {
            "loss/actor": loss,
            "actor/gradient_norm": optax.tree.norm(grads),
            "actor/weight_norm": optax.tree.norm(state.params),
        }
        return state.apply_gradients(self.config.optimiser, **grads).count_update(), metrics

    def validate(self, state: TrainState, batch: Rows, key: jax.Array) -> Updated:
        """The loss on held-out episodes."""
        loss, _ = self.loss(state.params, state.normalisers, batch, None)
        return state, {"loss/validation": loss}

    def loss(
        self, params: Params, normalisers: Normalisers, batch: Rows, key: jax.Array | None
    ) -> Loss:
        """The squared error, averaged over an action's entries, or the cross-entropy."""
        steps = self.inputs.transitions(batch)
        obs = self.inputs.encode(params["trunk"], normalisers, steps.obs, key)
        output = self._actor(params["actor"], obs)
        if self._choices:
            policy = Categoricals.from_logits(output, self._choices.counts, mask=obs.mask)
            loss = -policy.log_probability(steps.action)
            per_step = {"actor/accuracy": (policy.mode() == steps.action).all(-1)}
        else:
            error = jnp.abs(jnp.tanh(output) - steps.action)
            loss = (error**2).mean(-1)
            per_step = {"actor/error": error.mean(-1)}
            if 1 < error.shape[1] <= _MAX_REPORTED_ENTRIES:
                per_step |= {f"action_error/{index:02d}": x for index, x in enumerate(error.T)}
        metrics = {name: masked_mean(values, steps.weight) for name, values in per_step.items()}
        return masked_mean(loss, steps.weight), metrics
