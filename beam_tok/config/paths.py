"""Environment variables in a config's paths: `${NAME}` is the variable's value, and `$${` is a literal `${`."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from beam_tok.config.values import is_dotted
from beam_tok.config.yaml_text import MAX_DEPTH
from beam_tok.errors import ConfigError
from beam_tok.storage.secrets import hide_secret, redact_urls

_VARIABLE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_][A-Za-z0-9_]*)\})?")
_SECRET_VARIABLE = re.compile(r"(secret|password|passwd|token|signature|(api|access|secret|private)_?key)$", re.I)
# The settings that hold paths, as dotted keys without list positions. A source may be given as its path alone.
_OF_SOURCE = r"(\.(path|path_list|dataset|exclude|data_files(\..+)?))?"
_PATH_KEYS = re.compile(
    rf"output|cache|tokenizer(\.path|\.chat_template)?|sources{_OF_SOURCE}"
    rf"|(sources\.)?curate\.(blocklist\.(domains|values)|fasttext\.model|decontaminate\.against{_OF_SOURCE})",
    re.I,
)


def expand_path(path: str, setting: str) -> str:
    """Replace each variable in a path by its value. `setting` names the path in errors."""
    secrets = {}

    def value_of(match: re.Match[str]) -> str:
        if match[0] == "$${":
            return "${"
        if not (name := match[1]):
            raise ConfigError(f'{setting} has a "${{" that starts no variable. Write ${{NAME}}, or $${{ for that text.')
        if not (value := os.environ.get(name)):
            raise ConfigError(
                f"{setting} uses the environment variable {name}, which is {'not set' if value is None else 'empty'}. "
                f"Set it; or, if the path is spelled that way, write $${{{name}}}."
            )
        if _SECRET_VARIABLE.search(name):
            secrets[name] = value
        return value

    expanded = _VARIABLE.sub(value_of, path)
    if shown := next((name for name, value in secrets.items() if value in redact_urls(expanded)), None):
        raise ConfigError(
            f"{setting} would show the secret {shown}, since paths are logged and stored. "
            f"Give it in storage_options as env:{shown}; or, if it is no secret, rename the variable."
        )
    return expanded


def expand_paths(settings: dict[str, Any]) -> dict[str, Any]:
    return dict(_changed(settings, (), expand_path))


def escape_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """Return settings that `expand_paths` turns back into these."""
    return dict(_changed(settings, (), lambda path, _: path.replace("${", "$${")))


def _changed(value: Any, keys: tuple[Any, ...], change: Callable[[str, str], str]) -> Any:
    if len(keys) > MAX_DEPTH:
        return value
    if isinstance(value, Mapping):
        return {key: _changed(item, (*keys, key), change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_changed(item, (*keys, index), change) for index, item in enumerate(value)]
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(text, str) and "${" in text and _is_path([key for key in keys if isinstance(key, str)], text):
        return change(text, hide_secret(".".join(map(str, keys))))
    return value


def _is_path(names: list[str], text: str) -> bool:
    own = names[1:] if names[:1] == ["sources"] else names
    if own[:3] == ["filter", "custom", "args"] or (own[:1] == ["curate"] and len(own) > 2 and is_dotted(own[1])):
        # Nothing declares which arguments of the user's code are paths, so these are the ones that look like it.
        return "/" in text and text.split() == [text]
    is_jinja = names[-1:] == ["chat_template"] and ("{{" in text or "{%" in text)
    return bool(_PATH_KEYS.fullmatch(".".join(names))) and not is_jinja
