"""Checks everything that can be checked, opens the run folder, and hands over to the loop."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Callable
from pathlib import Path

import jax

from jaxwm import settings
from jaxwm.agents.base import phases
from jaxwm.agents.optimiser import OptimiserConfig
from jaxwm.data import rows
from jaxwm.envs.pool import Pool
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.reporting import console, dashboards
from jaxwm.reporting.live import WINDOW_SIZE
from jaxwm.training import collection, forecast, memory, run_folder
from jaxwm.training.checkpoints import Checkpoints
from jaxwm.training.config import Config
from jaxwm.training.devices import Devices, use_compilation_cache
from jaxwm.training.evaluation import Evaluator, video_size
from jaxwm.training.loop import Loop
from jaxwm.training.reporter import Reporter
from jaxwm.training.run import Run
from jaxwm.training.signals import StopRequest

log = logging.getLogger(__name__)

_LONG_RUN_SECONDS = 3 * 3600


def train(config: Config, workdir: str | os.PathLike[str] | None = None) -> Path:
    """Trains, or resumes the run in `workdir`, and returns the run folder.

    Raises:
        UserError: for a mistake in the config, data or environment.
        RunError: if a save fails or learning diverges.
        Interrupted: after saving on SIGINT or SIGTERM.
    """
    console.show_messages()
    config = settings.checked(config)
    folder = Path(workdir).expanduser() if workdir else run_folder.default_folder(config)
    use_compilation_cache()
    devices, checkpoints = Devices(), Checkpoints(folder)
    log.info("Devices: %s", devices.describe())
    devices.require(config.device)
    if config.report.wandb_project:
        dashboards.require_wandb()

    with contextlib.ExitStack() as stack:
        stop = stack.enter_context(StopRequest())
        # A new folder is made only once every check has passed.
        lock = functools.cache(lambda: stack.enter_context(run_folder.locked(folder)))
        if (folder / run_folder.CONFIG_FILE).exists():
            lock()
        run_folder.require_resumable(folder, config)
        draws_live = config.report.live and not config.env.renders_observations
        pool = stack.enter_context(Pool(config.env, WINDOW_SIZE if draws_live else None))
        run_folder.require_resumable(folder, config, pool.spec)
        agent = config.agent.build(pool.spec)
        config.require_effective(pool.spec)
        # Refusals must come before the run spends time on collecting a dataset.
        memory.replay_capacity(config, phases(agent, config.budget()), rows.layout(pool.spec))

        def claim_folder() -> None:
            lock()
            run_folder.write_description(folder / run_folder.CONFIG_FILE, config, pool.spec)

        dataset = config.dataset.path or _own_dataset(config, pool.spec, folder, claim_folder)
        run = Run(config, pool, devices, dataset)
        if checkpoints.all():
            run.resume(checkpoints)
        else:
            run.start()
        if not run.phases or not run.phases[-1].evaluates:
            raise UserError("the warm start brings all that this run would learn; raise steps")
        if run.is_finished:
            budget = "steps" if config.steps else "updates"
            log.info("%s has finished at step %d. Raise %s to go on.", folder, run.step, budget)
            return folder
        size = video_size(config.env, pool.spec) if config.report.videos else None
        evaluation_env = dataclasses.replace(config.env, count=config.evaluation.envs)
        evaluation_pool = stack.enter_context(Pool(evaluation_env, size))
        limit = config.evaluation.max_steps
        evaluator = Evaluator(evaluation_pool, run.actor, config.seed, limit, video_size=size)
        _introduce(run, folder)

        claim_folder()
        checkpoints.remove_debris()
        run.collector.rebuild_episodes()
        reporter = Reporter(folder, config, evaluator, run.step, run.metrics_size)
        with reporter:
            Loop(run, evaluator, reporter, checkpoints, stop).finish()
        log.info(
            "Finished in %s. See %s",
            console.duration(run.stopwatch.seconds),
            folder / "report.html",
        )
    return folder


def _own_dataset(
    config: Config, spec: Spec, folder: Path, claim_folder: Callable[[], None]
) -> str | None:
    """Collects the dataset that `dataset.collect` asks for, unless the folder has it already."""
    wanted, out = config.dataset, folder / run_folder.DATASET
    if wanted.collect and not out.exists():
        behaviour, workdir = collection.behaviour_for(config, spec), folder / run_folder.BEHAVIOUR
        log.info(
            "There is no dataset.path, so the run collects %s data into %s.", wanted.collect, out
        )
        claim_folder()
        collection.collect(behaviour, wanted.collect, wanted.episodes, out, workdir, train)
    return str(out) if wanted.collect else None


def _introduce(run: Run, folder: Path) -> None:
    config, env = run.config, run.config.env
    log.info("Run folder: %s", folder)
    log.info("Environment: %d x %s, action repeat %d", env.count, env.name, env.action_repeat)
    for name, description in run.pool.spec.describe().items():
        log.info("  %s: %s", name, description)
    size = sum(leaf.size for leaf in jax.tree.leaves(run.agent.policy(run.learner.state)))
    kind = type(config.agent).__name__.removesuffix("Config")
    log.info("Agent: %s, acting with %s parameters", kind, f"{size:,}")
    updates = run.learner.counters.updates
    for prefix, section in settings.sections(config):
        if isinstance(section, OptimiserConfig) and section.has_stopped(updates):
            log.warning("The learning rate has decayed to zero; raise %sdecay_updates.", prefix)
    if is_resuming := run.env_steps or run.learner.counters.done:
        log.info("Resuming at step %d of %d.", run.step, config.steps or config.updates)
    log.info("Compiling, or reading the compilation cache...")
    if run.devices.is_cpu and not is_resuming:
        pace = forecast.measure(run)
        seconds = pace.total(config, forecast.episode_steps(config))
        log.info(
            "On this CPU an update takes %.3g s and a decision %.3g s: about %s, plus simulation.",
            *(pace.update, pace.act, console.duration(seconds)),
        )
        if seconds > _LONG_RUN_SECONDS:
            log.info("The :cpu variant, as in --config configs/planet.py:cpu, learns in minutes.")
