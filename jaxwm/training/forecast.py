"""Compiles a run's programs and times them, to say how long the run will take."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np

from jaxwm.agents.base import Adapter
from jaxwm.agents.schedule import UPDATE, Job, Phase
from jaxwm.data.draws import Draw
from jaxwm.data.rows import Rows, blank
from jaxwm.data.tasks import TaskLogs
from jaxwm.inference.actor import program_inputs
from jaxwm.runs.config import Config
from jaxwm.training import memory
from jaxwm.training.run import Run
from jaxwm.training.updates import each_draw

_EARLY_SHARE = 0.1
_SHORT_SECONDS = 1
_MAX_TIMED_UPDATES = 30


@dataclasses.dataclass(frozen=True)
class Pace:
    """Seconds for one update, for every job of the whole run, and for the parts of a tick."""

    update: float
    jobs: float
    act: float  # While collecting, if the run does.
    act_in_evaluation: float
    env: float = 0.0
    evaluation_multiple: int = 1  # Episodes played for each of `evaluation.episodes`.

    def total(self, config: Config, episode_steps: float) -> float:
        """Seconds for a whole run whose episodes last `episode_steps`."""
        evaluations = sum(
            -(-length // config.eval_every) for length in (config.steps, config.updates)
        )
        episodes = config.evaluation.episodes * self.evaluation_multiple
        rounds = evaluations * -(-episodes // config.evaluation.envs)
        evaluating = rounds * episode_steps * (self.act_in_evaluation + self.env)
        acting = max(config.steps - config.schedule.random_steps, 0) * self.act
        collecting = (acting + config.steps * self.env) / config.env.count
        return self.jobs + (collecting + evaluating) / config.env.action_repeat


def episode_steps(config: Config) -> int:
    """A guess for before any episode has ended: a known limit, or else dm_control's."""
    env = config.env
    limit = env.time_limit or (env.horizon * env.action_repeat if env.horizon else 1000)
    return min(limit, config.evaluation.max_steps)


def measure(run: Run) -> Pace:
    """Runs on blank rows, and drops the results."""
    jobs = [
        (phase, job, _seconds_each(run, phase, job)) for phase in run.phases for job in phase.jobs
    ]
    # A job that stops early usually does so long before its limit.
    shares = [_EARLY_SHARE if job.stops_early else 1 for _, job, _ in jobs]
    update = max((seconds for _, job, seconds in jobs if job.name == UPDATE), default=0)
    total = float(np.dot([job.due(phase.length) * seconds for phase, job, seconds in jobs], shares))

    evaluating = _seconds_to_act(run, run.config.evaluation.envs, explore=False)
    acting = _seconds_to_act(run, run.pool.count, explore=True) if run.config.steps else evaluating
    return Pace(update, total, acting, evaluating, evaluation_multiple=evaluation_multiple(run))


def evaluation_multiple(run: Run) -> int:
    """Meta-RL is scored on every task with every kind of context, and plays some contexts first."""
    if not isinstance(run.selection, TaskLogs):
        return 1
    kinds = run.config.evaluation.contexts
    played = sum(kind in ("policy", "random") for kind in kinds)
    per_task = len(kinds) + played * cast(Adapter, run.agent).context_episodes
    return len(run.selection.tasks) * per_task


def _seconds_to_act(run: Run, count: int, explore: bool) -> float:
    policy = run.agent.policy(run.devices.for_acting(run.learner.state))
    observations = [blank(run.replay.layout).observation] * count
    arguments = (policy, run.actor.initial_carry(count), observations, [0] * count, [0] * count)
    # With the very arguments of the call, so that it finds this program compiled.
    compiled = run.actor.programs[explore].lower(policy, program_inputs(*arguments[1:])).compile()
    memory.require_room_for_program(compiled, "a decision")
    run.actor.act(*arguments, explore=explore)
    return _timed(lambda: run.actor.act(*arguments, explore=explore))


def _seconds_each(run: Run, phase: Phase, job: Job) -> float:
    learner, per_call = run.learner, run.learner.per_call(phase, job)

    def batches(draw: Draw) -> Rows:
        layout, (size, length) = learner.sources.store(draw).layout, learner.sources.shape(draw)
        return run.devices.join(blank(layout, per_call, size + -size % run.devices.count, length))

    count = min(per_call, _MAX_TIMED_UPDATES) if run.devices.is_cpu else per_call
    inputs = each_draw(batches, job.draws), np.array([0, 0, count], np.uint32)
    # The call uses up its state.
    state = run.devices.replicate(jax.tree.map(np.array, learner.state))
    compiled = learner.program(phase, job).lower(state, *inputs).compile()
    memory.require_room_for_program(compiled, f"the job {job.name!r}")

    def call() -> Any:
        nonlocal state
        state, outcomes = compiled(state, *inputs)
        return outcomes

    return _timed(call) / count


def _timed(call: Callable[[], Any]) -> float:
    """A first call also sets up its kernels, which outweighs a short program. Those run again."""
    for _ in range(2):
        start = time.perf_counter()
        jax.block_until_ready(call())
        if (seconds := time.perf_counter() - start) > _SHORT_SECONDS:
            break
    return seconds
