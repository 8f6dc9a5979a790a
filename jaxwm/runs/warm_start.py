"""Starts a new run from the weights of another, which may be of another agent."""

import collections
import logging
from collections.abc import Iterable

import numpy as np

from jaxwm import files
from jaxwm.agents.base import AgentConfig
from jaxwm.aliases import Array, PyTree, Settings
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError, unknown
from jaxwm.maths.scales import Scales
from jaxwm.runs import named_arrays, run_folder
from jaxwm.runs.config import Config
from jaxwm.runs.weights import Weights, description_path, read_weights

log = logging.getLogger(__name__)

SCALING_KEYS = "scaling.observations", "scaling.rewards"
_SCALES = "scales/"
_REWARD_SCALE = "scales/reward/"
# The components whose outputs are rewards or values.
_IN_REWARD_UNITS = frozenset(("reward", "critic", "q", "value", "model"))
# Two sources may scale a reading differently by this share of its spread.
_SCALE_TOLERANCE = 0.25


def load(state: PyTree, config: Config, spec: Spec) -> tuple[PyTree, list[str]]:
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
    ours = named_arrays.flatten(state)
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
    state = named_arrays.fill(state, named_arrays.names(state), arrays, source.path)
    _describe(source, {name: "/".join(part) for name, part in parts.items()}, taken)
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


def _describe(source: Weights, groups: dict[str, str], taken: dict[str, Array]) -> None:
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
