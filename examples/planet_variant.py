"""PlaNet with another encoder, and a loss that makes its latents predict a value from `info`.

jaxwm train --config examples/planet_variant.py:cpu
"""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxwm
from jaxwm.configs import planet
from jaxwm.extend import Latent, Network, PlaNet, PlanetConfig, masked_mean

SPEED = Network(nn.Dense(2))


class FlatEncoder(nn.Module):
    @nn.compact
    def __call__(self, observation: dict[str, jax.Array]) -> jax.Array:
        camera = observation["camera"]  # The other sensors go unread.
        return nn.tanh(nn.Dense(64)(camera.reshape(*camera.shape[:-3], -1)))


class Variant(PlaNet):
    config: "VariantConfig"

    def encoder(self) -> nn.Module:
        return FlatEncoder()

    def extra_params(self, key: jax.Array, latent: Latent) -> dict[str, Any]:
        return {"speed": SPEED.init(key, latent.features)}

    def latent_losses(self, params: Any, batch: jaxwm.Rows, latents: Latent) -> dict[str, Any]:
        error = SPEED(params["speed"], latents.features) - batch.extras["info/speed"]
        is_known = batch.valid * batch.extras["has_info"]
        return {"speed": self.config.speed_weight * masked_mean(jnp.sum(error**2, -1), is_known)}


@dataclasses.dataclass(frozen=True)
class VariantConfig(PlanetConfig):
    # The weight of the squared error of the puck's speed.
    speed_weight: float = 10.0

    def build(self, spec: jaxwm.Spec) -> Variant:
        return Variant(self, spec)


def get_config(variant: str = "cpu") -> jaxwm.Config:
    task = {"env.name": "examples.custom_env:make", "env.info_targets.speed": 2}
    return planet.get_config(variant).with_agent(VariantConfig).override(task)
