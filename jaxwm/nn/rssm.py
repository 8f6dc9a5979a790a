"""The recurrent state-space model (Hafner et al. 2019).

    h_t = cell(h_{t-1}, s_{t-1}, a_{t-1})        the belief
    s_t ~ prior(h_t) or posterior(h_t, e_t)      the stochastic state; e_t embeds observation t

`RSSM` is the scan; the cell and the two heads are modules that an agent chooses.
"""

import dataclasses
from typing import Any, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxwm.aliases import Params, PyTree
from jaxwm.backend.control_flow import recur
from jaxwm.nn.distributions import Gaussian
from jaxwm.nn.layers import MLP, Network, Style

# What the heads return, such as a `Gaussian` or `OneHots`.
Distribution = Any


class Latent(NamedTuple):
    """The model's state: [..., belief] and [..., state], both float32."""

    belief: jax.Array
    state: jax.Array

    @property
    def features(self) -> jax.Array:
        """What decoders and heads read, [..., belief + state]."""
        return jnp.concatenate([self.belief, self.state], -1)


class Cell(nn.Module):
    """A dense layer and a GRU. As in TensorFlow, the reset gate acts before the matrix product."""

    hidden: int
    style: Style

    @nn.compact
    def __call__(self, latent: Latent, action: jax.Array) -> jax.Array:
        dense = self.style.dense
        belief = latent.belief
        size = belief.shape[-1]
        x = dense(self.hidden, "in")(jnp.concatenate([latent.state, action], -1))
        x = self.style.activate(x)
        gates = dense(2 * size, "gates", bias_init=nn.initializers.ones)
        reset, keep = jnp.split(nn.sigmoid(gates(jnp.concatenate([x, belief], -1))), 2, -1)
        candidate = jnp.tanh(dense(size, "candidate")(jnp.concatenate([x, reset * belief], -1)))
        return keep * belief + (1 - keep) * candidate


class Prior(nn.Module):
    """The state's distribution given the belief alone."""

    hidden: int
    size: int
    min_std: float
    style: Style

    @nn.compact
    def __call__(self, belief: jax.Array) -> Gaussian:
        network = MLP((self.hidden,), 2 * self.size, self.style, name="network")
        return _gaussian(network(belief), self.min_std)


class Posterior(nn.Module):
    """One hidden layer on [belief, embedding], split so that the larger part leaves the scan."""

    hidden: int
    size: int
    min_std: float
    style: Style

    def setup(self) -> None:
        self.embedding = self.style.dense(self.hidden, None)
        self.belief = self.style.dense(self.hidden, None, use_bias=False)
        self.out = self.style.dense(2 * self.size, None)

    def project(self, embedding: jax.Array) -> jax.Array:
        """The part that does not depend on the recurrence: [..., E] to [..., hidden]."""
        return self.embedding(embedding)

    def __call__(self, belief: jax.Array, projected: jax.Array) -> Gaussian:
        hidden = self.style.activate(self.belief(belief) + projected)
        return _gaussian(self.out(hidden), self.min_std)


@dataclasses.dataclass(frozen=True)
class RSSM:
    """Filtering and imagination. Noise is an argument, so the same code gives means for zeros."""

    belief_size: int
    state_size: int
    cell: Network
    prior_head: Network
    posterior_head: Network
    # For `observe`: whether the cell runs at an episode's first step, or leaves the belief at zero,
    # and whether it is fed each state's mean instead of a sample.
    steps_at_start: bool = True
    feeds_means: bool = False

    def init(self, key: jax.Array, embedding: jax.Array, action: jax.Array) -> Params:
        """Parameters for embeddings like [1, E] and actions like [1, A]."""
        keys = jax.random.split(key, 3)
        latent = self.initial(1)

        def posterior(head: Posterior) -> Gaussian:
            return head(latent.belief, head.project(embedding))

        return {
            "cell": self.cell.init(keys[0], latent, action),
            "prior": self.prior_head.init(keys[1], latent.belief),
            "posterior": self.posterior_head.module.init(keys[2], method=posterior)["params"],
        }

    def initial(self, *batch: int) -> Latent:
        """The zeros from which every episode and training sequence starts."""
        return Latent(jnp.zeros((*batch, self.belief_size)), jnp.zeros((*batch, self.state_size)))

    def prior(self, params: Params, belief: jax.Array) -> Distribution:
        """The distribution of the state, [..., state], given only the belief, [..., belief]."""
        return self.prior_head(params["prior"], belief)

    def imagine(
        self, params: Params, latent: Latent, action: jax.Array, noise: jax.Array
    ) -> tuple[Latent, Distribution]:
        """One step without an observation, for `action`, [..., A], and `noise`, [..., state]."""
        belief = self.cell(params["cell"], latent, action)
        prior = self.prior(params, belief)
        return Latent(belief, prior.sample(noise)), prior

    def filter(
        self, params: Params, latent: Latent, embed: jax.Array, action: jax.Array, noise: jax.Array
    ) -> Latent:
        """One step of `observe` within an episode, for inputs with no time axis."""
        belief = self.cell(params["cell"], latent, action)
        projected = self.posterior_head(params["posterior"], embed, method="project")
        posterior = self.posterior_head(params["posterior"], belief, projected)
        return Latent(belief, posterior.sample(noise))

    def observe(
        self,
        params: Params,
        latent: Latent,
        embedding: jax.Array,
        action: jax.Array,
        is_first: jax.Array,
        noise: jax.Array,
        known: jax.Array | None = None,
    ) -> tuple[Latent, Distribution]:
        """Filters sequences, and returns each step's latent and its distribution, [B, T, ...].

        Args:
            params: from `init`.
            latent: [B, ...], the latent before the first step.
            embedding: [B, T, E], of observation t.
            action: [B, T, A], the action that led to observation t.
            is_first: [B, T], where an episode starts and everything earlier is forgotten.
            noise: [B, T, state], standard normal.
            known: [B, T]. Where it is false, the prior stands in for the posterior.
        """
        chex.assert_rank([embedding, action, is_first, noise], [3, 3, 2, 3])
        chex.assert_equal_shape_prefix([embedding, action, is_first, noise], 2)

        def step(params: Params, latent: Latent, inputs: PyTree) -> tuple[Latent, PyTree]:
            projected, action, is_first, noise, known = inputs
            latent, action = jax.tree.map(
                lambda x: jnp.where(is_first[:, None], 0, x), (latent, action)
            )
            belief = self.cell(params["cell"], latent, action)
            if not self.steps_at_start:
                belief = jnp.where(is_first[:, None], 0, belief)
            state = self.posterior_head(params["posterior"], belief, projected)
            if known is not None:
                prior = self.prior(params, belief)
                state = jax.tree.map(lambda q, p: jax.vmap(jnp.where)(known, q, p), state, prior)
            latent = Latent(belief, state.mean if self.feeds_means else state.sample(noise))
            return latent, (latent, state)

        projected = self.posterior_head(params["posterior"], embedding, method="project")
        inputs = _swap_batch_and_time((projected, action, is_first, noise, known))
        return _swap_batch_and_time(recur(step, params, latent, inputs))


def _gaussian(output: jax.Array, min_std: float) -> Gaussian:
    mean, raw_std = jnp.split(output.astype(jnp.float32), 2, -1)
    return Gaussian(mean, nn.softplus(raw_std) + min_std)


def _swap_batch_and_time(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)
