"""What a run says as it starts: what it will do, and what looks wasted."""

import logging
from pathlib import Path

import jax

from jaxwm import settings
from jaxwm.agents.parts.actor_critic import ActorConfig
from jaxwm.agents.parts.train_state import OptimiserConfig
from jaxwm.agents.schedule import UPDATE
from jaxwm.evaluation.evaluator import warn_of_generated_clips
from jaxwm.integers import ceil_div, round_up
from jaxwm.machine import describe_bytes
from jaxwm.runs import provenance
from jaxwm.training.run import Run

log = logging.getLogger(__name__)


def introduce(run: Run, folder: Path) -> None:
    """Logs the start-up summary."""
    config = run.config
    log.info("Run folder: %s", folder)
    if note := config.arrangement.note(settings.flatten(config)):
        log.info("%s", note)
    _describe_environment(run) if config.env.exists else _describe_data(run)
    _describe_agent(run)
    provenance.warn_if_unloadable(config)
    if reason := why_it_cannot_learn(run):
        log.warning("This run will not learn: %s.", reason)
    updates = max(run.learner.counters.updates, config.updates - 1)
    for prefix, section in settings.sections(config):
        if isinstance(section, OptimiserConfig) and section.has_stopped(updates):
            log.warning("The learning rate decays to zero too soon; raise %sdecay_updates.", prefix)
    if run.has_begun:
        log.info("Resuming at step %d of %d.", run.step, config.steps or config.updates)
    log.info("Compiling, or reading the compilation cache...")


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


def _describe_data(run: Run) -> None:
    config, spec = run.config, run.pool.spec
    if columns := spec.columns:
        log.info("  outputs: %s", ", ".join(map(repr, columns.outputs)))
        names = columns.inputs + columns.disturbances
        for name, low, high in zip(names, spec.action.low, spec.action.high, strict=True):
            role = "input" if name in columns.inputs else "disturbance"
            log.info("  %s %r: from %.6g to %.6g", role, name, low, high)
            if low == high:
                log.warning("%r never changes, so the model will take no other value of it.", name)
    else:
        for name, description in spec.describe(config.agent.describe_image).items():
            log.info("  %s: %s", name, description)
    if keys := config.agent.data_keys:
        values = settings.flatten(config)
        log.info("For this data: %s", ", ".join(f"{key}={values[key]}" for key in keys))


def _describe_agent(run: Run) -> None:
    size = sum(leaf.size for leaf in jax.tree.leaves(run.agent.policy(run.learner.state)))
    kind = type(run.config.agent).__name__.removesuffix("Config")
    verb = "with" if run.config.agent.lacks_policy else "acting with"
    log.info("Agent: %s, %s %s parameters", kind, verb, f"{size:,}")
    draws = (draw for phase in run.phases for job in phase.jobs for draw in job.listed_draws)
    if share := max((draw.hindsight for draw in draws), default=0):
        log.info("With hindsight, %.0f%% of each batch gets a goal that was reached.", 100 * share)
    if run.learner.batches.are_on_devices:
        size_of_copy = describe_bytes(run.learner.batches.copy_bytes)
        log.info("Batches are gathered on the devices, from a copy of %s on each.", size_of_copy)
    elif not run.devices.is_cpu and run.config.replay.on_device is None:
        log.info("The replay is too large for the devices, so the host sends every batch.")
