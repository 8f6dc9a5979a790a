"""CoRe's cell and heads for the RSSM, which normalise their outputs (Srivastava et al. 2021)."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxwm.maths.distributions import Gaussian, OneHots
from jaxwm.models.layers import MLP, NORM_EPSILON, Style
from jaxwm.models.rssm import Latent

_LOG_STD_LIMIT = 10


class NormedCell(nn.Module):
    """Hidden layers, then a GRU with one normalised product, which starts by keeping most."""

    hidden: tuple[int, ...]
    style: Style

    @nn.compact
    def __call__(self, latent: Latent, action: jax.Array) -> jax.Array:
        belief = latent.belief
        x = self.style.hidden_layers(jnp.concatenate([latent.state, action], -1), self.hidden)
        gates = self.style.dense(3 * belief.shape[-1], "gates", use_bias=False)
        normed = nn.LayerNorm(NORM_EPSILON, name="norm")(gates(jnp.concatenate([x, belief], -1)))
        reset, candidate, update = jnp.split(normed, 3, -1)
        share = nn.sigmoid(update - 1)
        return share * jnp.tanh(nn.sigmoid(reset) * candidate) + (1 - share) * belief


class NoMemory(nn.Module):
    """Stands in for a cell: the belief is only the last state and action."""

    @nn.compact
    def __call__(self, latent: Latent, action: jax.Array) -> jax.Array:
        return jnp.concatenate([latent.state, action], -1)


class StateHead(nn.Module):
    """[..., D] to the distribution of [..., size]: Gaussian, or one-hot blocks of `classes`."""

    hidden: tuple[int, ...]
    size: int
    classes: int | None
    style: Style

    @nn.compact
    def __call__(self, x: jax.Array) -> Gaussian | OneHots:
        size = self.size if self.classes else 2 * self.size
        output = MLP(self.hidden, size, self.style, name="network")(x)
        output = nn.LayerNorm(NORM_EPSILON, name="norm")(output)
        if self.classes:
            return OneHots(nn.log_softmax(output.reshape(*x.shape[:-1], -1, self.classes)))
        mean, log_std = jnp.split(output, 2, -1)
        return Gaussian(mean, jnp.exp(jnp.clip(log_std, -_LOG_STD_LIMIT, _LOG_STD_LIMIT)))


class NormedPosterior(nn.Module):
    """A `StateHead` on [embedding, belief], whose first layer is split as in `Posterior`."""

    hidden: tuple[int, ...]
    size: int
    classes: int | None
    style: Style
    reads_belief: bool

    def setup(self) -> None:
        self.embedding = self.style.dense(self.hidden[0], None)
        self.belief = self.style.dense(self.hidden[0], None, use_bias=False)
        self.head = StateHead(self.hidden[1:], self.size, self.classes, self.style)

    def project(self, embedding: jax.Array) -> jax.Array:
        """The part that does not depend on the recurrence: [..., E] to [..., hidden]."""
        return self.embedding(embedding)

    def __call__(self, belief: jax.Array, projected: jax.Array) -> Gaussian | OneHots:
        x = projected + self.belief(belief) if self.reads_belief else projected
        return self.head(self.style.activate(x))
