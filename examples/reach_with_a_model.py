"""Reaches FetchReach's goals with a model of 60 random episodes, and a cost of one line.

    python examples/reach_with_a_model.py [SEED]

It needs the `robotics` extra.
"""

import sys

import gymnasium
import jax.numpy as jnp

import jaxwm

seed = int(sys.argv[1]) if sys.argv[1:] else 0
settings = {
    "env.name": "gym/FetchReach-v4",
    "env.observation": "state",
    "seed": seed,
    "dataset.collect": "random",
    "dataset.episodes": 60,
    "steps": 0,
    "updates": 2000,
}
model = jaxwm.load_model(jaxwm.train(jaxwm.load_config("planet:cpu", settings)))
controller = model.controller(
    lambda seen, _, goal: jnp.linalg.norm(seen["achieved_goal"] - goal, axis=-1).sum(), horizon=5
)

env, reached = gymnasium.make("FetchReach-v4"), 0
for episode in range(20):
    observation, info = env.reset(seed=episode)
    state = controller.initial_state(episode)
    for _step in range(50):
        action, state = controller.act(observation, state, setpoint=observation["desired_goal"])
        observation, _, _, _, info = env.step(action)
    reached += int(info["is_success"])
print(f"It holds {reached} goals of 20 at the last step.")
