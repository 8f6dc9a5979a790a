"""What a run says as it starts: what it will do, how long that takes, and what looks wasted."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from jaxwm import settings
from jaxwm.agents.parts.actor_critic import ActorConfig
from jaxwm.agents.parts.train_state import OptimiserConfig
from jaxwm.agents.schedule import UPDATE, Job, Phase
from jaxwm.aliases import PyTree
from jaxwm.data.draws import Draw
from jaxwm.data.rows import Rows, blank
from jaxwm.envs.config import episode_limit
from jaxwm.errors import UserError
from jaxwm.evaluation.evaluator import warn_of_generated_clips
from jaxwm.inference.actor import program_inputs
from jaxwm.integers import ceil_div, round_up
from jaxwm.machine import describe_bytes
from jaxwm.reporting import console
from jaxwm.runs import provenance
from jaxwm.runs.config import Config
from jaxwm.runs.config_files import load_config
from jaxwm.training import memory
from jaxwm.training.run import Run
from jaxwm.training.updates import each_draw

log = logging.getLogger(__name__)

_LONG_RUN_SECONDS = 3 * 3600


def introduce(run: Run, folder: Path) -> None:
    """Logs the start-up summary. On a CPU it also compiles and times a new run's programs."""
    config = run.config
    log.info("Run folder: %s", folder)
    if note := config.arrangement.note(settings.flatten(config)):
        log.info("%s", note)
    _describe_environment(run)
    _describe_agent(run)
    provenance.warn_if_unloadable(config)
    if reason := why_it_cannot_learn(run):
        log.warning("This run will not learn: %s.", reason)
    updates = max(run.learner.counters.updates, config.updates - 1)
    for prefix, section in settings.sections(config):
        if isinstance(section, OptimiserConfig) and section.has_stopped(updates):
            log.warning("The learning rate decays to zero too soon; raise %sdecay_updates.", prefix)
    if is_resuming := run.env_steps or run.learner.counters.done:
        log.info("Resuming at step %d of %d.", run.step, config.steps or config.updates)
    log.info("Compiling, or reading the compilation cache...")
    # A JAX environment's loop is one program, so a forecast would compile its parts for nothing.
    if run.devices.is_cpu and run.devices.is_alone and not (is_resuming or config.env.is_jax):
        _forecast(run)


def why_it_cannot_learn(run: Run) -> str | None:
    """What keeps the policy as it starts, with the key to change."""
    config = run.config
    jobs = [(phase, job) for phase in run.phases for job in phase.jobs if job.name == UPDATE]
    tick = config.env.count * config.env.action_repeat
    updates = sum(job.due(round_up(x.length, tick) if x.collects else x.length) for x, job in jobs)
    if jobs and not updates:
        _, job = jobs[-1]
        first = round_up(max(job.start, 1), job.every)
        key = "schedule.random_steps" if job.start > job.every else "schedule.every"
        return (
            f"steps is {config.steps}, and the first update falls due at step {first}. "
            f"Raise steps, or lower {key}"
        )
    # Every decision may be an episode of its own, with a row for its reset.
    most_rows = 2 * ceil_div(config.steps, tick)
    if run.windows and not run.dataset and run.windows.length > most_rows:
        return (
            f"no environment collects a whole sequence of {run.windows.length} rows. Raise steps, "
            "or lower schedule.batch_length or env.count"
        )
    for prefix, section in settings.sections(config):
        if isinstance(section, ActorConfig) and jobs and section.delay >= updates:
            return f"its actor waits for {section.delay} updates of {updates}. Lower {prefix}delay"
    rates = {k: x for k, x in settings.flatten(config).items() if k.endswith(".learning_rate")}
    if rates and not any(rates.values()):
        return f"every learning rate is 0. Raise {min(rates)}"
    return None


def advice_for_a_long_run(config: Config) -> str:
    """How to finish sooner: the config's `cpu` variant, if it has one and this is not it."""
    location = config.source.location
    if location and config.source.variant not in ("cpu", "debug"):
        with contextlib.suppress(UserError):
            load_config(f"{location}:cpu")
            return f"--config {location}:cpu is a smaller variant, made for a CPU."
    budget = "steps" if config.steps else "updates"
    return f"To finish sooner, lower {budget} or schedule.batch_size, or use a GPU or TPU."


def _describe_environment(run: Run) -> None:
    env = run.config.env
    spec = run.pool.spec
    log.info("Environment: %d x %s, action repeat %d", env.count, env.name, env.action_repeat)
    if env.is_jax:
        log.info("  It is written in JAX, and is stepped on the devices.")
    if env.renders_observations and (renderer := run.pool.renderer):
        log.info("  MuJoCo's renderer: %s", renderer)
        # OSMesa is the way out of a GPU's hangs, so whoever has it may well want it.
        if run.devices.platform == "gpu" and renderer.is_software and renderer.backend != "osmesa":
            log.warning(
                "This run has a GPU, but draws its frames on the CPU. NVIDIA's EGL library "
                "(libnvidia-gl) would draw them on the GPU."
            )
    warn_of_generated_clips(env)
    for name, description in spec.describe(run.config.agent.describe_image).items():
        log.info("  %s: %s", name, description)
    for key in spec.left_out:
        log.info("  observation %r: left out, since it is text", key)


def _describe_agent(run: Run) -> None:
    size = sum(leaf.size for leaf in jax.tree.leaves(run.agent.policy(run.learner.state)))
    kind = type(run.config.agent).__name__.removesuffix("Config")
    log.info("Agent: %s, acting with %s parameters", kind, f"{size:,}")
    if run.learner.batches.are_on_devices:
        size_of_copy = describe_bytes(run.learner.batches.copy_bytes)
        log.info("Batches are gathered on the devices, from a copy of %s on each.", size_of_copy)
    elif not run.devices.is_cpu and run.config.replay.on_device is None:
        log.info("The replay is too large for the devices, so the host sends every batch.")


def _forecast(run: Run) -> None:
    pace = measure_pace(run)
    seconds = pace.total(run.config, episode_steps(run.config))
    log.info(
        "On this CPU an update takes %.3g s and a decision %.3g s: about %s, plus simulation.",
        *(pace.update, pace.act, console.duration(seconds)),
    )
    if seconds > _LONG_RUN_SECONDS:
        log.info("%s", advice_for_a_long_run(run.config))


# Compiles a run's programs and times them, to say how long the run will take.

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


def measure_pace(run: Run) -> Pace:
    """Times a run's programs on blank rows, and drops their results."""
    jobs = [
        (phase, job, _seconds_each(run, phase, job)) for phase in run.phases for job in phase.jobs
    ]
    # A job that stops early usually does so long before its limit.
    shares = [_EARLY_SHARE if job.stops_early else 1 for _, job, _ in jobs]
    update = max((seconds for _, job, seconds in jobs if job.name == UPDATE), default=0)
    total = float(np.dot([job.due(phase.length) * seconds for phase, job, seconds in jobs], shares))

    evaluating = _seconds_to_act(run, run.config.evaluation.envs, explore=False)
    acting = _seconds_to_act(run, run.pool.count, explore=True) if run.config.steps else evaluating
    multiple = run.tasks.episodes_played(run.agent)
    return Pace(update, total, acting, evaluating, evaluation_multiple=multiple)


def seconds_to_step(run: Run) -> float:
    """Seconds for one tick of a JAX environment. A run's own timers include its acting."""
    env, count = run.pool.compiled, run.pool.count
    physics, _, _ = jax.jit(jax.vmap(env.reset))(np.arange(count, dtype=np.uint32))
    inputs = physics, np.zeros(count, np.int32), np.zeros((count, env.spec.action.size), np.float32)
    step = jax.jit(jax.vmap(env.step)).lower(*inputs).compile()
    return _timed(lambda: step(*inputs))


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
    learner = run.learner
    per_call = learner.per_call(phase, job)

    def zeros(_: Draw, shapes: Rows) -> Rows:
        rows = shapes.map(lambda x: np.zeros(x.shape, x.dtype))
        return run.devices.join(rows._replace(valid=~rows.valid))

    count = min(per_call, _MAX_TIMED_UPDATES) if run.devices.is_cpu else per_call
    batches = each_draw(zeros, job.draws, learner.batches.shapes(job, per_call))
    inputs = batches, np.array([0, 0, count], np.uint32)
    # The call uses up its state.
    state = run.devices.replicate(jax.tree.map(np.array, learner.state))
    compiled = learner.program(phase, job).lower(state, *inputs).compile()
    memory.require_room_for_program(compiled, f"the job {job.name!r}")

    def call() -> PyTree:
        nonlocal state
        state, outcomes = compiled(state, *inputs)
        return outcomes

    return _timed(call) / count


def _timed(call: Callable[[], PyTree]) -> float:
    """Seconds for one call. A short one runs twice, since the first also sets up its kernels."""
    for _ in range(2):
        start = time.perf_counter()
        jax.block_until_ready(call())
        if (seconds := time.perf_counter() - start) > _SHORT_SECONDS:
            break
    return seconds
