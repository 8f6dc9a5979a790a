"""All the state of a run: how it starts, is saved, and is taken up again."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxwm.data import chunks
from jaxwm.data.dataset import Dataset
from jaxwm.data.replay import Replay
from jaxwm.envs.pool import Pool
from jaxwm.errors import UserError
from jaxwm.training import trees, weights
from jaxwm.training.actor import Actor
from jaxwm.training.checkpoints import Checkpoint, Checkpoints
from jaxwm.training.collector import Collector
from jaxwm.training.config import Config
from jaxwm.training.devices import Devices
from jaxwm.training.learner import Learner, LearnerCounters
from jaxwm.training.stopwatch import Stopwatch

log = logging.getLogger(__name__)

_CARRY, _ACTIONS = "carry/", "unfinished_actions/"


@dataclasses.dataclass
class Milestones:
    """The simulator step at which each periodic task last ran, and what evaluation has found."""

    logged: int = 0
    evaluated: int = 0
    saved: int = 0
    latest_return: float | None = None
    best_return: float | None = None


class Run:
    """Call `start` or `resume` before anything else."""

    def __init__(self, config: Config, pool: Pool, devices: Devices) -> None:
        self.config, self.pool, self.devices = config, pool, devices
        self.agent = config.agent.build(pool.spec)
        self.actor = Actor(self.agent, config.quick_compile)
        self.replay = Replay(pool.spec, config.replay.capacity, pool.count)
        self.learner = Learner(self.agent, config, self.replay, devices)
        self.collector = Collector(pool, self.actor, self.replay, config.seed)
        self.milestones, self.stopwatch = Milestones(), Stopwatch()
        self.metrics_size = 0

    @property
    def env_steps(self) -> int:
        """Simulator steps so far."""
        return self.collector.counters.env_steps

    @property
    def scheduled_steps(self) -> int:
        """The steps that the ticks so far would have taken if no episode had cut a repeat short."""
        return self.collector.counters.ticks * self.pool.count * self.config.env.action_repeat

    @property
    def is_finished(self) -> bool:
        """Whether the budget is spent and the final evaluation made."""
        return self.config.steps <= self.env_steps == self.milestones.evaluated

    def start(self) -> None:
        """Fresh weights or a warm start, and the dataset if there is one."""
        config = self.config
        if config.dataset.path:
            self._load_dataset(Dataset(config.dataset.path, skip_faulty=config.dataset.skip_faulty))
        self.learner.initialise()
        if config.warm_start.path:
            state = weights.warm_start(self.learner.state, config.warm_start, self.pool.spec)
            self.learner.state = self.devices.replicate(state)

    def save(self, checkpoints: Checkpoints) -> None:
        """Adds a checkpoint of this moment, and drops those no longer kept."""
        groups = {
            weights.STATE: trees.flatten(jax.device_get(self.learner.state)),
            _CARRY: trees.flatten(self.collector.carry),
            _ACTIONS: self.collector.unfinished_actions(),
        }
        arrays = {prefix + name: x for prefix, group in groups.items() for name, x in group.items()}
        is_evaluated = self.milestones.evaluated == self.env_steps
        manifest = {
            "eval_return": self.milestones.latest_return if is_evaluated else None,
            "seconds": self.stopwatch.seconds,
            "metrics_size": self.metrics_size,
            "milestones": dataclasses.asdict(self.milestones),
            "learner": dataclasses.asdict(self.learner.counters),
            "collector": dataclasses.asdict(self.collector.counters),
        }
        checkpoints.save(self.env_steps, arrays, self.replay, manifest)
        checkpoints.prune(self.config.keep_checkpoints)

    def resume(self, checkpoints: Checkpoints) -> None:
        """Takes up the newest recent checkpoint that is whole in all its parts."""

        def read(checkpoint: Checkpoint) -> dict[str, np.ndarray]:
            self.replay.written[:] = 0
            chunks.load(checkpoints.replay_folder, checkpoint.chunks(), self.replay)
            return checkpoint.arrays()

        # The best may be much older, and going back to it would discard everything since.
        candidates = checkpoints.all()[: self.config.keep_checkpoints]
        try:
            checkpoint, arrays = weights.first_whole(candidates, read)
        except UserError as error:
            raise UserError(
                f"no recent checkpoint is whole, and nothing was changed: {error}"
            ) from error
        for damaged in candidates[: candidates.index(checkpoint)]:
            checkpoints.set_aside(damaged)
        self._restore(checkpoint.manifest(), arrays, checkpoint)

    def _restore(
        self, manifest: Mapping[str, Any], arrays: dict[str, np.ndarray], checkpoint: Checkpoint
    ) -> None:
        def tree(prefix: str, template: Any) -> Any:
            stored = weights.under(prefix, arrays)
            return trees.fill(template, trees.names(template), stored, checkpoint.path)

        state = tree(weights.STATE, jax.eval_shape(self.agent.init, jax.random.key(0)))
        self.learner.state = self.devices.replicate(state)
        self.learner.counters = LearnerCounters(**manifest["learner"])
        self.milestones = Milestones(**manifest["milestones"])
        self.metrics_size = manifest["metrics_size"]
        self.stopwatch.earlier_seconds = manifest["seconds"]
        carry = tree(_CARRY, self.collector.carry)
        self.collector.restore(manifest["collector"], carry, weights.under(_ACTIONS, arrays))

    def _load_dataset(self, dataset: Dataset) -> None:
        self.pool.spec.require_same(dataset.spec, f"the dataset {dataset.path}")
        repeat = self.config.env.action_repeat
        if dataset.action_repeat != repeat:
            raise UserError(
                f"{dataset.path} was recorded with action repeat {dataset.action_repeat}, but "
                f"env.action_repeat is {repeat}"
            )
        if differences := dataset.differences(self.config.env):
            log.warning("%s was recorded with %s.", dataset.path, ", ".join(differences))
        for episode in dataset.episodes():
            self.replay.extend(int(self.replay.written.argmin()), episode)
        rows, skipped = self.replay.written, len(dataset.faults)
        if rows.max() > self.replay.ring_size:
            needed = rows.max() * self.pool.count
            raise UserError(f"{dataset.path} needs a replay.capacity of at least {needed}")
        log.info(
            "Dataset: %d rows from %s; %d episodes skipped.", rows.sum(), dataset.path, skipped
        )
