"""Writes docs/keys.md from the config dataclasses and the presets.

Run it from the root of the clone: python -m docs.make_keys
"""

import importlib
import re
import textwrap
from pathlib import Path

from jaxwm import Config, settings
from jaxwm.agents.parts.train_state import OptimiserConfig
from jaxwm.aliases import Settings
from jaxwm.cli import commands
from jaxwm.runs.config_files import preset_names

COMMAND = "python -m docs.make_keys"
PAGE = Path(__file__).with_name("keys.md")

# The presets in the page's order, each with the earlier one whose keys it does not repeat.
# A preset that is missing here comes last, with all its keys.
BASES = {
    "planet": None,
    "tdmpc2": None,
    "dreamer": None,
    "plan2explore": "dreamer",
    "sac": None,
    "td3": "sac",
    "ddpg": "td3",
    "dqn": "sac",
    "ppo": "sac",
    "cql": "sac",
    "iql": "sac",
    "bc": "ppo",
    "gail": "ppo",
    "dac": "td3",
    "core": "sac",
    "recon": "core",
    "rsac": "core",
    "pixel_sac": "core",
    "rad": "pixel_sac",
    "curl": "rad",
    "mbpo": "sac",
    "ptgood": "mbpo",
    "offline_meta": "sac",
    "sysid": None,
    "lewm": None,
}

INTRODUCTION = f"""\
<!-- Do not edit. Change the comment above a field, and run: {COMMAND} -->

# Keys

Set any of these with `--config.KEY=VALUE`, as [Configuration](configuration.md) describes. The keys
that all agents share come first, and then each preset's, with its defaults when no variant is
named. A variant or another task changes many of them, so run `jaxwm config PRESET[:VARIANT]` to see
the values that a run would use.

A key marked ↻ [may change when a run resumes](runs.md#what-may-change-on-resume)."""

OPTIMISERS = """\
Every optimiser but Dreamer's is Adam. All have these keys, as in `agent.critic.optimiser.clip`.
Their periods count the agent's updates, whether or not the optimiser steps in each. An optimiser's
row in the tables below gives only the defaults that differ from these."""


def page() -> str:
    """The text of docs/keys.md."""
    presets = {name: _preset(name) for name in [*BASES, *preset_names()]}
    plain = Config(presets["planet"].agent)
    common = {k: x for k, x in settings.flatten(plain).items() if not k.startswith("agent.")}
    parts = [INTRODUCTION]
    for section in dict.fromkeys(map(_section, common)):
        rows = {key: value for key, value in common.items() if _section(key) == section}
        parts += [f"## `{section}`" if section else "## The run", _table(plain, rows)]
    optimiser = OptimiserConfig()
    parts += ["## Optimisers", OPTIMISERS, _table(optimiser, settings.flatten(optimiser), "….")]
    for name, config in presets.items():
        base = BASES.get(name)
        parts.append(f"## `{name}`")
        if base:
            parts += _beside_base(config, base, presets[base])
        else:
            values = _values(config)
            own = {key: value for key, value in values.items() if key not in common}
            parts += [_other_defaults(values, common), _table(config, own)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _preset(name: str) -> Config:
    return importlib.import_module(f"jaxwm.configs.{name}").get_config()


def _section(key: str) -> str:
    return key.rpartition(".")[0]


def _values(config: Config) -> Settings:
    """The defaults by key, in which each optimiser is one entry, under `<its section>.*`."""
    sections = dict(settings.sections(config))
    values: Settings = {}
    for key, value in settings.flatten(config).items():
        prefix = f"{_section(key)}."
        if isinstance(sections.get(prefix), OptimiserConfig):
            values[f"{prefix}*"] = sections[prefix]
        else:
            values[key] = value
    return values


def _beside_base(config: Config, name: str, base: Config) -> list[str]:
    """The paragraphs and the table that say how a preset differs from an earlier one."""
    values = _values(config)
    inherited = _values(base)
    meanings = commands.key_meanings(config)
    inherited_meanings = commands.key_meanings(base)
    own = {
        key: value
        for key, value in values.items()
        if key not in inherited or meanings.get(key) != inherited_meanings.get(key)
    }
    sentence = f"It has the keys of [`{name}`](#{name})"
    lacking = dict.fromkeys(_widest_absent(key, values) for key in inherited if key not in values)
    if lacking:
        sentence += ", except " + ", ".join(f"`{key}`" for key in lacking)
    shared = {key: value for key, value in inherited.items() if key not in own}
    return [_wrap(f"{sentence}."), _other_defaults(values, shared), _table(config, own)]


def _widest_absent(key: str, values: Settings) -> str:
    """The widest section around `key` of which `values` has nothing, or else the key."""
    names = key.split(".")
    for end in range(1, len(names)):
        section = ".".join(names[:end])
        if not settings.matching_keys(values, [section]):
            return f"{section}.*"
    return key


def _other_defaults(values: Settings, earlier: Settings) -> str:
    """A paragraph with the values that differ from the `earlier` ones."""
    changes = _changes(values, earlier)
    return _wrap(f"Its defaults differ in {', '.join(changes)}.") if changes else ""


def _changes(values: Settings, earlier: Settings, prefix: str = "") -> list[str]:
    changes = []
    for key, value in values.items():
        if earlier.get(key, value) == value:
            continue
        if isinstance(value, OptimiserConfig):
            before = settings.flatten(earlier[key])
            changes += _changes(settings.flatten(value), before, key.removesuffix("*"))
        else:
            changes.append(f"`{prefix}{key}={_spell(value)}`")
    return changes


def _table(config: object, values: Settings, prefix: str = "") -> str:
    """A Markdown table with a row for each of `values`."""
    meanings = commands.key_meanings(config)
    resumable = settings.marked_keys(config, settings.RESUMABLE)
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, value in values.items():
        meaning = meanings[key.removesuffix(".*")].replace("|", r"\|")
        # Outside backticks, Markdown would take <task> for a tag.
        meaning = re.sub(r"(`[^`]*`)|<", lambda match: match[1] or r"\<", meaning)
        if isinstance(value, OptimiserConfig):
            usual = settings.flatten(OptimiserConfig())
            default = ", ".join(_changes(settings.flatten(value), usual)) or "The usual"
            meaning += " It has the keys of every [optimiser](#optimisers)."
        else:
            default = _spell(value)
        if key in resumable:
            meaning += " ↻"
        lines.append(f"| `{prefix}{key}` | {default} | {meaning.strip()} |")
    return "\n".join(lines) if values else ""


def _spell(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else commands.spell_value(value)


def _wrap(text: str) -> str:
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
