"""The defaults that have changed between releases. A run keeps those that it began with.

`config.json` has the `defaults` revision of its run. When a release changes a default, of a
dataclass or of a preset, raise `REVISION` and list the key under the new number.
"""

from collections.abc import Mapping

from jaxwm.aliases import Json, Settings
from jaxwm.settings import key_matches

REVISION = 4

# By revision, the keys, sections or patterns whose defaults it changed: for all agents, or for
# one config class.
_CHANGED = {
    2: (
        "env.camera",
        "agent.inputs.crop",
        "agent.inputs.padding",
        "agent.view.crop",
        "agent.view.padding",
        "agent.inputs.keep_edges",
        "agent.encoder.keep_edges",
        "agent.model.coder.keep_edges",
        "agent.model.standardise_targets",
    ),
    3: (
        "scaling.observations",
        "scaling.rewards",
        "report.diagnose",
        "env.action_mask",
        "env.privileged_state",
        "agent.saturation_penalty",
        "agent.noise.exploration",
        "agent.model.variance_power",
        "agent.samples_tasks",
        "agent.relabel.share",
        "agent.relabel.least_change",
        "DreamerConfig:agent.model.normalise",
        "PPOConfig:agent.inputs.normalise",
        "PlanetConfig:agent.optimiser.decay_updates",
        "IQLConfig:agent.actor.optimiser.decay_updates",
        "dataset.strict",
        "env.stateful_wrappers",
        "env.observation",
        "env.action_repeat",
        "env.image_size",
        "replay.capacity",
        "agent.inputs.crop",
        "agent.inputs.padding",
        "agent.view.crop",
        "agent.view.padding",
        "*.keep_edges",
        # These followed the name of a user's module.
        "PlanetConfig:agent.model.image_side",
        "PlanetConfig:agent.loss.blurred_side",
        "OfflineMetaConfig:agent",
        "OfflineMetaConfig:dataset.*tasks",
        "OfflineMetaConfig:dataset.behaviour",
        "OfflineMetaConfig:updates",
        "PTGOODConfig:steps",
        "PTGOODConfig:eval_every",
        "PTGOODConfig:schedule.random_steps",
        "PTGOODConfig:schedule.every",
        "PTGOODConfig:agent.model.refit_period",
        "PTGOODConfig:agent.imagination.period",
    ),
    4: (
        "replay.hindsight",
        "TDMPC2Config:agent",
        "TDMPC2Config:schedule.every",
        "PlanetConfig:agent",
        "PlanetConfig:schedule.batch_size",
        "PlanetConfig:schedule.batch_length",
    ),
}

# New keys whose default is not what jaxwm did before it had them, with the values that are.
WHEN_ABSENT = {
    "agent.inputs.padding": 0,
    "agent.inputs.keep_edges": False,
    "agent.encoder.keep_edges": False,
    "agent.model.coder.keep_edges": False,
    "agent.model.standardise_targets": False,
    "scaling.observations": False,
    "scaling.rewards": False,
    "report.diagnose": False,
    "env.action_mask": False,
    "env.privileged_state": False,
    "env.episode_steps": 0,
    "env.has_images": False,
    "env.stateful_wrappers": True,
    "dataset.strict": False,
    "agent.samples_tasks": False,
    "agent.relabel.share": 0.0,
    "agent.relabel.least_change": None,
    "replay.hindsight": 0.0,
}


def revision_of(description: Mapping[str, Json]) -> int:
    """The revision of the defaults in a `config.json` or a `policy.json`."""
    return description.get("defaults", 1)


def has_changed(key: str, agent: type, since: int) -> bool:
    """Whether the key's default, for this class of agent config, has changed after `since`."""
    names = {key, *(f"{kind.__name__}:{key}" for kind in agent.__mro__)}
    later = [keys for revision, keys in _CHANGED.items() if revision > since]
    return any(key_matches(name, keys) for name in names for keys in later)


def guessed_images(description: Mapping[str, Json]) -> Settings:
    """`env.images` for a run from before that key: the entries that it took for images."""
    env, entries = description["env"], description.get("spec", {}).get("entries", ())
    images = [entry["key"] for entry in entries if entry["kind"] == "image"]
    is_rendered = "/" in env["name"] and env["observation"] == "pixels"
    return {"env.images": images} if images and not is_rendered else {}
