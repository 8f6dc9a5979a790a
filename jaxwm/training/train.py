"""Checks everything that can be checked, opens the run folder, and hands over to the loop."""

import contextlib
import dataclasses
import logging
import os
from pathlib import Path

import jax

from jaxwm import settings
from jaxwm.agents.optimiser import OptimiserConfig
from jaxwm.envs.pool import Pool
from jaxwm.reporting import console, dashboards
from jaxwm.reporting.live import WINDOW_SIZE
from jaxwm.training import forecast, memory, run_folder
from jaxwm.training.checkpoints import Checkpoints
from jaxwm.training.config import Config
from jaxwm.training.devices import Devices, use_compilation_cache
from jaxwm.training.evaluation import Evaluator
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
        if existed := (folder / run_folder.CONFIG_FILE).exists():
            stack.enter_context(run_folder.locked(folder))
        run_folder.require_resumable(folder, config)
        draws_live = config.report.live and not config.env.renders_observations
        pool = stack.enter_context(Pool(config.env, WINDOW_SIZE if draws_live else None))
        run_folder.require_resumable(folder, config, pool.spec)
        memory.require_room(config, pool.spec)
        run = Run(config, pool, devices)
        if checkpoints.all():
            run.resume(checkpoints)
        else:
            run.start()
        if run.is_finished:
            log.info("%s has finished at step %d. Raise steps to go on.", folder, run.env_steps)
            return folder
        evaluation_env = dataclasses.replace(config.env, count=config.evaluation.envs)
        evaluation_pool = stack.enter_context(Pool(evaluation_env))
        evaluator = Evaluator(evaluation_pool, run.actor, config.seed, config.evaluation.max_steps)
        _introduce(run, folder)

        if not existed:
            stack.enter_context(run_folder.locked(folder))
        run_folder.write_description(folder / run_folder.CONFIG_FILE, config, pool.spec)
        checkpoints.remove_debris()
        run.collector.rebuild_episodes()
        reporter = Reporter(folder, config, evaluator, run.env_steps, run.metrics_size)
        with reporter:
            Loop(run, evaluator, reporter, checkpoints, stop).finish()
        log.info(
            "Finished in %s. See %s",
            console.duration(run.stopwatch.seconds),
            folder / "report.html",
        )
    return folder


def _introduce(run: Run, folder: Path) -> None:
    config = run.config
    log.info("Run folder: %s", folder)
    log.info(
        "Environment: %d x %s, action repeat %d",
        run.pool.count,
        config.env.name,
        config.env.action_repeat,
    )
    for name, description in run.pool.spec.describe().items():
        log.info("  %s: %s", name, description)
    size = sum(leaf.size for leaf in jax.tree.leaves(run.agent.policy(run.learner.state)))
    log.info("Agent: %s, acting with %s parameters", type(run.agent).__name__, f"{size:,}")
    for prefix, section in settings.sections(config):
        if isinstance(section, OptimiserConfig) and section.has_stopped(
            run.learner.counters.updates
        ):
            log.warning("The learning rate has decayed to zero; raise %sdecay_updates.", prefix)
    if run.env_steps:
        log.info("Resuming at step %d of %d.", run.env_steps, config.steps)
    log.info("Compiling, or reading the compilation cache...")
    if run.devices.is_cpu and not run.env_steps:
        pace = forecast.measure(config, run.pool.spec, run.learner, run.actor, run.devices)
        seconds = pace.total(config, forecast.episode_steps(config))
        log.info(
            "On this CPU an update takes %.3g s and a decision %.3g s: about %s, plus simulation.",
            pace.update,
            pace.act,
            console.duration(seconds),
        )
        if seconds > _LONG_RUN_SECONDS:
            log.info("The :cpu variant, as in --config configs/planet.py:cpu, learns in minutes.")
