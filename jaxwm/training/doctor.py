"""What `jaxwm doctor` finds out about a machine and a config."""

import dataclasses
import logging
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import jax

from jaxwm import settings
from jaxwm.aliases import Settings
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.pool import Pool
from jaxwm.errors import UserError
from jaxwm.integers import ceil_div
from jaxwm.machine import describe_bytes, memory_limit
from jaxwm.parallel.devices import Devices
from jaxwm.reporting.console import duration
from jaxwm.reporting.metrics import read_metrics, series
from jaxwm.runs import provenance, run_folder
from jaxwm.runs.checkpoints import Checkpoints
from jaxwm.runs.config import Config
from jaxwm.training import forecast, memory
from jaxwm.training.run import Run
from jaxwm.training.train import train

_TIMED_FRAMES = 20
_TICKS_PER_ROUND = 4


def machine() -> dict[str, str]:
    """Versions, devices, the renderer and its speed, and room."""
    return {
        **provenance.versions(),
        "devices": Devices().describe(),
        "renderer": _renderer(),
        "memory limit": describe_bytes(memory_limit()),
        "free disk": describe_bytes(shutil.disk_usage(".").free),
    }


def dry_run(config: Config) -> dict[str, str]:
    """Trains at full size for a few rounds in a scratch folder, and projects the whole run."""
    if not config.env.exists:
        raise UserError("a dry run needs an environment; start the run, which says what it costs")
    config = config.arranged(not Devices().is_cpu).checked()
    logger = logging.getLogger("jaxwm")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as scratch, Pool(config.env) as pool:
            config = config.knowing(pool.config)
            config.require_effective(pool.spec)
            folder = train(shortened(config), scratch)
            rows = read_metrics(folder)
            saved = Checkpoints(folder).all()[0].path.rglob("*")
            checkpoint_bytes = sum(path.stat().st_size for path in saved if path.is_file())
            own_dataset = str(folder / run_folder.DATASET) if config.dataset.collect else None
            run = Run(config, pool, Devices(), config.dataset.path or own_dataset)
            run.learner.initialise()
            with ThreadPoolExecutor(1) as thread:
                pace = forecast.Forecast(run, thread).pace()
            if pool.config.is_jax:
                pace = dataclasses.replace(pace, env=forecast.seconds_to_step(run))
            process_bytes = memory.peak()
            device_memory = _device_memory(run)
    finally:
        logger.setLevel(level)

    if config.steps and not pool.config.is_jax:
        pace = dataclasses.replace(pace, env=series(rows, "time/env")[1].min() / _TICKS_PER_ROUND)
    lengths = series(rows, "train/length")[1]
    episode_steps = lengths.mean() if len(lengths) else forecast.episode_steps(config)
    capacity = run.replay.ring_size * pool.count
    per_row = run.replay.row_bytes
    total_rows = config.steps / config.env.action_repeat + config.steps / episode_steps
    replay_bytes = min(total_rows, capacity) * per_row
    overlap = config.keep_checkpoints * config.checkpoint_every / config.env.action_repeat
    # The best checkpoint may be old enough to need a whole replay of its own.
    disk_rows = min(total_rows, 2 * capacity + overlap)
    disk_bytes = disk_rows * per_row + (config.keep_checkpoints + 2) * checkpoint_bytes
    projected_time = duration(pace.total(config, episode_steps))
    if config.dataset.collect and not config.dataset.path:
        projected_time += ", plus collecting the dataset"
    return {
        "phases passed": ", ".join(p.name for p in run.phases) + ", evaluation, report, checkpoint",
        "one update": f"{pace.update:.3g} s",
        "one decision": f"{pace.act:.3g} s to act, {pace.env:.3g} s to simulate",
        "projected memory": f"{describe_bytes(process_bytes + replay_bytes)} "
        f"({describe_bytes(replay_bytes)} replay)",
        **device_memory,
        "projected disk": describe_bytes(disk_bytes),
        "projected time": projected_time,
    }


def _device_memory(run: Run) -> dict[str, str]:
    """What each device holds, by the compiler's own account of the programs."""
    learner = run.learner
    config = run.config
    state_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(learner.state))
    programs = [learner.lower(p, job, learner.state) for p in run.phases for job in p.jobs]
    policy = run.agent.policy(learner.state)
    layout = run.replay.layout
    acting = [
        run.actor.lower(policy, layout, config.evaluation.envs, False, config.agent.takes_goals)
    ]
    if config.steps:
        acting.append(run.actor.lower(policy, layout, config.env.count, explore=True))
    # A job's arguments include the state, and those of acting only a part of it.
    policy_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(policy))
    needed = max(
        *(memory.of_program(program.compile()) for program in programs),
        *(memory.of_program(program.compile()) + state_bytes - policy_bytes for program in acting),
    )
    programs_line = (
        f"{describe_bytes(needed)} for the largest program, "
        f"with {describe_bytes(state_bytes)} of state"
    )
    if limit := run.devices.memory_limit:
        programs_line += f", of {describe_bytes(limit)}"
    copy = describe_bytes(learner.batches.copy_bytes)
    copy_line = f"off; it would take {copy} on each"
    if learner.batches.are_on_devices:
        copy_line = f"{copy} more on each"
    return {"device memory": programs_line, "replay on devices": copy_line}


def shortened(config: Config, rounds: int = 1) -> Config:
    """`config` at its full sizes, but with only a first window of steps and a few `rounds`."""
    every = _TICKS_PER_ROUND * config.env.action_repeat * config.env.count
    window = ceil_div(config.schedule.batch_length, _TICKS_PER_ROUND) * every
    changes: Settings = {
        "steps": min(config.steps, rounds * (window + every)),
        "updates": min(config.updates, rounds),
        "eval_every": window + every,
        "checkpoint_every": window + every,
        "log_every": every,
        "schedule.random_steps": min(config.schedule.random_steps, window),
        "schedule.every": window + every,
        "schedule.updates": 1,
        "dataset.collect": config.dataset.collect and "random",
        "evaluation.episodes": 1,
        "evaluation.max_steps": _TICKS_PER_ROUND * config.env.action_repeat,
        "report.wandb_project": None,
        "report.diagnose": False,
    }
    if config.dataset.collect:  # Random data comes with no policies to gather contexts.
        changes["evaluation.contexts"] = ("offline",)
    rows = config.schedule.batch_size * config.schedule.batch_length
    changes |= config.agent.for_one_update(rows / (_TICKS_PER_ROUND * config.env.count))
    # As a preset, since keys that were set by hand may do nothing in so short a run.
    return settings.override(config, changes).with_defaults(lambda _: {})


def _renderer() -> str:
    try:
        with Pool(EnvConfig("dmc/cartpole-swingup", workers=True)) as pool:
            pool.call("reset", {0: 0})
            start = time.perf_counter()
            for _ in range(_TIMED_FRAMES):
                pool.call("render", {0: 64})
            rate = _TIMED_FRAMES / (time.perf_counter() - start)
    except UserError as error:
        return str(error)
    return f"{pool.renderer}: {rate:,.0f} frames/s on cartpole at 64x64"
