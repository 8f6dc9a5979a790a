"""The places where a variant of PlaNet or Dreamer plugs in."""

import flax.linen as nn
import jax

from jaxwm.agents.base import Arrays
from jaxwm.aliases import Params
from jaxwm.data.rows import Rows
from jaxwm.models.rssm import Latent


class LatentHooks:
    """Methods for a subclass to override. They may read `self.config` and `self.spec`."""

    def encoder(self) -> nn.Module | None:
        """A network in place of the usual encoder, from a dict of observations to [..., E]."""
        return None

    def extra_params(self, key: jax.Array, latent: Latent) -> dict[str, Params]:
        """Further networks by name, which learn with the model. `latent`, [1, ...], is a sample."""
        return {}

    def latent_losses(self, params: Params, batch: Rows, latents: Latent) -> Arrays:
        """Further scalar losses by name, on the `latents`, [B, T, ...], that were filtered."""
        return {}
