"""Trains one of SBX's agents until it is killed, and prints its evaluations as jaxwm does.

    PEER benchmarks/baselines/sbx_learner.py AGENT TASK SEED EVAL_EVERY EPISODES

The settings are those that RL Baselines3 Zoo gives for MuJoCo's tasks. `crossq-small` has the
narrow critics that it gives for Pendulum, which suit a CPU. dm_control has jaxwm's action repeat.
"""

import sys
from typing import Any

import gymnasium
import numpy as np
import sbx
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

CONTROL_REPEAT = 2
AGENTS: dict[str, tuple[Any, dict[str, Any]]] = {
    "sac": (sbx.SAC, {"learning_starts": 10_000}),
    "tqc": (sbx.TQC, {"learning_starts": 10_000}),
    "crossq": (sbx.CrossQ, {"learning_starts": 5000}),
    "crossq-small": (
        sbx.CrossQ,
        {"learning_starts": 5000, "policy_kwargs": {"net_arch": [256, 256]}},
    ),
}


class ControlTask(gymnasium.Env):
    """A task of dm_control from state, such as `walker-walk`."""

    def __init__(self, name: str, seed: int) -> None:
        from dm_control import suite

        self._env = suite.load(*name.split("-"), task_kwargs={"random": seed})
        self.action_space = gymnasium.spaces.Box(-1, 1, self._env.action_spec().shape)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, self.reset()[0].shape)

    def reset(self, **_: Any) -> tuple[np.ndarray, dict]:
        return _flat(self._env.reset()), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        steps = [self._env.step(action) for _ in range(CONTROL_REPEAT)]
        return _flat(steps[-1]), sum(x.reward for x in steps), False, steps[-1].last(), {}


def _flat(step: Any) -> np.ndarray:
    return np.hstack(list(step.observation.values()), dtype=np.float32)


def main(name: str, task: str, seed: int, eval_every: int, episodes: int) -> None:
    """Alternates training and evaluation, whose episodes run side by side."""
    family, task = task.split("/")
    seeds = iter(range(1000 * seed, 1000 * (seed + 1)))

    def make() -> gymnasium.Env:
        return ControlTask(task, next(seeds)) if family == "dmc" else gymnasium.make(task)

    kind, settings = AGENTS[name]
    if name == "tqc" and task.startswith("Hopper"):
        settings = settings | {"top_quantiles_to_drop_per_net": 5}
    agent = kind("MlpPolicy", make(), seed=seed, **settings)
    tests = make_vec_env(make, episodes, seed + 1)
    repeat = CONTROL_REPEAT if family == "dmc" else 1
    while True:
        agent.learn(eval_every // repeat, reset_num_timesteps=False)
        score, _ = evaluate_policy(agent, tests, episodes)
        print(f"Step {agent.num_timesteps * repeat}: evaluation return {score:.1f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
