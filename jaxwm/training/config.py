"""The whole of a run's settings."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from jaxwm import settings
from jaxwm.agents.base import AgentConfig
from jaxwm.data.dataset import DatasetConfig
from jaxwm.data.replay import ReplayConfig
from jaxwm.envs.config import EnvConfig
from jaxwm.errors import UserError
from jaxwm.imports import import_object
from jaxwm.settings import Count, Natural, Range


@dataclasses.dataclass(frozen=True)
class ScheduleConfig:
    """When the agent learns, and from what: `updates` updates after every `every` steps."""

    # Simulator steps of uniformly random actions before the first update.
    random_steps: Natural = 5000
    # Simulator steps between rounds of updates, summed over environments.
    every: Count = 1000
    # Updates in a round.
    updates: Count = 100
    # Sequences in a batch, over all devices.
    batch_size: Count = 50
    # Rows in a sequence.
    batch_length: Count = 50
    # Updates in one compiled call. By default, as many as fit 32 MiB of batches.
    updates_per_call: Count | None = None

    def check(self) -> None:
        """Refuses calls that do not add up to a round."""
        if self.updates % (self.updates_per_call or 1):
            raise UserError(
                f"schedule.updates_per_call ({self.updates_per_call}) must divide "
                f"schedule.updates ({self.updates})"
            )

    def updates_due(self, steps: int) -> int:
        """How many updates should have been made once `steps` have been collected."""
        rounds_skipped = max(self.random_steps - 1, 0) // self.every
        return max(steps // self.every - rounds_skipped, 0) * self.updates


@dataclasses.dataclass(frozen=True)
class EvaluationConfig:
    """How the policy is scored, without exploration, during training."""

    # Episodes in an evaluation.
    episodes: Count = 10
    # Environments that run them side by side.
    envs: Count = 1
    # Cuts off an episode after this many simulator steps.
    max_steps: Count = 100_000


@dataclasses.dataclass(frozen=True)
class ReportConfig:
    """What a person looks at. None of it changes what is learned."""

    # Evaluation episodes shown beside the model's predictions. 0 turns these pictures off.
    episodes: Natural = 5
    # Observations that the model sees before it predicts open loop.
    context: Count = 5
    # Decisions after which the plan video makes its plan. Short episodes lower it.
    plan_step: Natural = 120
    # Also saves every frame of the evaluation video as a PNG file.
    frames: bool = False
    # The newest evaluations whose pictures are kept.
    keep: Count = 10
    # Shows the first training environment in a window.
    live: bool = False
    # Writes TensorBoard events.
    tensorboard: bool = True
    # Logs to this Weights & Biases project.
    wandb_project: str | None = None


@dataclasses.dataclass(frozen=True)
class WarmStartConfig:
    """Starts a new run from other weights. A run that has a checkpoint resumes from that."""

    # A run folder or an export.
    path: str | None = None
    # The parts to take, such as encoder,rssm. By default, all but the optimiser's state.
    components: tuple[str, ...] = ()

    def check(self) -> None:
        """Refuses components with nowhere to take them from."""
        if self.components and not self.path:
            raise UserError("warm_start.components needs warm_start.path")


@dataclasses.dataclass(frozen=True)
class Config:
    """What a config file's `get_config` returns."""

    agent: AgentConfig
    # Names the run folder, and groups runs in plots. By default, the config file and variant.
    name: str = ""
    # Everything random in the run derives from this.
    seed: Annotated[int, Range(0, 2**32 - 1)] = 0
    # The budget, in simulator steps summed over environments.
    steps: Count = 1_000_000
    # Simulator steps between evaluations.
    eval_every: Count = 100_000
    # Simulator steps between checkpoints.
    checkpoint_every: Count = 25_000
    # The newest checkpoints that are kept, beside the best.
    keep_checkpoints: Count = 2
    # Simulator steps between rows of losses and timings.
    log_every: Count = 1000
    # Fails at the start unless JAX runs on this kind of device.
    device: Literal["any", "accelerator"] = "any"
    # Compiles several times sooner, to slower programs: for short trials.
    quick_compile: bool = False
    env: EnvConfig = EnvConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    replay: ReplayConfig = ReplayConfig()
    dataset: DatasetConfig = DatasetConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    report: ReportConfig = ReportConfig()
    warm_start: WarmStartConfig = WarmStartConfig()

    # These two serve `override`. They are not settings.
    _task_defaults: Callable[[EnvConfig], Mapping[str, Any]] | None = dataclasses.field(
        default=None, compare=False, repr=False
    )
    _chosen: frozenset[str] = dataclasses.field(default=frozenset(), compare=False, repr=False)

    def with_task_defaults(self, defaults: Callable[[EnvConfig], Mapping[str, Any]]) -> Self:
        """Applies `defaults(env)`, by dotted key, now and whenever `override` changes `env`."""
        config = settings.override(self, defaults(self.env))
        return dataclasses.replace(config, _task_defaults=defaults, _chosen=frozenset())

    def override(self, changes: Mapping[str, Any]) -> Self:
        """A copy with dotted keys changed. Task defaults follow, except those set by hand."""
        chosen = self._chosen | changes.keys()
        config = dataclasses.replace(settings.override(self, changes), _chosen=chosen)
        if self._task_defaults is None:
            return config
        current, before = settings.flatten(self), self._task_defaults(self.env)
        following = {
            key: value
            for key, value in self._task_defaults(config.env).items()
            if key not in chosen and current[key] == before.get(key, current[key])
        }
        return settings.override(config, following)

    def check(self) -> None:
        """Refuses a replay from which no batch could be drawn."""
        needed = self.schedule.batch_length * self.env.count
        if self.replay.capacity < needed:
            raise UserError(
                f"replay.capacity ({self.replay.capacity}) must be at least "
                f"schedule.batch_length times env.count ({needed})"
            )

    def to_json(self) -> dict[str, Any]:
        """The settings, nested, and the import path of the agent's config class."""
        nested: dict[str, Any] = {}
        for key, value in settings.flatten(self).items():
            *parents, name = key.split(".")
            section = nested
            for parent in parents:
                section = section.setdefault(parent, {})
            section[name] = value
        kind = type(self.agent)
        return {"agent_class": f"{kind.__module__}:{kind.__qualname__}", **nested}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        """The inverse of `to_json`. A key that is newer than the file gets its default."""
        try:
            kind = import_object(content["agent_class"])
        except UserError as error:
            raise UserError(
                f"{error}. Put the folder of the agent's module on PYTHONPATH"
            ) from error
        if not (isinstance(kind, type) and issubclass(kind, AgentConfig)):
            raise UserError(f"{content['agent_class']} is not an AgentConfig")
        config, stored = cls(kind()), {}
        for key in settings.flatten(config):
            *parents, name = key.split(".")
            section = content
            for parent in parents:
                section = section.get(parent, {})
            if name in section:
                stored[key] = section[name]
        return settings.override(config, stored)
