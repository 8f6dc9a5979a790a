"""Makes a dataset of several tasks, with one behaviour policy for each, all trained in lockstep."""

import dataclasses
import logging
from pathlib import Path

from jaxwm import folders
from jaxwm.aliases import Json
from jaxwm.data import rows
from jaxwm.data.config import DatasetConfig
from jaxwm.data.formats import native
from jaxwm.envs.pool import Pool
from jaxwm.errors import UserError
from jaxwm.inference import exporting
from jaxwm.parallel.devices import Devices
from jaxwm.runs import provenance, random_streams
from jaxwm.runs.config import Config
from jaxwm.runs.random_streams import Purpose
from jaxwm.training import dataset_maker
from jaxwm.training.signals import StopRequest
from jaxwm.training.train_together import Trainer, train_together

log = logging.getLogger(__name__)

# Nobody reads dozens of these.
_NO_REPORTS = {
    "report.episodes": 0,
    "report.tensorboard": False,
    "report.page": False,
    "report.diagnose": False,
}


class TaskCollection(dataset_maker.Collection):
    """Draws the tasks that `wanted` asks for, for runs of the config `behaviour`."""

    def __init__(self, behaviour: Config, wanted: DatasetConfig) -> None:
        super().__init__(behaviour, wanted)
        self._env = dataclasses.replace(behaviour.env, count=1)
        self._held_out = wanted.held_out_tasks or wanted.tasks // 2
        if self._held_out >= wanted.tasks:
            raise UserError(f"holding out {self._held_out} of {wanted.tasks} tasks leaves none")
        if self._env.task_vector:
            raise UserError("env.task_vector would do nothing: the tasks are drawn")
        seed = random_streams.derive(behaviour.seed, Purpose.TASKS)
        with Pool(self._env) as pool:
            request = seed, wanted.tasks - self._held_out, self._held_out
            self._vectors = pool.call("draw_tasks", {0: request})[0].tolist()
        self._configs = []
        for index, vector in enumerate(self._vectors):
            own = {"seed": random_streams.derive(seed, Purpose.TASKS, index)}
            self._configs.append(behaviour.preset(own | {"env.task_vector": vector} | _NO_REPORTS))

    def train(self, train_on: Trainer, devices: Devices, stop: StopRequest, folder: Path) -> None:
        """Trains or resumes every task's run, each in its own part of `folder`."""
        log.info("Training %d behaviour policies together. The first reports.", len(self._configs))
        named = {
            f"task {index}": (config, folder / native.task_name(index))
            for index, config in enumerate(self._configs)
        }
        train_together(train_on, devices, stop, named, only_first_speaks=True)

    def write(self, out: Path, folder: Path) -> None:
        """Writes the dataset to `out`, with each task's policy."""
        with Pool(self._env) as pool, folders.staged(out) as partial:
            details: dict[str, Json] = {"tasks": self._vectors, "held_out": self._held_out}
            details["versions"] = provenance.versions()
            native.write_header(partial, pool.spec, self._env, **details)
            for index, config in enumerate(self._configs):
                name = native.task_name(index)
                pool.call("set_task", {0: config.env.task_vector})
                trained = self._choose(pool, config, folder / name)
                logged = dataset_maker.episodes(pool, config, self._quality, self._count, trained)
                native.write_task(partial, index, rows.concatenate(list(logged)))
                if trained:
                    exported = partial / native.POLICIES / name
                    exporting.export(trained.run, exported, trained.checkpoint.step)
