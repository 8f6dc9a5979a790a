"""What `jaxwm doctor` finds out about a machine and a config."""

import logging
import os
import shutil
import tempfile
import time

from jaxwm.data.rows import row_bytes
from jaxwm.envs.config import EnvConfig
from jaxwm.envs.pool import Pool
from jaxwm.errors import UserError
from jaxwm.reporting.console import duration
from jaxwm.reporting.metrics import read_metrics, series
from jaxwm.training import forecast, memory, run_folder
from jaxwm.training.checkpoints import Checkpoints
from jaxwm.training.config import Config
from jaxwm.training.devices import Devices
from jaxwm.training.learner import updates_per_call
from jaxwm.training.train import train

_TIMED_FRAMES = 20
_TICKS_PER_ROUND = 4


def machine() -> dict[str, str]:
    """Versions, devices, the renderer and its speed, and room."""
    return {
        **run_folder.versions(),
        "devices": Devices().describe(),
        "renderer": _renderer(),
        "memory limit": _size(memory.limit()),
        "free disk": _size(shutil.disk_usage(".").free),
    }


def dry_run(config: Config) -> dict[str, str]:
    """Trains at full size for a few rounds in a scratch folder, and projects the whole run."""
    with Pool(config.override({"env.count": 1}).env) as pool:
        per_row = row_bytes(pool.spec)
    per_call = updates_per_call(config.schedule, per_row)
    logger = logging.getLogger("jaxwm")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            folder = train(_shortened(config, per_call), scratch)
            rows = read_metrics(folder)
            saved = Checkpoints(folder).all()[0].path.rglob("*")
            checkpoint_bytes = sum(path.stat().st_size for path in saved if path.is_file())
            process_bytes = memory.peak()
    finally:
        logger.setLevel(level)

    # The first of each includes compilation, so the least is the steady pace.
    update, act, env = (series(rows, f"time/{name}")[1].min() for name in ("update", "act", "env"))
    pace = forecast.Pace(update / per_call, act / _TICKS_PER_ROUND, env / _TICKS_PER_ROUND)
    lengths = series(rows, "train/length")[1]
    episode_steps = lengths.mean() if len(lengths) else forecast.episode_steps(config)
    total_rows = config.steps / config.env.action_repeat + config.steps / episode_steps
    replay_bytes = min(total_rows, config.replay.capacity) * per_row
    overlap = config.keep_checkpoints * config.checkpoint_every / config.env.action_repeat
    # The best checkpoint may be old enough to need a whole replay of its own.
    disk_rows = min(total_rows, 2 * config.replay.capacity + overlap)
    disk_bytes = disk_rows * per_row + (config.keep_checkpoints + 2) * checkpoint_bytes
    return {
        "phases passed": "collection, updates, evaluation, report, checkpoint",
        "one update": f"{pace.update:.3g} s",
        "one decision": f"{pace.act:.3g} s to act, {pace.env:.3g} s to simulate",
        "projected memory": f"{_size(process_bytes + replay_bytes)} ({_size(replay_bytes)} replay)",
        "projected disk": _size(disk_bytes),
        "projected time": duration(pace.total(config, episode_steps)),
    }


def _shortened(config: Config, per_call: int) -> Config:
    tick = config.env.action_repeat * config.env.count
    every = _TICKS_PER_ROUND * tick
    random_steps = -(-config.schedule.batch_length // _TICKS_PER_ROUND) * every
    steps = random_steps + 2 * every
    return config.override(
        {
            "steps": steps,
            "eval_every": steps,
            "checkpoint_every": steps,
            "log_every": every,
            "schedule.random_steps": random_steps,
            "schedule.every": every,
            "schedule.updates": per_call,
            "evaluation.episodes": 1,
            "evaluation.max_steps": _TICKS_PER_ROUND * config.env.action_repeat,
            "report.wandb_project": None,
        }
    )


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
    return f"{os.environ['MUJOCO_GL']}, {rate:,.0f} frames/s on cartpole at 64x64"


def _size(count: float) -> str:
    return f"{count / memory.GIB:,.1f} GiB" if count >= memory.GIB else f"{count / 2**20:,.0f} MiB"
