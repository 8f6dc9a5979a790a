"""The defaults that have changed between releases. A run keeps those that it began with.

`config.json` has the `defaults` revision of its run. When a release changes a default, of a
dataclass or of a preset, raise `REVISION` and list the key under the new number.
"""

from collections.abc import Mapping

from jaxwm.aliases import Json

REVISION = 2

# By revision, the keys whose defaults it changed.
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
}

# New keys whose default is not what jaxwm did before it had them, with the values that are.
WHEN_ABSENT = {
    "agent.inputs.padding": 0,
    "agent.inputs.keep_edges": False,
    "agent.encoder.keep_edges": False,
    "agent.model.coder.keep_edges": False,
    "agent.model.standardise_targets": False,
}


def revision_of(description: Mapping[str, Json]) -> int:
    """The revision of the defaults in a `config.json` or a `policy.json`."""
    return description.get("defaults", 1)


def has_changed(key: str, since: int) -> bool:
    """Whether the key's default has changed after revision `since`."""
    return any(key in keys for revision, keys in _CHANGED.items() if revision > since)
