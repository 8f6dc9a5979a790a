"""Your own agent, and its config file: Q-learning in four pure functions.

    jaxwm train --config examples/custom_agent.py

Checkpoints, exact resume, devices, evaluation and export come from the loop.
"""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jaxwm


@dataclasses.dataclass(frozen=True)
class QConfig(jaxwm.AgentConfig):
    """Each field can be set as --config.agent.NAME=VALUE."""

    # Adam's learning rate.
    learning_rate: float = 1e-3
    # The discount per decision.
    discount: float = 0.98
    # The probability of a random action while collecting.
    exploration: float = 0.1

    def build(self, spec: jaxwm.Spec) -> "QLearner":
        if not spec.action.choices or len(spec.action.choices.counts) != 1:
            raise jaxwm.UserError("Q-learning needs one discrete action")
        if images := [entry.key for entry in spec.entries if entry.kind == "image"]:
            raise jaxwm.UserError(f"this agent cannot read the image {images[0]!r}")
        return QLearner(self, spec)


class QLearner(jaxwm.Agent):
    """An agent whose state is a dict of arrays. It needs no memory, so it has no carry."""

    def __init__(self, config: QConfig, spec: jaxwm.Spec) -> None:
        self.config = config
        self.spec = spec
        self.adam = optax.adam(config.learning_rate)
        layers = [nn.Dense(64), nn.relu, nn.Dense(64), nn.relu, nn.Dense(spec.action.size)]
        self.network = nn.Sequential(layers)  # type: ignore[arg-type]

    def values(self, params: Any, observation: dict[str, jax.Array]) -> Any:
        """Each action's value, [..., A]."""
        return self.network.apply(params, jnp.concatenate(jax.tree.leaves(observation), -1))

    def init(self, key: jax.Array) -> Any:
        params = self.network.init(key, jnp.zeros(sum(e.shape[0] for e in self.spec.entries)))
        return {"online": params, "target": params, "optimiser": self.adam.init(params)}

    def policy(self, state: Any) -> Any:
        return state["online"]

    def act(self, policy: Any, carry: Any, observation: Any, key: jax.Array, explore: bool) -> Any:
        choice = self.values(policy, observation).argmax(-1)
        size = self.spec.action.size
        if explore:
            coin, die = jax.vmap(lambda key: jax.random.uniform(key, (2,)))(key).T
            choice = jnp.where(coin < self.config.exploration, (die * size).astype(int), choice)
        return jax.nn.one_hot(choice, size), carry, {}

    def update(self, state: Any, batch: jaxwm.Rows, key: jax.Array) -> Any:
        # Row 1 holds the action taken in row 0, and what came of it.
        before = batch.map(lambda x: x[:, 0])
        after = batch.map(lambda x: x[:, 1])
        is_step = after.valid & ~after.is_first
        future = self.values(state["target"], after.observation).max(-1)
        target = after.reward + self.config.discount * ~after.is_terminal * future

        def loss(params: Any) -> jax.Array:
            value = (self.values(params, before.observation) * after.action).sum(-1)
            return (is_step * optax.huber_loss(value, target)).sum() / jnp.maximum(is_step.sum(), 1)

        error, grads = jax.value_and_grad(loss)(state["online"])
        steps, optimiser = self.adam.update(grads, state["optimiser"])
        online = optax.apply_updates(state["online"], steps)
        slow = optax.incremental_update(online, state["target"], 0.01)
        return {"online": online, "target": slow, "optimiser": optimiser}, {"loss/q": error}


def get_config() -> jaxwm.Config:
    """One update per step, in rounds of 50, on pairs of rows."""
    schedule = {
        "random_steps": 1000,
        "every": 50,
        "updates": 50,
        "batch_size": 64,
        "batch_length": 2,
    }
    return jaxwm.Config(QConfig(), steps=20_000, eval_every=5000).override(
        {"env.name": "gym/CartPole-v1", "env.observation": "state"}
        | {f"schedule.{key}": value for key, value in schedule.items()}
    )
