"""Keeping secrets out of job graphs, plans, manifests and messages.

A setting can refer to a secret: `env:NAME` is read from the worker's environment, and `secret:projects/...` from
Google's Secret Manager. A secret that is spelled out moves into this process's environment, which local workers
inherit, and a reference takes its place.
"""

import functools
import hashlib
import json
import os
import re
from collections.abc import Mapping
from typing import Any

from beam_tok.errors import ConfigError

STASH_PREFIX = "BEAM_TOK_SECRET_"
HIDDEN = "***"
SECRET_OPTION = re.compile(r"secret|passw|key$|key_id|token|credential|auth|cookie|headers|connection_string", re.I)
SECRET_ARGUMENT = re.compile(r"secret|passw|api_?key|(access|auth|api|hf)_token", re.I)

# gcsfs takes the name of a sign-in method where a token would stand.
_SIGN_IN_METHODS = ("anon", "cloud", "google_default", "cache")
_URL_USER = re.compile(r"(?<=://)[^/@\s:]*:[^/\s]*@|(?<=https://)[^/@\s]+@|(?<=http://)[^/@\s]+@")
_URL_QUERY = re.compile(
    r"(https?://[^\s?'\"]*)\?[^\s'\"]*(?:sig|token|key|credential|secret|passw|auth)[^\s'\"]*", re.I
)


def redact_urls(text: str) -> str:
    """Remove passwords and signatures from every URL in the text."""
    return _URL_QUERY.sub(r"\1", _URL_USER.sub("", text))


def stash(value: Any, label: str) -> str:
    name = STASH_PREFIX + hashlib.sha256(label.encode()).hexdigest()[:16].upper()
    os.environ[name] = json.dumps(value)
    return f"env:{name}"


def stash_secrets(settings: Mapping[str, Any], label: str, secret_key: re.Pattern[str]) -> dict[str, Any]:
    """Replace each spelled-out secret by a reference. The same label gives the same references."""
    safe = {}
    for key, value in settings.items():
        if _is_spelled_out(key, value, secret_key):
            value = stash(value, f"{label}.{key}")
        elif isinstance(value, Mapping):
            value = stash_secrets(value, f"{label}.{key}", secret_key)
        safe[key] = value
    return safe


def _is_spelled_out(key: str, value: Any, secret_key: re.Pattern[str]) -> bool:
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
        return _from_secret_manager(name)
    if name.startswith(STASH_PREFIX):
        if name not in os.environ:
            raise ConfigError(
                "A secret that the config spells out is known only to the process that launched the run. "
                "Write env:NAME in its place, and set the variable NAME here."
            )
        return json.loads(os.environ[name])
    if name not in os.environ:
        raise ConfigError(f"The config refers to env:{name}, which is not set. Set it on the launcher and the workers.")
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
