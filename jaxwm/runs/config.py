"""The whole of a run's settings."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Annotated, Any, Literal, NamedTuple, Self

import cloudpickle

from jaxwm import files, settings
from jaxwm.agents.base import Agent, AgentConfig, build_agent
from jaxwm.agents.scaling import ScaledAgent, ScalingConfig
from jaxwm.agents.schedule import Budget, ScheduleConfig
from jaxwm.aliases import Json, Settings
from jaxwm.data.config import DatasetConfig
from jaxwm.data.replay import ReplayConfig
from jaxwm.data.rows import Rows
from jaxwm.envs.config import EnvConfig, game_defaults
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError, unknown
from jaxwm.imports import import_object
from jaxwm.runs import migrations
from jaxwm.runs.arrangement import Arrangement
from jaxwm.runs.sections import EvaluationConfig, ReportConfig, WarmStartConfig
from jaxwm.settings import (
    PATH,
    RESUMABLE,
    Count,
    Natural,
    Range,
    Updates,
)

log = logging.getLogger(__name__)

Changes = Mapping[str, Any]  # New values, by dotted key.

# A default may depend on another, as a decay does on a period that follows the action repeat.
_MAX_DEFAULTS_DEPTH = 10
_BUDGETS = "steps", "updates"
# With no environment: the budget of a preset that has none for a dataset, and the held-out share.
_UPDATES_WITHOUT_ENV = 3000
_HOLDOUT = 0.2
# The keys of `env`, `evaluation` and `report` that then still matter.
_KEPT_WITHOUT_ENV = (
    "env.name", "env.action_repeat", "evaluation.context", "report.keep", "report.profile",
    "report.page", "report.tensorboard", "report.wandb_project",
)  # fmt: skip
# Makes a field that is not a setting.
_hidden = functools.partial(dataclasses.field, compare=False, repr=False)


class SourceFile(NamedTuple):
    """One of the user's files."""

    text: bytes
    is_private: bool  # Not everybody on its machine may read it.


# By `<name>-<hash of the text>.py`.
Sources = dict[str, SourceFile]


@dataclasses.dataclass(frozen=True)
class Source:
    """Where `load_config` found a config."""

    location: str = ""  # A preset or a file.
    variant: str = ""
    code: Sources = dataclasses.field(default_factory=dict)  # The user's own files.


class Derived(NamedTuple):
    """The value that a default has given a key, and the one that this has replaced."""

    value: object
    base: object


@dataclasses.dataclass(frozen=True)
class Config:
    """What a config file's `get_config` returns."""

    agent: AgentConfig
    # Names the run folder, and groups runs in plots. By default, the config file and variant.
    name: Annotated[str, RESUMABLE] = ""
    # Everything random in the run derives from this.
    seed: Annotated[int, Range(0, 2**32 - 1)] = 0
    # The budget, in simulator steps summed over environments.
    steps: Annotated[Natural, RESUMABLE] = 1_000_000
    # Updates on the dataset alone, before any simulator step.
    updates: Annotated[Updates, RESUMABLE] = 0
    # Simulator steps, or offline updates, between evaluations.
    eval_every: Annotated[Count, RESUMABLE] = 100_000
    # Simulator steps, or offline updates, between checkpoints.
    checkpoint_every: Annotated[Count, RESUMABLE] = 25_000
    # The newest checkpoints that are kept, beside the best.
    keep_checkpoints: Annotated[Count, RESUMABLE] = 2
    # Simulator steps, or offline updates, between rows of losses and timings.
    log_every: Annotated[Count, RESUMABLE] = 1000
    # Fails at the start unless JAX runs on this kind of device. With `accelerator`, a preset with
    # no variant shows the settings that it takes on a GPU or TPU.
    device: Annotated[Literal["any", "accelerator"], RESUMABLE] = "any"
    # Compiles several times sooner, to slower programs: for short trials.
    quick_compile: Annotated[bool, RESUMABLE] = False
    # Makes a GPU use only kernels that repeat bit for bit, which are slower, so that a resumed run
    # equals the unbroken one. A CPU needs no such key.
    deterministic: Annotated[bool, RESUMABLE] = False
    env: EnvConfig = EnvConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    replay: ReplayConfig = ReplayConfig()
    dataset: DatasetConfig = DatasetConfig()
    evaluation: Annotated[EvaluationConfig, RESUMABLE] = EvaluationConfig()
    report: Annotated[ReportConfig, RESUMABLE] = ReportConfig()
    warm_start: WarmStartConfig = WarmStartConfig()
    scaling: ScalingConfig = ScalingConfig()

    # The rest are not settings. `_resolve` explains the first five.
    _defaults: Callable[["Config"], Changes] | None = _hidden(default=None)
    _explicit: frozenset[str] = _hidden(default=frozenset())  # Set since `with_defaults`.
    _chosen: frozenset[str] = _hidden(default=frozenset())  # Set by hand, and not by a preset.
    _derived: Mapping[str, Derived] = _hidden(default_factory=dict)
    _is_complete: bool = _hidden(default=False)
    source: Source = _hidden(default=Source())
    # See `migrations`.
    revision: int = _hidden(default=migrations.REVISION)
    arrangement: Arrangement = _hidden(default=Arrangement())
    # Whether its variant has the paper's sizes.
    is_published: bool = _hidden(default=True)

    def variant(self, name: str, variants: Mapping[str, Changes]) -> Self:
        """A copy with the changes of the named variant.

        Without a name, it takes those of the `accelerator` variant on a GPU or TPU, and none on a
        CPU. The name `paper` takes none anywhere.
        """
        known = {"paper": {}, **variants} if "accelerator" in variants else variants
        if name and name not in known:
            raise unknown("variant", name, known)
        config = dataclasses.replace(self, is_published=name in ("", "paper", "accelerator"))
        config = config.preset(known.get(name, {}))
        if "accelerator" not in variants:
            return config
        arrangement = Arrangement(choice=name == "accelerator")
        if not name:
            fast = settings.override(config, variants["accelerator"])
            arrangement = Arrangement.between(settings.flatten(config), settings.flatten(fast))
        return config._resolve({}, arrangement=arrangement)

    @property
    def is_for_accelerator(self) -> bool:
        """Whether it has the changes of its preset's `accelerator` variant."""
        if self.arrangement.is_open:
            return self.device == "accelerator"
        return bool(self.arrangement.choice)

    @property
    def is_as_in_paper(self) -> bool:
        """Whether it has published sizes, and a task of that paper's own benchmark."""
        return self.is_published and settings.key_matches(self.env.name, self.agent.benchmarks)

    @property
    def is_scaled_by_default(self) -> bool:
        """What the keys of `scaling` stand for where they are none."""
        return not (self.agent.takes_raw_inputs or self.is_as_in_paper)

    @property
    def scales_observations(self) -> bool:
        """`scaling.observations`, or its default."""
        chosen = self.scaling.observations
        return self.is_scaled_by_default if chosen is None else chosen

    def arranged(self, for_accelerator: bool) -> Self:
        """A copy that stays as it is on a CPU, or on a GPU or TPU. A variant is the same on all."""
        if not self.arrangement.is_open:
            return self
        chosen = dataclasses.replace(self.arrangement, choice=for_accelerator)
        return self._resolve({}, arrangement=chosen)

    def with_defaults(self, defaults: Callable[["Config"], Changes] = lambda _: {}) -> Self:
        """Applies `defaults(config)`, by dotted key, now and after every `override`.

        A key that it leaves out for some task has its earlier value there. Atari and Crafter also
        get their published frames and action repeat.
        """
        base = self._resolve({}, _is_complete=False)
        fresh = dataclasses.replace(base, _explicit=frozenset(), _chosen=frozenset(), _derived={})
        return fresh._resolve({}, _defaults=defaults, _is_complete=self._is_complete)

    def with_agent(self, kind: type[AgentConfig]) -> Self:
        """A copy whose agent is of a subclass of this one's, with all the settings that it has."""
        own = type(self.agent)
        if not (isinstance(kind, type) and issubclass(kind, own)):
            raise UserError(f"with_agent needs a subclass of {own.__name__}, not {kind!r}")
        fields = {field.name: getattr(self.agent, field.name) for field in dataclasses.fields(own)}
        return dataclasses.replace(self, agent=kind(**fields))

    def override(self, changes: Changes) -> Self:
        """A copy with dotted keys changed. Defaults follow, except those that were set by hand."""
        return dataclasses.replace(self.preset(changes), _chosen=self._chosen | changes.keys())

    def preset(self, changes: Changes) -> Self:
        """Like `override`, but a key that turns out to do nothing is let pass."""
        return self._resolve(changes)

    def resolved(self) -> Self:
        """A copy with a value for each key that is left to the task, such as `env.camera`."""
        return self._resolve({}, _is_complete=True)

    def _resolve(self, changes: Changes, **fields: Any) -> Self:
        """A copy with `changes`, and with other hidden `fields`.

        A key has its explicit value, or else its default for the task and the devices, or else its
        base value. Once the config is complete, one that is still none follows from the others.
        """
        current = settings.flatten(self)
        derived = {key: x for key, x in self._derived.items() if key in current}
        # A value that has been changed with `dataclasses.replace` is explicit too.
        undone = {key: x.base for key, x in derived.items() if current[key] == x.value}
        given = (derived.keys() - undone.keys()) | changes.keys()
        base = dataclasses.replace(settings.override(self, undone | dict(changes)), **fields)
        explicit, arrangement = base._explicit | given, base.arrangement.leaving(given)
        config = base = dataclasses.replace(base, _explicit=explicit, arrangement=arrangement)
        usual: Changes = {}
        for _ in range(_MAX_DEFAULTS_DEPTH):
            earlier, usual = usual, {k: x for k, x in config._usual().items() if k not in explicit}
            if usual == earlier:
                break
            config = settings.override(base, usual)
        if config._is_complete:
            config = settings.override(config, config._in_place_of_none())
        before, after = settings.flatten(base), settings.flatten(config)
        keys = [key for key in before if key in usual or before[key] != after[key]]
        return dataclasses.replace(config, _derived={k: Derived(after[k], before[k]) for k in keys})

    def _usual(self) -> Changes:
        """The defaults that follow from the devices and from the task."""
        by_task = {**self._defaults(self), **game_defaults(self.env)} if self._defaults else {}
        usual = {**self.arrangement.values(self.is_for_accelerator, self.env), **by_task}
        if self.env.exists:
            return usual
        return usual | {
            "steps": 0,
            "updates": self.updates or _UPDATES_WITHOUT_ENV,
            "env.observation": "state",
            "env.count": 1,
            "env.action_repeat": 1,
            "dataset.collect": None,
            "dataset.holdout": 0.0 if self.dataset.test else _HOLDOUT,
        }

    def _in_place_of_none(self) -> Changes:
        agent, current = self.agent, settings.flatten(self)
        usual = {
            "env.camera": self.env.camera_id,
            "env.action_mask": not agent.takes_raw_inputs,
            "env.privileged_state": not agent.takes_raw_inputs,
            "scaling.observations": self.is_scaled_by_default,
            "scaling.rewards": self.is_scaled_by_default and agent.learns_from_rewards,
            **agent.defaults_for(self.env),
        }
        return {key: value for key, value in usual.items() if current[key] is None}

    def checked(self) -> Self:
        """A resolved copy, once every type and range holds and no sections conflict."""
        typed = settings.override(self, settings.flatten(self))
        return settings.checked(typed.resolved())

    def continuing(self, stored: "Config", spec: Spec) -> Self:
        """A copy that goes on with the run that `stored` describes, under its own defaults."""
        old = settings.flatten(stored)
        has_new_budget = any(x in self._chosen and getattr(self, x) != old[x] for x in _BUDGETS)
        # A decay that kept its old length would end before the new budget does.
        keys = {key for key in old if not (has_new_budget and key.endswith(".decay_updates"))}
        config = self.under_defaults_of(stored, spec, keys)
        new = settings.flatten(config)
        # A key that the run began with is no mistake now, even if it does nothing.
        changed = frozenset(key for key in config._chosen if old.get(key, ...) != new.get(key))
        return dataclasses.replace(config, _chosen=changed)

    def with_values_of(self, stored: "Config", keys: Iterable[str]) -> Self:
        """A copy with the `stored` values of these keys, unless they were set by hand."""
        old = settings.flatten(stored)
        values = {key: old[key] for key in keys if key not in self._chosen}
        return self.preset(values).resolved()

    def suiting(self, rows: Rows) -> Self:
        """A copy with the defaults that its agent takes from the training `rows`, [N, ...]."""
        values = settings.flatten(self)
        by_hand = {k: values[k] for k in self._chosen & values.keys() if values[k] is not None}
        usual = self.agent.defaults_for_data(
            rows, by_hand | {"dataset.holdout": self.dataset.holdout}
        )
        return self.preset({key: x for key, x in usual.items() if key not in by_hand}).checked()

    def under_defaults_of(self, stored: "Config", spec: Spec, keys: Set[str]) -> Self:
        """A copy that keeps the `stored` value of each of `keys` whose default has changed."""
        old = settings.flatten(stored)
        new = settings.flatten(self)
        kept = {
            key: old[key]
            for key in sorted((keys & old.keys() & new.keys()) - self._chosen)
            if migrations.has_changed(key, type(self.agent), stored.revision)
        }
        differing = {key for key, value in kept.items() if value != new[key]}
        if not differing:
            return self
        if told := sorted(differing - self.unused(spec).keys()):
            listed = ", ".join(f"{key}={kept[key]}" for key in told)
            log.info("Keeping the defaults of an earlier release: %s.", listed)
        return dataclasses.replace(self.with_values_of(stored, kept), revision=stored.revision)

    def places(self) -> Settings:
        """The keys that hold paths, each in the one spelling of its place."""
        paths = settings.marked_keys(self, PATH)
        if os.path.isfile(self.dataset.behaviour.rpartition(":")[0] or self.dataset.behaviour):
            paths["dataset.behaviour"] = self.dataset.behaviour  # A file, and not a preset.
        places: Settings = {
            key: list(map(files.place_of, path))
            if isinstance(path, tuple)
            else files.place_of(path)
            for key, path in paths.items()
            if path
        }
        if parts := self.warm_start.parts:
            places["warm_start.parts"] = {k: files.place_of(str(x)) for k, x in parts.items()}
        return places

    def __getstate__(self) -> dict[str, Any]:
        # Presets give their defaults as local functions, which plain pickle refuses.
        return vars(self) | {"_defaults": cloudpickle.dumps(self._defaults)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state | {"_defaults": cloudpickle.loads(state["_defaults"])})

    def check(self) -> None:
        """Refuses a budget that cannot be spent, and sections that contradict each other."""
        if self.schedule.overlap and self.env.workers is False:
            raise UserError("schedule.overlap needs worker processes, and env.workers is false")
        if self.env.distraction.paired and not self.agent.reads_clean_image:
            raise UserError("env.distraction.paired would show this agent the clean frame")
        if not (self.steps or self.updates):
            raise UserError("steps and updates are both 0, so there is nothing to do")
        if not self.env.exists:
            self._check_without_env()
        if self.agent.adapts and self.dataset.holdout:
            raise UserError("meta-RL holds out whole tasks, so dataset.holdout must be 0")
        if self.updates and self.env.exists and not self.dataset.is_given:
            raise UserError(
                f"updates is {self.updates}, which needs data: set dataset.path, or dataset.collect"
            )

    def _check_without_env(self) -> None:
        if self.steps or self.dataset.collect or self.env.count > 1:
            raise UserError("env.name is none, so nothing can collect; set only `updates`")
        if bool(self.dataset.test) == bool(self.dataset.holdout):
            raise UserError("predictions are scored on either dataset.test or dataset.holdout")

    @property
    def can_hold_out(self) -> bool:
        """Whether `dataset.holdout` takes effect."""
        return self.agent.keeps_dataset or not self.env.exists

    @property
    def has_replay(self) -> bool:
        """Whether any row goes into the replay."""
        return bool(self.steps) or not self.agent.keeps_dataset

    @property
    def evaluation_env(self) -> EnvConfig:
        """The environments in which the policy is scored."""
        goals = self.evaluation.goals if self.agent.takes_goals else None
        env = dataclasses.replace(self.env, count=self.evaluation.envs, goals=goals)
        return dataclasses.replace(env, is_for_evaluation=True)

    @property
    def gpu_options(self) -> dict[str, bool]:
        """The options of XLA that these settings ask for. Other devices ignore them."""
        options = {
            "xla_gpu_deterministic_ops": self.deterministic,
            # Otherwise a trace turns CUDA graphs off, and shows a slower run than the real one.
            "xla_enable_command_buffers_during_profiling": self.report.profile,
        }
        return {name: is_on for name, is_on in options.items() if is_on}

    def knowing(self, env: EnvConfig) -> Self:
        """A copy that knows what a pool with the config `env` has found out about the task."""
        own = dataclasses.replace(self.env, has_jax_factory=env.has_jax_factory)
        config = dataclasses.replace(self, env=own)
        if env.has_images and own.has_images is None:
            config = config.preset({"env.has_images": True})
        if own.may_have_own_limit:
            return config.preset({"env.episode_steps": env.episode_steps})
        return config

    def build_agent(self, spec: Spec) -> Agent:
        """The agent for an environment, behind the scaling that these settings ask for."""
        agent, scaling = build_agent(self.agent, spec), self.scaling
        if not (scaling.observations or scaling.rewards):
            return agent
        return ScaledAgent(agent, scaling, spec, self.env.action_repeat)

    def budget(self, *sizes: int) -> Budget:
        """What the agent may base its phases on, given the sizes of a dataset that it keeps."""
        common = self.schedule, self.steps, self.updates, self.env.count, self.env.action_repeat
        budget = Budget(*common, self.dataset.is_given, *sizes)
        return dataclasses.replace(
            budget, hindsight=self.replay.hindsight * self.agent.takes_hindsight
        )

    def unused(self, spec: Spec) -> dict[str, str]:
        """The keys that would do nothing in this environment, and why."""
        unused = settings.unmet_needs(self, spec)
        values = settings.flatten(self)
        for name, reason in self.agent.unused(spec).items():
            unused |= dict.fromkeys(settings.matching_keys(values, [name]), reason)
        if not self.env.exists:
            keys = settings.matching_keys(values, ["env", "evaluation", "report"])
            unused |= dict.fromkeys(keys.keys() - _KEPT_WITHOUT_ENV, "there is no environment")
        if self.env.is_jax:
            on_host = ["env.timeout", "schedule.overlap", *["env.workers"] * bool(self.env.workers)]
            unused |= dict.fromkeys(on_host, "a JAX environment runs on the devices")
        if self.env.is_jax and not spec.images:
            unused["report.live"] = "a JAX environment can show only the images that it observes"
        shown = "pixels" if spec.images else "state"
        if self.env.family == "factory" and self.env.observation != shown:
            unused["env.observation"] = f"a factory is taken as it comes, and this shows {shown}"
        return unused

    def require_effective(self, spec: Spec) -> None:
        """Refuses a key that was set by hand and would do nothing."""
        unused = self.unused(spec)
        for key in sorted(self._chosen & unused.keys()):
            raise UserError(f"{key} would do nothing: {unused[key]}")

    def to_json(self) -> dict[str, Json]:
        """The settings, nested, and the import path of the agent's config class."""
        nested: dict[str, Json] = {}
        for key, value in settings.flatten(self).items():
            *parents, name = key.split(".")
            section = nested
            for parent in parents:
                section = section.setdefault(parent, {})
            section[name] = value
        kind = type(self.agent)
        reference = f"{_stored_module(kind)}:{kind.__qualname__}"
        origin = {"defaults": self.revision, "for_accelerator": self.is_for_accelerator}
        return {"agent_class": reference, **origin, **nested}

    @classmethod
    def from_json(cls, content: Mapping[str, Json], known_agent: type | None = None) -> Self:
        """The inverse of `to_json`. A key that is newer than the file keeps the old behaviour."""
        kind = _agent_class(content["agent_class"], known_agent)
        arrangement = Arrangement(choice=bool(content.get("for_accelerator")))
        revision = migrations.revision_of(content)
        config = cls(kind(), revision=revision, arrangement=arrangement)
        stored = {}
        for key in settings.flatten(config):
            *parents, name = key.split(".")
            section = content
            for parent in parents:
                section = section.get(parent, {})
            if name in section:
                stored[key] = section[name]
            elif key in migrations.WHEN_ABSENT:
                stored[key] = migrations.WHEN_ABSENT[key]
        if "images" not in content.get("env", {}):
            stored |= migrations.guessed_images(content)
        return settings.override(config, stored)


def _stored_module(kind: type) -> str:
    """The module under which a class is stored. A shipped agent's may have become a package."""
    parts = kind.__module__.split(".")
    return ".".join(parts[:3] if parts[:2] == ["jaxwm", "agents"] else parts)


def names_class(reference: str, kind: type) -> bool:
    """Whether a stored `agent_class` is this class. A file's module may have other parents now."""
    module, _, name = reference.partition(":")
    return (module.split(".")[-1], name) == (_stored_module(kind).split(".")[-1], kind.__qualname__)


def _agent_class(reference: str, known: type | None) -> type:
    """The class that `reference` names."""
    module, _, name = reference.partition(":")
    if known and names_class(reference, known):
        return known
    try:
        kind = import_object(reference)
    except UserError as error:
        if module == "__main__" or "<locals>" in name:
            raise UserError(
                f"{name} was defined in a script, a notebook or a function. Move it to a module, "
                "and put MODULE:CLASS under 'agent_class' in the stored JSON file"
            ) from error
        raise UserError(f"{error}. Put the folder of the agent's module on PYTHONPATH") from error
    if not (isinstance(kind, type) and issubclass(kind, AgentConfig)):
        raise UserError(f"{reference} is not an AgentConfig")
    return kind
