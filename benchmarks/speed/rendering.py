"""Times 64x64 frames of each `env.rendering` against stock dm_control, for `table.py`."""

import contextlib
import functools
from typing import get_args

import numpy as np

from benchmarks.speed.timing import compare
from jaxwm.envs.config import EnvConfig, Rendering
from jaxwm.envs.rendering import choose_backend
from jaxwm.envs.simulators import DmEnvSimulator, Simulator, make_simulator
from jaxwm.imports import import_object

SIDE, FRAMES, STEPS_APART = 64, 40, 10


def one_task(domain: str, task: str, mode: Rendering, repeats: int) -> dict[str, float]:
    """Seconds a frame, and the mean difference of pixels over an episode of random actions."""
    ours = make_simulator(EnvConfig(f"dmc/{domain}-{task}", rendering=mode), SIDE)
    stock = DmEnvSimulator(import_object("dm_control.suite:load")(domain, task), 0)
    with contextlib.closing(ours), contextlib.closing(stock):
        difference = np.abs(episode(ours) - episode(stock)).mean()
        name, rivals = f"{domain}_{mode}", {"stock": functools.partial(draw, stock)}
        times = compare(name, functools.partial(draw, ours), rivals, repeats, FRAMES)
    return times | {f"{name}_difference": round(float(difference), 3)}


def draw(simulator: Simulator) -> None:
    """One turn."""
    for _ in range(FRAMES):
        simulator.render(SIDE)


def episode(simulator: Simulator) -> np.ndarray:
    """Frames as floats, [FRAMES, SIDE, SIDE, 3], of the same motion in every simulator."""
    rng, frames = np.random.default_rng(0), []
    simulator.reset(0)
    for _ in range(FRAMES):
        action = rng.uniform(-1, 1, simulator.action_space.shape)
        for _ in range(STEPS_APART):
            simulator.step(action)
        frames.append(simulator.render(SIDE))
    return np.array(frames, float)


def measure(repeats: int) -> dict[str, float]:
    """Both modes, on a small scene and on a large one."""
    choose_backend(required=True)
    result: dict[str, float] = {}
    for domain, task in (("cartpole", "swingup"), ("walker", "walk")):
        for mode in get_args(Rendering):
            result |= one_task(domain, task, mode, repeats)
    return result
