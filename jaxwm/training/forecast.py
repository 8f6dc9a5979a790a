"""Compiles a run's programs ahead and times them, to say how long the run will take."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor

import jax
import numpy as np

from jaxwm import machine
from jaxwm.agents.schedule import UPDATE, Job, Phase
from jaxwm.aliases import Json, PyTree
from jaxwm.data.draws import Draw
from jaxwm.data.rows import Rows, blank_observation
from jaxwm.envs.config import episode_limit
from jaxwm.errors import UserError
from jaxwm.inference.actor import program_inputs
from jaxwm.integers import ceil_div
from jaxwm.reporting import console
from jaxwm.runs.config import Config
from jaxwm.runs.config_files import load_config
from jaxwm.training import memory
from jaxwm.training.run import Run
from jaxwm.training.updates import each_draw

log = logging.getLogger(__name__)


_LONG_RUN_SECONDS = 3 * 3600
_EARLY_SHARE = 0.1
_SHORT_SECONDS = 1
_MAX_TIMED_UPDATES = 10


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
        evaluations = sum(ceil_div(x, config.eval_every) for x in (config.steps, config.updates))
        episodes = config.evaluation.episodes * self.evaluation_multiple
        rounds = evaluations * ceil_div(episodes, config.evaluation.envs)
        evaluating = rounds * episode_steps * (self.act_in_evaluation + self.env)
        acting = max(config.steps - config.schedule.random_steps, 0) * self.act
        collecting = (acting + config.steps * self.env) / config.env.count
        return self.jobs + (collecting + evaluating) / config.env.action_repeat


def episode_steps(config: Config) -> int:
    """A guess at an episode's length: a known limit, or else dm_control's."""
    return min(episode_limit(config.env), config.evaluation.max_steps)


class Forecast:
    """Times a run's programs on blank rows, and drops their results.

    They compile on the one `thread`, while the run takes its random steps and makes its first
    updates. The run must wait for a program that it needs, or that would be compiled twice.
    """

    def __init__(self, run: Run, thread: Executor) -> None:
        self._run = run
        self._is_told = False
        self._jobs = [_Job(run, phase, job) for phase in run.phases for job in phase.jobs]
        self._compiling_jobs = thread.submit(_compile, self._jobs)
        # Tracing these takes only Python's time, and compiling none of it.
        self._decisions: list[_Decision] = []
        if run.config.env.exists:
            self._decisions.append(_Decision(run, run.config.evaluation.envs, explore=False))
        if run.config.steps:
            self._decisions.append(_Decision(run, run.pool.count, explore=True))
        programs: list[_Job | _Decision] = [*self._jobs, *self._decisions]
        for program in programs:
            # Usually there is room for every array that it ever reads or writes.
            costs: Json = program.lowered.cost_analysis()
            if costs["bytes accessed"] > machine.room_now():
                self.await_jobs()
                memory.require_room_for_program(program.lowered.compile(), program.name)
        self._compiling = thread.submit(_compile, self._decisions)

    def await_jobs(self) -> None:
        """Returns once every job is compiled."""
        self._compiling_jobs.result()

    def pace(self) -> Pace:
        """Waits for all the programs, and times them."""
        self.await_jobs()
        self._compiling.result()
        each = {job: job.seconds() for job in self._jobs}
        update = max((x for job, x in each.items() if job.is_update), default=0)
        jobs = sum(job.calls * x for job, x in each.items())
        seconds = [decision.seconds() for decision in self._decisions] or [0.0]
        multiple = self._run.tasks.episodes_played(self._run.agent)
        return Pace(update, jobs, seconds[-1], seconds[0], evaluation_multiple=multiple)

    def tell(self, waits: bool) -> None:
        """Logs how long the run will take, once: if all is compiled, or else if it `waits`."""
        if self._is_told or not (waits or self._compiling.done()):
            return
        self._is_told = True
        config, pace = self._run.config, self.pace()
        seconds = pace.total(config, episode_steps(config))
        total = console.duration(seconds)
        said = f"On this CPU an update takes {pace.update:.3g} s"
        if config.env.exists:
            log.info("%s and a decision %.3g s: about %s, plus simulation.", said, pace.act, total)
        else:
            log.info("%s: about %s in all.", said, total)
        if seconds > _LONG_RUN_SECONDS:
            log.info("%s", advice_for_a_long_run(config))


def start_forecast(run: Run, thread: Executor) -> Forecast | None:
    """The forecast of a new run that has a CPU to itself."""
    # A JAX environment's loop is one program, so a forecast would compile its parts for nothing.
    is_wanted = run.devices.is_cpu and run.devices.is_alone and not run.config.env.is_jax
    return Forecast(run, thread) if is_wanted and not run.has_begun else None


def advice_for_a_long_run(config: Config) -> str:
    """How to finish sooner: the config's `cpu` variant, if it has one and this is not it."""
    location = config.source.location
    if location and config.source.variant not in ("cpu", "debug"):
        with contextlib.suppress(UserError):
            load_config(f"{location}:cpu")
            return f"--config {location}:cpu is a smaller variant, made for a CPU."
    budget = "steps" if config.steps else "updates"
    return f"To finish sooner, lower {budget} or schedule.batch_size, or use a GPU or TPU."


def seconds_to_step(run: Run) -> float:
    """Seconds for one tick of a JAX environment. A run's own timers include its acting."""
    env, count = run.pool.compiled, run.pool.count
    physics, _, _ = jax.jit(jax.vmap(env.reset))(np.arange(count, dtype=np.uint32))
    inputs = physics, np.zeros(count, np.int32), np.zeros((count, env.spec.action.size), np.float32)
    step = jax.jit(jax.vmap(env.step)).lower(*inputs).compile()
    return _timed(lambda: step(*inputs))


class _Decision:
    """A decision in `count` environments."""

    name = "a decision"

    def __init__(self, run: Run, count: int, explore: bool) -> None:
        self._run = run
        self._explore = explore
        observations = [blank_observation(run.replay.layout, run.config.agent.takes_goals)] * count
        self._arguments = run.actor.initial_carry(count), observations, [0] * count, [0] * count
        # With the very arguments of the call, so that it finds this program compiled.
        inputs = program_inputs(*self._arguments)
        self.lowered = run.actor.programs[explore].lower(self._policy(), inputs)

    def seconds(self) -> float:
        act, policy = self._run.actor.act, self._policy()
        act(policy, *self._arguments, explore=self._explore)
        return _timed(lambda: act(policy, *self._arguments, explore=self._explore))

    def _policy(self) -> PyTree:
        run = self._run
        return run.agent.policy(run.devices.for_acting(run.learner.state))


class _Job:
    """One call of a job."""

    def __init__(self, run: Run, phase: Phase, job: Job) -> None:
        def zeros(_: Draw, shapes: Rows) -> Rows:
            rows = shapes.map(lambda x: np.zeros(x.shape, x.dtype))
            return run.devices.join(rows._replace(valid=~rows.valid))

        self._run = run
        self.name = f"the job {job.name!r}"
        self.is_update = job.name == UPDATE
        # A job that stops early usually does so long before its limit.
        self.calls = job.due(phase.length) * (_EARLY_SHARE if job.stops_early else 1)
        per_call = run.learner.per_call(phase, job)
        self._count = min(per_call, _MAX_TIMED_UPDATES) if run.devices.is_cpu else per_call
        batches = each_draw(zeros, job.draws, run.learner.batches.shapes(job, per_call))
        self._inputs = batches, np.array([0, 0, self._count], np.uint32)
        self.lowered = run.learner.program(phase, job).lower(run.learner.state, *self._inputs)

    def seconds(self) -> float:
        """For each of the job's updates."""
        compiled = self.lowered.compile()
        # The call uses up its state.
        state = self._run.devices.replicate(jax.tree.map(np.array, self._run.learner.state))

        def call() -> PyTree:
            nonlocal state
            state, outcomes = compiled(state, *self._inputs)
            return outcomes

        return _timed(call) / self._count


def _compile(programs: Sequence[_Job | _Decision]) -> None:
    for program in programs:
        program.lowered.compile()


def _timed(call: Callable[[], PyTree]) -> float:
    """Seconds for one call. A short one runs twice, since the first also sets up its kernels."""
    for _ in range(2):
        start = time.perf_counter()
        jax.block_until_ready(call())
        if (seconds := time.perf_counter() - start) > _SHORT_SECONDS:
            break
    return seconds
