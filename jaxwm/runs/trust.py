"""Decides whether the code that a stored run or export names may be imported and called.

jaxwm signs what it writes with a key that only this user can read. Whatever lacks that signature
may come from anybody, and so gets nothing beyond jaxwm's own code until the user trusts it.
"""

import contextlib
import hmac
import importlib.util
import json
import os
import re
import secrets
import socket
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from jaxwm import files, redaction
from jaxwm.aliases import Json
from jaxwm.envs.config import DOT, EnvConfig
from jaxwm.errors import UserError
from jaxwm.runs import status

SIGNATURE = "made_by"
_IMPORT_PATH = re.compile(r"[^\s:/]+:[^\s:/]+")
_EXAMPLES = Path(__file__).parents[2] / "examples"
# Between a status file's own time and the moment at which the file system got it.
_WRITING_SECONDS = 2


def signature(description: Mapping[str, Json]) -> str | None:
    """This user's signature of all that can name code. None if there is nowhere to keep a key."""
    named = [description.get(section) for section in ("agent_class", "agent", "env", "dataset")]
    text = json.dumps(named, sort_keys=True)
    with contextlib.suppress(OSError):
        return hmac.new(_key(), text.encode(), "sha256").hexdigest()
    return None


def is_own(path: Path, description: Mapping[str, Json]) -> bool:
    """Whether this user made the `config.json` or `policy.json` at `path`."""
    if signed := description.get(SIGNATURE):
        return signed == signature(description)
    return _was_trained_here(path)


def agent_code(description: Mapping[str, Json]) -> list[str]:
    """What building the agent would import or call, beyond jaxwm and the classes already loaded."""
    reference = description["agent_class"]
    module = reference.partition(":")[0]
    named = [] if module in sys.modules or _is_shipped(module) else [reference]
    return named + [x for x in _texts(description.get("agent")) if _IMPORT_PATH.fullmatch(x)]


def env_code(env: EnvConfig, chosen: Mapping[str, object]) -> list[str]:
    """What building an environment would import, call or open, beyond the user's `chosen` keys."""
    is_own_name = "env.name" in chosen or env.name == DOT
    named = [env.name] if ":" in env.name and not is_own_name else []
    for key, value in {} if "env.options" in chosen else env.options.items():
        # Anything but a word may be a path or a module, which the environment would load.
        is_plain = all(re.fullmatch(r"[\w-]*", text) for text in _texts(value))
        if not (is_plain or f"env.options.{key}" in chosen):
            named.append(f"env.options.{key}={redaction.redacted(value, key)}")
    return named


def refuse(source: Path, named: list[str]) -> None:
    """Raises `UserError` if a stranger's folder names anything."""
    if named:
        raise UserError(
            f"{source} names {', '.join(map(ascii, named))}, which could run any code, and it "
            "lacks your signature. If you trust it, pass --trust, or trust=True in Python. "
            "`jaxwm export --trust` makes a copy that counts as your own"
        )


def _key() -> bytes:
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
