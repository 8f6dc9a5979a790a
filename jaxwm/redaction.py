"""Keeps credentials among the settings out of everything that is made to be shared."""

import re
from collections.abc import Iterator, Mapping

from jaxwm.aliases import Json

WITHHELD = "<withheld>"
_SECRET_NAME = re.compile(
    r"(^|[^a-z])(pass|pwd?|pin|auth|dsn|pat)($|[^a-z])|token(?!i[sz])|secret|passw|passphrase"
    r"|passcode|credential|(api|access|private|ssh|app|client|service|account)_?key"
    r"|authori[sz]ation|bearer|cookie|licen[cs]e|webhook"
)
# Any other "key" may be a dict's, and is secret only if it looks random.
_KEY_NAME = re.compile(r"(^|[^a-z])key$")
_RANDOM_TEXT = re.compile(r"(?=.*[0-9].*[0-9]).{8,}")
# A number is a count, as in `max_tokens`, unless its name is one of these.
_SECRET_NUMBER = re.compile(r"(^|[^a-z])(pin|token)$|secret|passw|passcode|api_?key")
_SECRET_TEXT = re.compile(
    r"://[^/\s]+@|(key|token|secret|password|pwd|sig|signature)=|^bearer\s|private key-----"
    r"|^(sk-|hf_|gh[pos]_|github_pat_|xox[abp]-|glpat-|akia|aiza|eyj)[\w.-]{16,}$",
    re.IGNORECASE,
)


def redacted(value: Json, name: str = "") -> Json:
    """A copy of nested settings in which each credential is `WITHHELD`."""
    if _is_secret(name, value):
        return WITHHELD
    if isinstance(value, Mapping):
        return {key: redacted(x, _name_of(name, key)) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(redacted(x, name) for x in value)
    return value


def secrets_in(value: Json, name: str = "") -> Iterator[str]:
    """The credentials that `redacted` would withhold."""
    if _is_secret(name, value):
        yield str(value)
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from secrets_in(inner, _name_of(name, key))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from secrets_in(inner, name)


def scrubbed(text: str, settings: Json) -> str:
    """`text`, such as an environment's error, without the credentials of these settings."""
    for secret in secrets_in(settings):
        text = text.replace(secret, WITHHELD)
    return text


def _name_of(parent: str, key: object) -> str:
    """A key in lower case, with `apiKey` as `api_key`. All that `credentials` holds is secret."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(key)).lower()
    return parent if _is_secret(parent, "text") else name


def _is_secret(name: str, value: Json) -> bool:
    if isinstance(value, str) and value:
        is_key = _KEY_NAME.search(name) and _RANDOM_TEXT.match(value)
        return bool(is_key or _SECRET_NAME.search(name) or _SECRET_TEXT.search(value))
    return type(value) in (int, float) and bool(_SECRET_NUMBER.search(name))
