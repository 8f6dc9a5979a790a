"""Decides whether a command may train in a folder, and under which settings."""

import logging
from pathlib import Path

from jaxwm import folders, key_rules, redaction, settings
from jaxwm.data.formats import native
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.parallel.devices import Devices
from jaxwm.reporting import metrics, page
from jaxwm.runs import provenance, warm_start
from jaxwm.runs.checkpoints import Checkpoints
from jaxwm.runs.config import Config
from jaxwm.runs.run_folder import BEHAVIOUR, CONFIG_FILE, DATASET, Description, read_description
from jaxwm.runs.weights import EXPORT_DESCRIPTION, TASKS_FILE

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
        config = warm_start.under_defaults_of_sources(config)
    has_same_keys = settings.flatten(stored.config).keys() == settings.flatten(config).keys()
    if not has_same_keys or type(stored.config.agent).__name__ != type(config.agent).__name__:
        raise UserError(f"{folder} holds a run of another agent; choose another --workdir")
    config = config.arranged(stored.config.is_for_accelerator).checked()
    config = _with_physics(config, stored.config.env.options.get("impl"))
    # The run has taken these from its environment, and from the sources of its warm start.
    taken = warm_start.SCALING_KEYS if config.warm_start.sources() else ()
    config = config.with_values_of(stored.config, ["env.episode_steps", "env.images", *taken])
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
    by_name = key_rules.matching(settings.flatten(config.agent), _FREE_NAMES)
    return {*key_rules.marked(config, key_rules.RESUMABLE), *(f"agent.{key}" for key in by_name)}


def _for_new_run(config: Config, devices: Devices | None) -> Config:
    config = config.arranged(bool(devices and not devices.is_cpu)).checked()
    # Warp's calls cannot be divided among devices, its contacts are sized for one run, and its
    # results do not repeat bit for bit.
    if devices and devices.is_cuda and devices.count == devices.runs == 1:
        config = _with_physics(config, None if config.deterministic else "warp")
    return warm_start.under_defaults_of_sources(config)


def _with_physics(config: Config, back_end: str | None) -> Config:
    """`config` with this back end for a Playground task, unless it names one."""
    if not back_end or config.env.family != "playground" or "impl" in config.env.options:
        return config
    return config.preset({"env.options": config.env.options | {"impl": back_end}})


def _require_unused(folder: Path) -> None:
    """Refuses a folder that holds more than harmless loose files, such as a scheduler's log."""
    if folder.is_file():
        raise UserError(f"{folder} is a file; choose another --workdir")
    for path in folders.children(folder):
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
