"""DreamerV3's cell and heads for the RSSM: a GRU in blocks, and categorical states."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxwm.maths.distributions import GumbelOneHots, with_uniform
from jaxwm.maths.platforms import is_for_cpu
from jaxwm.models.layers import Dense, Precision
from jaxwm.models.rms_layers import BlockDense, RMSNetwork, activate, fan_in_normal
from jaxwm.models.rssm import Latent


class BlockCell(nn.Module):
    """A GRU whose belief is in blocks. They hear of each other only through one narrow layer."""

    hidden: int
    blocks: int
    precision: Precision

    @nn.compact
    def __call__(self, latent: Latent, action: jax.Array) -> jax.Array:
        *batch, size = latent.belief.shape
        block = size // self.blocks
        sources = {"belief": latent.belief, "state": latent.state, "action": action.clip(-1, 1)}
        inputs = [
            Dense(self.hidden, fan_in_normal(), self.precision, name=name)(source)
            for name, source in sources.items()
        ]
        shared = activate(jnp.stack(inputs, -2), "input_norm", scaled_axes=2).reshape(*batch, -1)

        # Each block reads its own part of the belief, and all of `shared`.
        own = latent.belief.reshape(*batch, self.blocks, block)
        start = fan_in_normal(inputs=size + self.blocks * shared.shape[-1])
        x = BlockDense(block, start, name="own")(own.astype(self.precision)).reshape(*batch, size)
        x += Dense(size, start, self.precision, use_bias=False, name="shared")(shared)
        x = activate(x, "norm").reshape(own.shape)

        gates = BlockDense(3 * block, name="gates")(x).astype(jnp.float32)
        # The belief stays flat: XLA's GPU compiler stalls on reshapes that are chained over steps.
        parts = [part.reshape(*batch, size) for part in jnp.split(gates, 3, -1)]
        # Fused with that change of layout, the arithmetic is not vectorised on a CPU.
        reset, candidate, update = jax.lax.optimization_barrier(parts) if is_for_cpu() else parts
        share = nn.sigmoid(update - 1)
        return share * jnp.tanh(nn.sigmoid(reset) * candidate) + (1 - share) * latent.belief


class CategoricalHead(nn.Module):
    """[..., D] to `count` choices among `classes`, each mixed with a `uniform` share."""

    hidden: tuple[int, ...]
    count: int
    classes: int
    uniform: float
    precision: Precision

    @nn.compact
    def __call__(self, x: jax.Array) -> GumbelOneHots:
        size = self.count * self.classes
        logits = RMSNetwork(self.hidden, size, self.precision, name="network")(x)
        logits = logits.reshape(*x.shape[:-1], self.count, self.classes)
        return GumbelOneHots(with_uniform(logits, self.uniform))


class CategoricalPosterior(nn.Module):
    """One layer on [belief, embedding], which have `inputs` entries, split as in `Posterior`."""

    hidden: int
    inputs: int
    head: CategoricalHead

    @nn.compact
    def project(self, embedding: jax.Array) -> jax.Array:
        """The part that does not depend on the recurrence: [..., E] to [..., hidden]."""
        return self._dense(name="embedding")(embedding)

    @nn.compact
    def __call__(self, belief: jax.Array, projected: jax.Array) -> GumbelOneHots:
        x = self._dense(name="belief", use_bias=False)(belief) + projected
        return self.head(activate(x, "norm"))

    @nn.nowrap
    def _dense(self, name: str, use_bias: bool = True) -> Dense:
        start = fan_in_normal(inputs=self.inputs)
        return Dense(self.hidden, start, self.head.precision, use_bias=use_bias, name=name)
