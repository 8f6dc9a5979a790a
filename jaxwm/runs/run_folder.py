"""A run folder's name, and its `config.json`."""

import dataclasses
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from jaxwm import files, folders, redaction
from jaxwm.aliases import Json
from jaxwm.envs.spec import Spec
from jaxwm.errors import UserError
from jaxwm.runs import provenance, trust
from jaxwm.runs.checkpoints import Checkpoints
from jaxwm.runs.config import Config, names_class

CONFIG_FILE = "config.json"
# The dataset that a run collected for itself, and the run whose policy collected it.
DATASET = "dataset"
BEHAVIOUR = "behaviour"

_UNSAFE = re.compile(r"[^\w.-]+")
_MAX_NAME_BYTES = 255


class Description(NamedTuple):
    """A `config.json` or a `policy.json`."""

    config: Config
    spec: Spec
    content: Mapping[str, Json]
    is_trusted: bool  # This user made it, or has said that they trust it.


def default_folder(config: Config, parent: Path | None = None) -> Path:
    """`runs/<config>-<variant>-<env>-seed<seed>`: the same command finds the same folder.

    A name that a folder cannot spell gets a hash, so that it shares that folder with no other.
    """
    identity = config.name, config.env.name
    spelt = _UNSAFE.sub("-", f"{config.name or 'run'}-{config.env.name}")
    digest = hashlib.sha256(ascii(identity).encode()).hexdigest()[:8]
    start = spelt.encode()[: _MAX_NAME_BYTES - 50].decode(errors="ignore")
    parent = parent or Path("runs")
    plain = parent / f"{spelt}-seed{config.seed}"
    tagged = parent / f"{start}-{digest}-seed{config.seed}"
    if len(plain.name.encode()) > _MAX_NAME_BYTES or tagged.exists():
        return tagged
    if (plain / CONFIG_FILE).exists():
        stored = files.read_json(plain / CONFIG_FILE)
        is_ours = (stored.get("name"), stored.get("env", {}).get("name")) == identity
        return plain if is_ours else tagged
    return tagged if _UNSAFE.search(config.name) else plain


def describe_run(folder: Path, config: Config, spec: Spec) -> None:
    """Writes the `config.json` of a run that is about to start or go on, and copies its code."""
    path = folder / CONFIG_FILE
    saved = Checkpoints(folder).all()
    stored = files.read_json(path) if saved else {}
    origin = provenance.record(config, stored, saved[0].step if saved else 0)
    content = described(config, spec, places=config.places(), **origin)
    # Evaluating needs any credentials again, so this one file keeps them.
    is_private = any(redaction.secrets_in(config.to_json()))
    files.write_json(path, signed(content), is_private)
    provenance.keep_code(folder, config)


def described(config: Config, spec: Spec, **details: object) -> dict[str, Json]:
    """All that is needed to build the agent again."""
    return {**config.to_json(), "spec": dataclasses.asdict(spec), **details}


def signed(content: dict[str, Json]) -> dict[str, Json]:
    """A description, marked as this user's."""
    return content | {trust.SIGNATURE: trust.signature(content)}


def read_description(
    path: Path, known_agent: type | None = None, is_trusted: bool = False
) -> Description:
    """The inverse of `described`. A `known_agent` of the stored name spares an import."""
    content = files.read_json(path)
    is_trusted = is_trusted or trust.is_own(path, content)
    try:
        is_known = known_agent and names_class(content["agent_class"], known_agent)
        if not (is_trusted or is_known):
            trust.refuse(path.parent, trust.agent_code(content))
        config = Config.from_json(content, known_agent)
        return Description(config, Spec.from_json(content["spec"]), content, is_trusted)
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is incomplete: {error}") from error


def require_reachable(folder: Path) -> None:
    """Turns a bucket's many errors, of names and of credentials, into one."""
    try:
        (folder / CONFIG_FILE).exists()
    except Exception as error:
        raise UserError(f"cannot reach {folder}: {error}") from error


def require_shared(folder: Path) -> None:
    """Checks that this host sees what the leader has just written."""
    # Listing the folder makes a network file system look again.
    if folder / CONFIG_FILE not in folders.children(folder):
        raise UserError(f"{folder} is not shared by all hosts; use a gs:// bucket or a shared disk")
