"""How a run begins: anew, from its own checkpoints, or from another run's weights."""

import collections
import logging
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from jaxwm import files, redaction, settings
from jaxwm.agents.base import AgentConfig
from jaxwm.aliases import Array, PyTree, Settings
from jaxwm.data.formats import native
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError, unknown
from jaxwm.nn.normalisers import Scales
from jaxwm.parallel.devices import Devices
from jaxwm.reporting import metrics, page
from jaxwm.runs import provenance, run_folder, weights
from jaxwm.runs.checkpoints import Checkpoints
from jaxwm.runs.config import Config
from jaxwm.runs.run_folder import BEHAVIOUR, CONFIG_FILE, DATASET, Description, read_description
from jaxwm.runs.weights import (
    EXPORT_DESCRIPTION,
    TASKS_FILE,
    Weights,
    description_path,
    read_weights,
)

log = logging.getLogger(__name__)

# A run would replace these, or be mistaken for what they belong to.
_FILES_AT_RISK = (metrics.FILE_NAME, page.FILE_NAME, TASKS_FILE, EXPORT_DESCRIPTION, native.HEADER)
# In a user's own agent, these names have been free since the first release, without a mark.
_FREE_NAMES = (
    "*.convolution", "*optimiser.learning_rate", "*optimiser.decay*", "*optimiser.final_fraction",
    "*optimiser.clip",
)  # fmt: skip


def settle(
    folder: Path, config: Config, devices: Devices | None = None
) -> tuple[Config, Spec | None]:
    """The settings with which to train in `folder`, and the spec of the run that it holds.

    A new run follows the `devices`, or else a CPU. A stored one keeps what it began with.
    Refuses a folder that holds anything but an earlier part of this run. Writes nothing.
    """
    if not (folder / CONFIG_FILE).exists():
        _require_unused(folder)
        return _for_new_run(config, devices), None
    stored = read_description(folder / CONFIG_FILE, type(config.agent))
    has_checkpoint = bool(Checkpoints(folder).all())
    if not has_checkpoint:
        if _has_saved(folder, stored.config):
            raise UserError(
                f"{folder} has results but its checkpoints are gone; delete it to start again, or "
                "choose another --workdir"
            )
        if not any((folder / name).exists() for name in (DATASET, BEHAVIOUR)):
            return _for_new_run(config, devices), None
        config = under_defaults_of_sources(config)
    has_same_keys = settings.flatten(stored.config).keys() == settings.flatten(config).keys()
    if not has_same_keys or type(stored.config.agent).__name__ != type(config.agent).__name__:
        raise UserError(f"{folder} holds a run of another agent; choose another --workdir")
    config = config.arranged(stored.config.is_for_accelerator).checked()
    config = _with_physics(config, stored.config.env.options.get("impl"))
    # The run has taken these from its environment, its data and the sources of its warm start.
    taken = SCALING_KEYS if config.warm_start.sources() else ()
    own = ["env.episode_steps", "env.has_images", "env.images", *config.agent.data_keys]
    config = config.with_values_of(stored.config, [*own, *taken])
    config = config.continuing(stored.config, stored.spec)
    # Before its first checkpoint, only the data that a run has collected ties it down.
    prefixes = ("",) if has_checkpoint else ("env.", "dataset.", "seed")
    if changes := _changes(stored, config, prefixes):
        raise UserError(f"cannot resume {folder}: {'; '.join(changes)}. Choose another --workdir")
    edited = provenance.edited_environment(stored.content, config)
    if edited and not config.env.allow_edits:
        raise UserError(
            f"cannot resume {folder}: the environment's code has changed, in {', '.join(edited)}, "
            "and the run's data and scores are of the old one. Choose another --workdir. If the "
            "edit leaves the task as it was, pass --config.env.allow_edits=true once"
        )
    return config, stored.spec


def free_keys(config: Config) -> set[str]:
    """The keys that may change when a run is resumed."""
    by_name = settings.matching_keys(settings.flatten(config.agent), _FREE_NAMES)
    return {*settings.marked_keys(config, settings.RESUMABLE), *(f"agent.{key}" for key in by_name)}


def _for_new_run(config: Config, devices: Devices | None) -> Config:
    config = config.arranged(bool(devices and not devices.is_cpu)).checked()
    # Warp's calls cannot be divided among devices, its contacts are sized for one run, and its
    # results do not repeat bit for bit.
    if devices and devices.is_cuda and devices.count == devices.runs == 1:
        config = _with_physics(config, None if config.deterministic else "warp")
    return under_defaults_of_sources(config)


def _with_physics(config: Config, back_end: str | None) -> Config:
    """`config` with this back end for a Playground task, unless it names one."""
    if not back_end or config.env.family != "playground" or "impl" in config.env.options:
        return config
    return config.preset({"env.options": config.env.options | {"impl": back_end}})


def _require_unused(folder: Path) -> None:
    """Refuses a folder that holds more than harmless loose files, such as a scheduler's log."""
    if folder.is_file():
        raise UserError(f"{folder} is a file; choose another --workdir")
    for path in files.children(folder):
        if path.name in _FILES_AT_RISK or (path.is_dir() and path.name != "lost+found"):
            raise UserError(
                f"{folder} holds something else, such as {path.name}; choose another --workdir"
            )


def _changes(stored: Description, config: Config, prefixes: tuple[str, ...]) -> list[str]:
    """The forbidden changes to keys with these prefixes. A path to the same place is no change."""
    # A credential may be renewed, and is never printed.
    old, new = (redaction.redacted(settings.flatten(x)) for x in (stored.config, config))
    old_places = stored.content.get("places") or stored.config.places()
    same_places = {key for key, place in config.places().items() if old_places.get(key) == place}
    may_differ = same_places | free_keys(config)
    fixed = [key for key in new if key.startswith(prefixes) and key not in may_differ]
    changed = [key for key in fixed if old[key] != new[key]]
    return [f"{key} was {old[key]!r} and is now {new[key]!r}" for key in changed]


def _has_saved(folder: Path, config: Config) -> bool:
    """Whether the metrics go on beyond the step at which the first save fell due."""
    rows = metrics.each_row(folder) if (folder / metrics.FILE_NAME).exists() else ()
    first_due = min(config.checkpoint_every, config.eval_every)
    steps = {row["env_steps" if config.steps else "updates"] for row in rows}
    return len({step for step in steps if step >= first_due}) > 1


# Starts a new run from the weights of another, which may be of another agent.

SCALING_KEYS = "scaling.observations", "scaling.rewards"
_SCALES = "scales/"
_REWARD_SCALE = "scales/reward/"
# The components whose outputs are rewards or values.
_IN_REWARD_UNITS = frozenset(("reward", "critic", "q", "value", "model"))
# Two sources may scale a reading differently by this share of its spread.
_SCALE_TOLERANCE = 0.25


def warm_start(state: PyTree, config: Config, spec: Spec) -> tuple[PyTree, list[str]]:
    """`state` with what the `warm_start` section asks for, and the components that came whole."""
    loaded = set[str]()
    earlier: tuple[Weights, Scales] | None = None
    for path, components in config.warm_start.sources():
        source = read_weights(path, trust=config.warm_start.trust)
        state, names = _take(state, source, components, config, spec)
        if earlier:
            _require_alike(*earlier, source, state.scales)
        if config.scaling.observations:
            earlier = source, state.scales
        loaded = (loaded | names) - (names & set(source.untrained))
    return state, sorted(loaded)


def under_defaults_of_sources(config: Config) -> Config:
    """`config`, with the defaults that gave weights of an earlier release their meaning."""
    for path in dict(config.warm_start.sources()):
        described = description_path(files.as_path(path))
        stored, spec, *_ = run_folder.read_description(described, None, config.warm_start.trust)
        keys = {key for group in stored.agent.weight_settings(spec).values() for key in group}
        if stored.env.name == config.env.name:
            keys |= {"env.camera", "env.action_mask", "env.privileged_state"}
        scaling = SCALING_KEYS if stored.agent.learns_from_rewards else SCALING_KEYS[:1]
        config = config.with_values_of(stored, scaling)
        config = config.under_defaults_of(stored, spec, keys)
    return config


def _take(
    state: PyTree, source: Weights, components: tuple[str, ...], config: Config, spec: Spec
) -> tuple[PyTree, set[str]]:
    ours = weights.named_arrays(state)
    # A slow copy that the source lacks starts equal to the network that it follows.
    arrays = {name.replace("params/", "targets/", 1): x for name, x in source.arrays.items()}
    arrays |= source.arrays
    parts = {name: _components(name) for name in _weights(ours, config.agent)}
    offered = {part for name in parts.keys() & arrays.keys() for part in parts[name]}
    if source.config.scaling.observations:
        offered.add("normalisers")
    for component in components:
        if component not in offered:
            raise unknown(f"component of {source.path}", component, offered)
    taken = {
        name: arrays[name]
        for name in parts.keys() & arrays.keys()
        if not components or set(parts[name]) & set(components)
    }
    if not taken:
        raise UserError(f"{source.path} shares no weights with this agent")
    touched = {parts[name][-1] for name in taken}
    _require_same_settings(source, config, spec, touched)
    # Weights learned on standardised inputs are wrong without their statistics.
    if not components:
        spec.require_same(source.spec, f"{source.path}, taken whole,")
        if extra := [x for x in _weights(source.arrays, source.config.agent) if x not in ours]:
            raise UserError(
                f"this agent has no place for {extra[0]!r} of {source.path}; match its config, "
                "or choose warm_start.components"
            )
    else:
        shared = (name for name in parts if _scales_inputs(name, source))
        taken |= {x: arrays[x] for x in shared if arrays[x].shape == ours[x].shape}
    scales = _scales_for(touched, source, ours, config)
    arrays = ours | taken | scales
    state = weights.fill_arrays(state, weights.array_names(state), arrays, source.path)
    _describe_warm_start(source, {name: "/".join(part) for name, part in parts.items()}, taken)
    return state, touched - {parts[name][-1] for name in parts.keys() - taken.keys()}


def _components(name: str) -> list[str]:
    """The two names that choose an array: "params" and "model" for `params/model.endings/bias`."""
    return [part.partition(".")[0] for part in name.split("/")[:2]]


def _scales_for(
    taken: set[str], source: Weights, ours: dict[str, Array], config: Config
) -> dict[str, Array]:
    """The source's scales that the `taken` components were trained under, whatever those are."""
    keys = ["observations"] if source.spec.vectors else []
    reads_rewards = config.agent.adapts or not taken.isdisjoint(_IN_REWARD_UNITS)
    if reads_rewards and config.agent.learns_from_rewards:
        keys.append("rewards")
    for key in keys:
        theirs, own = (bool(getattr(x.scaling, key)) for x in (source.config, config))
        if theirs != own:
            raise UserError(
                f"the weights of {source.path} would act differently: scaling.{key} is {theirs} "
                f"there and {own} here"
            )
    names = [x for x in ours.keys() & source.arrays.keys() if x.startswith(_SCALES)]
    # Another task may have other readings under the same key.
    misfits = tuple(
        x.removesuffix("origin")
        for x in names
        if x.endswith("/origin") and ours[x].shape != source.arrays[x].shape
    )
    left = misfits if "rewards" in keys else (*misfits, _REWARD_SCALE)
    return {name: source.arrays[name] for name in names if not name.startswith(left)}


def _require_alike(first: Weights, old: Scales, second: Weights, new: Scales) -> None:
    """Refuses two sources whose weights would each misread the other's scaled observations."""
    for key, scale in old.vectors.items():
        usual = np.array([[-1.0], [1.0]]) * (scale.unit > 0)
        if np.abs(new.vectors[key].apply(scale.restore(usual)) - usual).max() > _SCALE_TOLERANCE:
            raise UserError(
                f"{first.path} and {second.path} scale the observation {key!r} differently, so "
                "their weights do not fit together; train both on the same data, or both with "
                "scaling.observations=false"
            )


def _scales_inputs(name: str, source: Weights) -> bool:
    """Whether it is of a normaliser of observations, and not one that belongs to a network."""
    group, _, rest = name.partition("/")
    owner = f"params/{rest.partition('/')[0]}/"
    is_shared = not any(other.startswith(owner) for other in source.arrays)
    return group == "normalisers" and name in source.arrays and is_shared


def _weights(names: Iterable[str], agent: AgentConfig) -> list[str]:
    """The names that a warm start chooses among. The scales come with whatever it takes."""
    return [x for x in names if agent.is_weight(x.partition("/")[0]) and not x.startswith(_SCALES)]


def _require_same_settings(source: Weights, config: Config, spec: Spec, taken: set[str]) -> None:
    def of(agent: AgentConfig, spec: Spec) -> Settings:
        groups = (x for name, x in agent.weight_settings(spec).items() if name in taken)
        return {key: value for group in groups for key, value in group.items()}

    theirs = of(source.config.agent, source.spec)
    ours = of(config.agent, spec)
    if differences := [
        f"{key} is {theirs[key]} there and {value} here"
        for key, value in ours.items()
        if theirs.get(key, value) != value
    ]:
        raise UserError(
            f"the weights of {source.path} would act differently: {'; '.join(differences)}"
        )


def _describe_warm_start(source: Weights, groups: dict[str, str], taken: dict[str, Array]) -> None:
    sizes = collections.Counter[str]()
    for name, array in sorted(taken.items()):
        sizes[groups[name]] += array.size
    fresh = {
        name if group in sizes else group for name, group in groups.items() if name not in taken
    }
    log.info(
        "Warm start from %s at step %d. Loaded: %s. Fresh: %s.",
        source.path,
        source.step,
        ", ".join(f"{name} ({size:,} values)" for name, size in sizes.items()),
        ", ".join([*sorted(fresh), "the optimiser"]),
    )
