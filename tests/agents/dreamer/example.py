"""A tiny Dreamer with seeded weights, a batch and noise, all made by NumPy."""

import jax
import numpy as np
from gymnasium import spaces

import jaxwm
from jaxwm.agents.dreamer.agent import UpdateNoise
from jaxwm.data import rows
from jaxwm.envs.spaces import read_spec

SIZE, LENGTH, HORIZON = 2, 5, 3
TINY = {
    "agent.model.belief": 16,
    "agent.model.hidden": 4,
    "agent.model.variables": 2,
    "agent.model.classes": 3,
    "agent.model.depth": 2,
    "agent.behaviour.horizon": HORIZON,
    "agent.behaviour.uniform": 0,
    "agent.stores_latents": False,
}


def example(with_image=False, preset="dreamer", **changes):
    """The agent, its state, a batch and noise. With an image, the actions are discrete."""
    observations = {"state": spaces.Box(-9, 9, (3,))}
    actions = spaces.Box(-1, 1, (2,))
    if with_image:
        observations["image"] = spaces.Box(0, 255, (64, 64, 3), np.uint8)
        actions = spaces.Discrete(2)
    spec = read_spec(spaces.Dict(observations), actions, None)
    changes = {f"agent.{key.replace('__', '.')}": value for key, value in changes.items()}
    agent = jaxwm.load_config(preset, TINY | changes).agent.build(spec)
    rng = np.random.default_rng(0)

    def normal(*shape, scale=1.0):
        return (scale * rng.normal(size=shape)).astype(np.float32)

    shapes = jax.eval_shape(agent.init, jax.random.key(0))
    state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    params, targets = jax.tree.map(
        lambda x: normal(*x.shape, scale=np.prod(x.shape[:-1]) ** -0.5), state[:2]
    )
    for head in params["reward"], params["critic"], targets["critic"]:
        head["out"]["bias"] -= 0.02 * (np.arange(255, dtype=np.float32) - 135) ** 2
    state = state._replace(params=params, targets=targets)
    state = state.with_entries(findings={"critic": np.float32([-2, 7])})

    batch = rows.blank(rows.layout(spec, agent.stored_extras), SIZE, LENGTH)
    batch.observation["state"][:] = normal(SIZE, LENGTH, 3, scale=3)
    batch.reward[:] = normal(SIZE, LENGTH, scale=5)
    batch.action[:] = normal(SIZE, LENGTH, 2)
    if with_image:
        batch.observation["image"][:] = rng.integers(256, size=(SIZE, LENGTH, 64, 64, 3))
        batch.action[:] = np.eye(2)[batch.action.argmax(-1)]
    # One episode terminates, and one meets its time limit.
    batch.is_last[0, 1] = batch.is_terminal[0, 1] = batch.is_first[0, 2] = True
    batch.is_last[1, 2] = batch.is_first[1, 3] = True
    rollout = tuple(normal(HORIZON, SIZE * LENGTH, size) for size in (2, 6))
    return agent, state, batch, UpdateNoise(normal(SIZE, LENGTH, 6), rollout)
