"""Compiles a run's two programs and times them, to say how long the run will take."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxwm.data.rows import Rows, layout
from jaxwm.envs.spec import Spec
from jaxwm.training.actor import Actor
from jaxwm.training.config import Config
from jaxwm.training.devices import Devices
from jaxwm.training.learner import Learner


@dataclasses.dataclass(frozen=True)
class Pace:
    """Seconds for one update, and for acting and simulating once in every training environment."""

    update: float
    act: float
    env: float = 0.0

    def total(self, config: Config, episode_steps: float) -> float:
        """Seconds for a whole run whose episodes last `episode_steps`."""
        evaluations = -(-config.steps // config.eval_every) * config.evaluation.episodes
        tick_steps = config.env.action_repeat * config.env.count
        ticks = (config.steps + evaluations * episode_steps) / tick_steps
        random_ticks = min(config.schedule.random_steps, config.steps) / tick_steps
        updates = config.schedule.updates_due(config.steps)
        return updates * self.update + (ticks - random_ticks) * self.act + ticks * self.env


def episode_steps(config: Config) -> int:
    """A guess for before any episode has ended: the time limit, or else dm_control's."""
    return min(config.env.time_limit or 1000, config.evaluation.max_steps)


def measure(config: Config, spec: Spec, learner: Learner, actor: Actor, devices: Devices) -> Pace:
    """Runs on blank rows and a copy of the state, so the run itself is untouched."""
    count, schedule = config.env.count, config.schedule
    leading = (learner.per_call, schedule.batch_size, schedule.batch_length)
    blank = Rows.from_named({k: np.zeros(leading + s, d) for k, (s, d) in layout(spec).items()})
    state = devices.replicate(jax.tree.map(np.array, learner.state))
    update = _seconds(learner.compiled, state, devices.shard(blank), np.uint32(0), np.int32(0))

    policy = actor.agent.policy(devices.for_acting(learner.state))
    observations = [{key: x[0, 0, 0] for key, x in blank.observation.items()}] * count
    arguments = (policy, actor.initial_carry(count), observations, [0] * count, [0] * count)
    actor.act(*arguments, explore=True)
    return Pace(update / learner.per_call, _timed(lambda: actor.act(*arguments, explore=True)))


def _seconds(function: Any, *arguments: Any) -> float:
    compiled = function.lower(*arguments).compile()
    return _timed(lambda: compiled(*arguments))


def _timed(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start
