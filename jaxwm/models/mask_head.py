"""Predicts an action mask, so that a world model imagines only actions that it could have seen."""

import jax
import jax.numpy as jnp
import optax

from jaxwm.aliases import Params
from jaxwm.envs.spec import Spec
from jaxwm.maths.reductions import masked_mean
from jaxwm.models.layers import MLP, Network, Style


class MaskHead:
    """A network from a latent's features, under the name `mask`. Without a mask it is nothing."""

    def __init__(self, spec: Spec, hidden: int) -> None:
        self._spec = spec
        self._network = Network(MLP((hidden,), spec.action.size, Style("elu")))

    def init(self, key: jax.Array, features: jax.Array) -> Params:
        """Its parameters by name, for `features`, [1, F]."""
        return {"mask": self._network.init(key, features)} if self._spec.mask else {}

    def predict(self, params: Params, features: jax.Array) -> jax.Array | None:
        """The actions, [..., A], that are likely to be allowed in `features`, [..., F]."""
        return self._network(params["mask"], features) > 0 if self._spec.mask else None

    def losses(
        self, params: Params, features: jax.Array, observation: Params, valid: jax.Array
    ) -> dict[str, jax.Array]:
        """The cross-entropy by name, for `features`, [B, T, F], and the rows that are `valid`."""
        if not self._spec.mask:
            return {}
        logits = self._network(params["mask"], features)
        errors = optax.sigmoid_binary_cross_entropy(logits, self._spec.mask_in(observation) > 0)
        return {"mask": masked_mean(jnp.sum(errors, -1), valid)}
