"""Keeping secrets out of job graphs, plans, manifests and messages.

A setting can refer to a secret: `env:NAME` is read from the worker's environment, and `secret:projects/...` from
Google's Secret Manager. A secret that the config holds literally is moved into this process's environment, which local
workers inherit, and a reference takes its place.
"""

import functools
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from beam_tok.errors import ConfigError

STASH_PREFIX = "BEAM_TOK_SECRET_"
HIDDEN = "***"
SECRET_OPTION = re.compile(r"secret|passw|key$|key_id|token|credential|auth|cookie|headers|connection_string", re.I)
SECRET_ARGUMENT = re.compile(r"secret|passw|api_?key|(access|auth|api|hf)_token", re.I)

# In gcsfs's `token` option, these name a sign-in method and are not secrets.
_SIGN_IN_METHODS = ("anon", "cloud", "google_default", "cache")
_URL_USER = re.compile(
    r"(?<=://)[^/@\s:]*:[^/\s]*@|(?<=https://)[^/@\s]+@|(?<=http://)[^/@\s]+@"
    r"|(?<=://)[^/@\s:\[]{2,}:(?!\d*/|:)[^@\s'\"]*@"  # AWS's keys hold slashes; digits alone are a port
)
_URL_QUERY = re.compile(
    r"(https?://[^\s?'\"]*)\?[^\s'\"]*(?:sig|token|key|credential|secret|passw|auth)[^\s'\"]*", re.I
)
# In other URLs a question mark may be part of a glob.
_STORE_QUERY = re.compile(r"(://[^\s?'\"]*)\?[^\s'\"]*(?:sig|signature|token|secret|password)=[^\s'\"]*", re.I)
# Matches a name that is followed by a value: in a flag, in YAML or JSON, or as a variable, even if mistyped.
_NAME = re.compile(r"(?<![\w./-])([\w.-]++)(['\"]?(?:\s*[:=]\s*|\s+))")
_SECRET_NAME = re.compile(
    r"storage_options|secret|passw|credential|cookie|authorization|headers|connection_string"
    r"|(?:key|token|auth)(?![a-z])",
    re.I,
)

_SHORTEST_SECRET = 6  # characters; a shorter value would match parts of ordinary words
_revealed: set[str] = set()  # the values of the references that this process has followed


def redact_urls(text: str) -> str:
    """Remove passwords and signatures from every URL in the text."""
    return _STORE_QUERY.sub(r"\1", _URL_QUERY.sub(r"\1", _URL_USER.sub("", text)))


def hide_secret(typed: str) -> str:
    """Make text that the user typed safe to show, by hiding everything after the name of a secret."""
    typed = redact_urls(typed)
    for name in _NAME.finditer(typed):
        if _SECRET_NAME.search(name[1]) and typed[name.end() :]:
            return typed[: name.end()] + HIDDEN
    return typed


def _precedes_a_secret(word: str) -> bool:
    """Return whether the next word is a secret, as after `--s3_secret_access_key`."""
    name = re.fullmatch(r"(?:--set=)?([\w.-]+)([:=]?)", word)
    if not name or not _SECRET_NAME.search(name[1]) or word.startswith("--no_"):
        return False
    return bool(name[2]) or word.startswith(("--", "storage_options.", "sources.", "filter."))


def hide_arguments(words: Sequence[str]) -> list[str]:
    """Return a command line with its secrets hidden."""
    shown, expects_secret = [], False
    for word in words:
        is_value = expects_secret and not word.startswith("--") and word not in ("=", ":")
        shown.append(HIDDEN if is_value else hide_secret(word))
        expects_secret = _precedes_a_secret(word) or (expects_secret and word in ("=", ":"))
    return shown


def without_secrets_of(words: Sequence[str], message: str) -> str:
    """Hide the secrets of the command line `words` wherever the message quotes them."""
    for word, shown in zip(words, hide_arguments(words), strict=True):
        if word and shown != word:
            message = re.sub(rf"(?<!\w){re.escape(word)}(?!\w)", shown.replace("\\", r"\\"), message)
    return message


def without_known_secrets(message: str, variables: Sequence[str] = ()) -> str:
    """Hide the config's secrets in a message, since a user's step or a library may quote one in its error.

    `variables` name secrets in the environment that this process may not have used itself.
    """
    names = [*variables, *(name for name in os.environ if name.startswith(STASH_PREFIX))]
    secrets = [reveal(f"env:{name}") for name in names if os.getenv(name)]
    for secret in sorted(_texts_in([*secrets, *_revealed]), key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            message = message.replace(secret, HIDDEN)
    return redact_urls(message)


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)
    elif isinstance(value, str):
        yield value


def stash(value: Any, label: str) -> str:
    """Move a secret into this process's environment, and return a reference to it."""
    name = STASH_PREFIX + hashlib.sha256(label.encode()).hexdigest()[:16].upper()
    os.environ[name] = json.dumps(value)
    return f"env:{name}"


def stash_secrets(settings: Mapping[str, Any], label: str, secret_key: re.Pattern[str]) -> dict[str, Any]:
    """Replace each literal secret in the settings by a reference. The same label gives the same references."""
    safe = {}
    for key, value in settings.items():
        if _is_literal_secret(key, value, secret_key):
            value = stash(value, f"{label}.{key}")
        elif isinstance(value, Mapping):
            value = stash_secrets(value, f"{label}.{key}", secret_key)
        safe[key] = value
    return safe


def _is_literal_secret(key: str, value: Any, secret_key: re.Pattern[str]) -> bool:
    if value is None or isinstance(value, bool) or _is_reference(value) or value in _SIGN_IN_METHODS:
        return False
    if isinstance(value, Mapping) and value and all(map(_is_reference, value.values())):
        return False
    return bool(secret_key.search(str(key))) or (isinstance(value, str) and redact_urls(value) != value)


def _is_reference(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(("env:", "secret:"))


def reveal(value: Any) -> Any:
    """Replace each reference by the secret that it refers to."""
    if isinstance(value, Mapping):
        return {key: reveal(item) for key, item in value.items()}
    if not _is_reference(value):
        return value
    kind, _, name = value.partition(":")
    if kind == "secret":
        _revealed.add(secret := _from_secret_manager(name))
        return secret
    if name.startswith(STASH_PREFIX):
        if name not in os.environ:
            raise ConfigError(
                "A secret that the config spells out is known only to the process that launched the run. "
                "Write env:NAME in its place, and set the variable NAME here."
            )
        return json.loads(os.environ[name])
    if name not in os.environ:
        raise ConfigError(f"The config refers to env:{name}, which is not set. Set it on the launcher and the workers.")
    _revealed.add(os.environ[name])
    return os.environ[name]


@functools.cache
def _from_secret_manager(name: str) -> str:
    from google.api_core.exceptions import GoogleAPIError
    from google.auth.exceptions import GoogleAuthError
    from google.cloud import secretmanager

    version = name if "/versions/" in name else f"{name}/versions/latest"
    try:
        reply = secretmanager.SecretManagerServiceClient().access_secret_version(name=version)
    except (GoogleAPIError, GoogleAuthError) as error:
        raise ConfigError(
            f"Can't read the secret {name}: {error}. Give the service account the role secretmanager.secretAccessor."
        ) from error
    return str(reply.payload.data.decode().strip())
