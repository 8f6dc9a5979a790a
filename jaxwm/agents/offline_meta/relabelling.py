"""Contexts that show one task's rewards under another task's behaviour.

Each task's log comes from its own policy, so an encoder can tell tasks apart by where that policy
goes, and then fails on the contexts of any other. Swapping the behaviour leaves it only the rewards
to go by, as in MBML (Li et al. 2020). Where the tasks' rewards do not differ, that would leave it
nothing, so the contexts then stay as they are.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxwm.agents.parts.optimiser import OptimiserConfig
from jaxwm.agents.parts.train_state import TrainState, Updated
from jaxwm.aliases import Params
from jaxwm.maths.reductions import masked_mean
from jaxwm.models.layers import MLP, Network, Precision, Style
from jaxwm.models.task_encoders import Context
from jaxwm.settings import Fraction, Layers, NonNegative


@dataclasses.dataclass(frozen=True)
class RelabelConfig:
    """The `agent.relabel` section."""

    # The share of training contexts whose steps come from another task's log, with the rewards
    # that a learned model gives them in their own task. The encoder then cannot go by behaviour.
    share: Fraction = 0.0
    # Relabels only while that changes the rewards by this share of their variance, beyond what
    # the model's own error explains. With none, always.
    least_change: NonNegative | None = 0.1
    # The widths of the hidden layers of the model that relabels rewards.
    hidden: Layers = (64, 64)
    optimiser: OptimiserConfig = OptimiserConfig(3e-3)


class Relabeller:
    """A model of every training task's reward, whose parameters are `reward_model`."""

    def __init__(self, config: RelabelConfig, tasks: int, precision: Precision) -> None:
        self.config = config
        self._tasks = tasks
        self._network = Network(MLP(config.hidden, 1, Style("elu", precision)))

    def init(self, state: TrainState, context: Context, key: jax.Array) -> TrainState:
        """Adds the parameters, for contexts like this."""
        params = self._network.init(key, self._inputs(context, jnp.zeros(len(context.obs), int)))
        return state.add_params(self.config.optimiser, reward_model=params)

    def fit(self, state: TrainState, context: Context, task: jax.Array) -> Updated:
        """One step on the real rewards of a context of each `task`, [B]."""

        def squared_error(params: Params) -> jax.Array:
            error = self._network(params, self._inputs(context, task)) - context.reward
            return masked_mean(error[..., 0] ** 2, context.valid)

        loss, grads = jax.value_and_grad(squared_error)(state.params["reward_model"])
        state = state.apply_gradients(self.config.optimiser, reward_model=grads)
        return state, {"loss/reward_model": loss}

    def relabel(
        self,
        state: TrainState,
        context: Context,
        task: jax.Array,
        error: jax.Array | float = 0.0,
        sources: int = 1,
    ) -> Context:
        """`context`, in which a share of the tasks, [B], have the steps of other tasks.

        Every second one of those has an equal part from each of the next `sources` tasks, and the
        others have all from the next. `error` is the model's mean squared one, on real rewards.
        """
        count = round(self.config.share * len(task))
        rows, steps = np.ogrid[:count, : context.valid.shape[1]]
        lenders = (rows + 1 + (rows % 2) * (steps * sources // steps.size)) % len(task)
        borrowed = jax.tree.map(lambda x: x[lenders, steps], context)
        reward = self._network(state.params["reward_model"], self._inputs(borrowed, task[:count]))
        relabelled = borrowed._replace(reward=reward)
        mixed = jax.tree.map(lambda new, old: old.at[:count].set(new), relabelled, context)
        if self.config.least_change is None:
            return mixed
        real, valid = borrowed.reward[..., 0], borrowed.valid
        change = masked_mean((reward[..., 0] - real) ** 2, valid)
        variance = masked_mean((real - masked_mean(real, valid)) ** 2, valid)
        rewards_differ = change > 2 * error + self.config.least_change * variance
        return optax.tree.where(rewards_differ, mixed, context)

    def _inputs(self, context: Context, task: jax.Array) -> jax.Array:
        """Each step beside its task's number as a one-hot vector, [B, T, X]."""
        names = jax.nn.one_hot(task, self._tasks)[:, None].repeat(context.obs.shape[1], 1)
        return jnp.concatenate([context.obs, context.action, context.next_obs, names], -1)
