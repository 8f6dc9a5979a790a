"""Rules that a config field declares in `Annotated`. One on a section holds for all its keys."""

import dataclasses
import enum
import fnmatch
import operator
import types
from collections.abc import Iterable, Iterator

from jaxwm import settings
from jaxwm.aliases import Settings


class Mark(enum.Enum):
    """A property of a key."""

    RESUMABLE = "It may change when a run is resumed, since what is stored stays true."
    PATH = "It names a file or a folder."


RESUMABLE, PATH = Mark


@dataclasses.dataclass(frozen=True)
class Needs:
    """The key takes effect only if another value is set, is `one_of` some, or is `none_of` some.

    `name` is a field or property of the same section, or starts with `spec.`, `agent.` or `run.`.
    A property needs a `reason`, which says what is the case when it does not hold.
    """

    name: str
    reason: str = ""
    one_of: tuple[object, ...] = ()
    none_of: tuple[object, ...] = ()

    def holds(self, value: object) -> bool:
        """Whether the key takes effect beside this value."""
        if self.one_of:
            return value in self.one_of
        return value not in self.none_of if self.none_of else bool(value)


FOR_IMAGES = Needs("spec.images", "there are no images")
FOR_VECTORS = Needs("spec.vectors", "there are no vectors")
FOR_COLLECTING = Needs("run.steps")
FOR_META_RL = Needs("agent.adapts", "this agent learns one task")


def unmet_needs(config: object, spec: object) -> dict[str, str]:
    """The keys of a whole config whose `Needs` do not hold in this environment, and why."""
    values = settings.flatten(config)
    scopes = types.SimpleNamespace(spec=spec, run=config, agent=vars(config)["agent"])
    unmet: dict[str, str] = {}
    for prefix, section, key, rule in _rules(config):
        if not isinstance(rule, Needs):
            continue
        is_local = rule.name.partition(".")[0] not in vars(scopes)
        value = operator.attrgetter(rule.name)(section if is_local else scopes)
        needed = prefix + rule.name if is_local else rule.name.removeprefix("run.")
        if not rule.holds(value):
            # The switch of a section can always be set.
            keys = matching(values, [key]).keys() - {needed}
            unmet |= dict.fromkeys(keys, rule.reason or f"{needed} is {str(value).lower()}")
    return unmet


def marked(config: object, mark: Mark) -> Settings:
    """The keys that have a mark, with their values."""
    keys = [key for _, _, key, rule in _rules(config) if rule is mark]
    return matching(settings.flatten(config), keys)


def matches(key: str, names: Iterable[str]) -> bool:
    """Whether one of `names` is the key, a section that holds it, or a pattern such as `env.*`."""
    return any(key.startswith(f"{name}.") or fnmatch.fnmatch(key, name) for name in names)


def matching(values: Settings, names: Iterable[str]) -> Settings:
    """The part of `values` whose keys match one of `names`."""
    return {key: value for key, value in values.items() if matches(key, names)}


def _rules(config: object) -> Iterator[tuple[str, object, str, object]]:
    """Each annotation of each field, after the field's prefix, its section and its dotted key."""
    for prefix, section in settings.sections(config):
        kind: type = type(section)
        for name, hint in settings.type_hints(kind).items():
            for rule in getattr(hint, "__metadata__", ()):
                yield prefix, section, prefix + name, rule
