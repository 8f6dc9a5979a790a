"""Learns which states are terminal, for a task that has no rule."""

import jax
import jax.numpy as jnp
import optax

from jaxwm.agents.mbpo.dynamics import DynamicsConfig
from jaxwm.agents.parts.preprocessing import Transitions
from jaxwm.agents.parts.train_state import TrainState, Updated
from jaxwm.aliases import Params
from jaxwm.maths.reductions import masked_mean
from jaxwm.models.layers import MLP, Network, Style

# A warm start takes it with the `model`.
NAME = "model.endings"
# Until it has seen one, it takes no state for terminal.
_INITIAL_LOGIT = -4.0


class Endings:
    """A classifier of states, which is fitted beside the ensemble and with its settings."""

    def __init__(self, config: DynamicsConfig) -> None:
        self._config = config
        self._network = Network(MLP(config.hidden[:2], 1, Style(config.activation)))

    def init(self, state: TrainState, example: jax.Array, key: jax.Array) -> TrainState:
        """Adds the parameters, for states like `example`, [1, S]."""
        return state.add_params(self._config.optimiser, **{NAME: self._network.init(key, example)})

    def is_terminal(self, state: TrainState, states: jax.Array) -> jax.Array:
        """Whether each of `states`, [N, S], is likely to be terminal: bool [N]."""
        return self._logit(state.params[NAME], states) > 0

    def epoch(self, state: TrainState, pool: Transitions, key: jax.Array) -> Updated:
        """As many steps as an epoch of the ensemble has, on minibatches of `pool`."""
        config = self._config

        def loss(params: Params, rows: jax.Array) -> jax.Array:
            logit = self._logit(params, pool.next_obs.vector[rows])
            error = optax.sigmoid_binary_cross_entropy(logit, pool.is_terminal[rows])
            return masked_mean(error, pool.weight[rows])

        def step(trained: TrainState, rows: jax.Array) -> tuple[TrainState, jax.Array]:
            error, grads = jax.value_and_grad(loss)(trained.params[NAME], rows)
            return trained.apply_gradients_apart(config.optimiser, **{NAME: grads}), error

        shape = config.epoch_batches, config.batch_size
        state, errors = state.scan(step, jax.random.randint(key, shape, 0, len(pool.weight)))
        return state, {"loss/endings": jnp.mean(errors)}

    def _logit(self, params: Params, states: jax.Array) -> jax.Array:
        return self._network(params, states)[..., 0] + _INITIAL_LOGIT
