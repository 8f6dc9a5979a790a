"""A run folder's name, its description, whose it is, and the lock that keeps it to one writer."""

import contextlib
import dataclasses
import errno
import fcntl
import hashlib
import hmac
import importlib.util
import json
import os
import re
import secrets
import socket
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from jaxwm import files, redaction
from jaxwm.aliases import Json
from jaxwm.envs.config import DOT, EnvConfig
from jaxwm.envs.spec import Spec
from jaxwm.errors import RunError, UserError
from jaxwm.runs import provenance, status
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
    task = config.env.name if config.env.exists else Path(config.dataset.path or "").stem
    spelt = _UNSAFE.sub("-", f"{config.name or 'run'}-{task}")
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
    return content | {SIGNATURE: signature(content)}


def read_description(
    path: Path, known_agent: type | None = None, is_trusted: bool = False
) -> Description:
    """The inverse of `described`. A `known_agent` of the stored name spares an import."""
    content = files.read_json(path)
    is_trusted = is_trusted or is_own(path, content)
    try:
        is_known = known_agent and names_class(content["agent_class"], known_agent)
        if not (is_trusted or is_known):
            refuse_untrusted(path.parent, named_agent_code(content))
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
    if folder / CONFIG_FILE not in files.children(folder):
        raise UserError(f"{folder} is not shared by all hosts; use a gs:// bucket or a shared disk")


# Decides whether the code that a stored run or export names may be imported and called.
#
# jaxwm signs what it writes with a key that only this user can read. Whatever lacks that signature
# may come from anybody, and so gets nothing beyond jaxwm's own code until the user trusts it.

SIGNATURE = "made_by"
# The section of a controller's export. It has the hash of the compiled cost.
CONTROLLER = "controller"
_IMPORT_PATH = re.compile(r"[^\s:/]+:[^\s:/]+")
_EXAMPLES = Path(__file__).parents[2] / "examples"
# Between a status file's own time and the moment at which the file system got it.
_WRITING_SECONDS = 2


def signature(description: Mapping[str, Json]) -> str | None:
    """This user's signature of all that can name code. None if there is nowhere to keep a key."""
    named = [description.get(section) for section in ("agent_class", "agent", "env", "dataset")]
    named += [description[CONTROLLER]] if CONTROLLER in description else []
    text = json.dumps(named, sort_keys=True)
    with contextlib.suppress(OSError):
        return hmac.new(_signing_key(), text.encode(), "sha256").hexdigest()
    return None


def is_own(path: Path, description: Mapping[str, Json]) -> bool:
    """Whether this user made the `config.json` or `policy.json` at `path`."""
    if signed := description.get(SIGNATURE):
        return signed == signature(description)
    return _was_trained_here(path)


def named_agent_code(description: Mapping[str, Json]) -> list[str]:
    """What building the agent would import or call, beyond jaxwm and the classes already loaded."""
    reference = description["agent_class"]
    module = reference.partition(":")[0]
    named = [] if module in sys.modules or _is_shipped(module) else [reference]
    return named + [x for x in _texts(description.get("agent")) if _IMPORT_PATH.fullmatch(x)]


def named_env_code(env: EnvConfig, chosen: Mapping[str, object]) -> list[str]:
    """What building an environment would import, call or open, beyond the user's `chosen` keys."""
    is_own_name = "env.name" in chosen or env.name == DOT
    named = [env.name] if ":" in env.name and not is_own_name else []
    for key, value in {} if "env.options" in chosen else env.options.items():
        # Anything but a word may be a path or a module, which the environment would load.
        is_plain = all(re.fullmatch(r"[\w-]*", text) for text in _texts(value))
        if not (is_plain or f"env.options.{key}" in chosen):
            named.append(f"env.options.{key}={redaction.redacted(value, key)}")
    return named


def refuse_untrusted(source: Path, named: list[str]) -> None:
    """Raises `UserError` if a stranger's folder names anything."""
    if named:
        raise UserError(
            f"{source} names {', '.join(map(ascii, named))}, which could run any code, and it "
            "lacks your signature. If you trust it, pass --trust, or trust=True in Python. "
            "`jaxwm export --trust` makes a copy that counts as your own"
        )


def _signing_key() -> bytes:
    path = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "jaxwm/key")
    if not path.exists():
        # A sweep's first runs all get here at once. A link is made whole, and only by one of them.
        offer = path.with_name(f"key-{secrets.token_hex(8)}")
        files.write_bytes(offer, secrets.token_hex(32).encode(), is_private=True)
        with contextlib.suppress(FileExistsError), contextlib.ExitStack() as stack:
            stack.callback(offer.unlink)
            path.hardlink_to(offer)
    return path.read_bytes()


def _was_trained_here(path: Path) -> bool:
    """For a run with no signature: whether its status was written here, after its description.

    A file's change time cannot be set, so one that was copied or unpacked fails this.
    """
    with contextlib.suppress(UserError, OSError, LookupError, TypeError):
        beat = path.with_name(status.FILE_NAME)
        if files.is_local(path) and path.stat().st_uid == os.getuid():
            said, changed = files.read_json(beat), beat.stat().st_ctime
            is_in_time = abs(changed - said["time"]) < _WRITING_SECONDS
            is_here = said["process"][0] == socket.gethostname()
            return is_here and is_in_time and path.stat().st_ctime <= changed
    return False


def _is_shipped(module: str) -> bool:
    if module.startswith("examples."):
        found = importlib.util.find_spec("examples")
        places = found and found.submodule_search_locations
        return {Path(x).resolve() for x in places or ()} == {_EXAMPLES.resolve()}
    return module.startswith("jaxwm.agents.")


def _texts(value: Json) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(inner)


# Keeps a run folder to one writer.
#
# A lock refuses a second writer, and dies with its process. Buckets and some cluster file systems
# have no locks, or none between nodes. There the newest writer wins, and the older one stops before
# its next save. A marker file would outlive a killed job, and keep its successor out.

_LOCK_FILE = ".lock"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Creates the folder, and keeps other writers out where its file system can."""
    with contextlib.ExitStack() as stack:
        try:
            if files.is_local(folder):
                folder.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context((folder / _LOCK_FILE).open("a"))
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another process is training in {folder}") from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise UserError(f"cannot write to {folder}: {error.strerror}") from error
        yield


def take_over(folder: Path) -> Callable[[], None]:
    """Makes this process the newest writer. Returns a check that it still is."""
    path = folder / _LOCK_FILE
    token = uuid.uuid4().hex
    path.write_text(token)

    def require_newest() -> None:
        if path.exists() and path.read_text() != token:
            raise RunError(f"another process has taken over {folder}, so this one stops")

    return require_newest
