"""Listing the settings in which two outputs differ, under the keys that a user writes."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from beam_tok.config import Config, SourceConfig
from beam_tok.errors import BeamTokError
from beam_tok.output.manifest import Manifest
from beam_tok.pipeline.plan.changes import tokenizer_facts
from beam_tok.storage.secrets import HIDDEN, STASH_PREFIX, redact_urls


@dataclass(frozen=True)
class Setting:
    key: str
    a: Any
    b: Any


def changed_settings(a: Manifest, b: Manifest, renamed: Mapping[str, str]) -> list[Setting]:
    """Return the settings that differ. Sources and steps are paired by name, so that inserting one shifts no others."""
    old, new = _settings(a, renamed), _settings(b, {})
    if a.tokenizer and b.tokenizer:  # the same path may hold another tokenizer by now
        old, new = old | tokenizer_facts(a.tokenizer), new | tokenizer_facts(b.tokenizer)
    return list(_differences(old, new, ""))


class _Named(dict[str, Any]):
    """A list of sources or steps, by their names. Its order matters."""


def _settings(manifest: Manifest, renamed: Mapping[str, str]) -> dict[str, Any]:
    config = manifest.config
    with contextlib.suppress(ValidationError, BeamTokError):  # a later release may have keys that this one lacks
        config = _with_defaults(config, Config.model_validate(config).model_dump(mode="json"))
    config = _tidied(config)
    sources = _Named({renamed.get(source["name"], source["name"]): source for source in config.get("sources", ())})
    return config | {"output": None, "sources": sources, "beam_tok_version": manifest.beam_tok_version}


def _with_defaults(stored: Any, completed: Any) -> Any:
    """Add the keys that an older release didn't have. The values that it stored stay as they are."""
    if isinstance(stored, dict) and isinstance(completed, dict):
        return completed | {key: _with_defaults(value, completed.get(key)) for key, value in stored.items()}
    if isinstance(stored, list) and isinstance(completed, list) and len(stored) == len(completed):
        return list(map(_with_defaults, stored, completed))
    return stored


def _tidied(value: Any, key: str = "") -> Any:
    """Put each list of steps under their names, and hide the references to secrets, which differ for each output."""
    if isinstance(value, dict):
        return {name: _tidied(item, name) for name, item in value.items()}
    if isinstance(value, list) and key == "curate" and all(isinstance(step, dict) for step in value):
        steps, uses = _Named(), Counter[str]()
        for name, settings in (pair for step in value for pair in step.items()):
            uses[name] += 1
            steps[name if uses[name] == 1 else f"{name} {uses[name]}"] = _tidied(settings)
        return steps
    if isinstance(value, list):
        return list(map(_tidied, value))
    if isinstance(value, str):
        return HIDDEN if value.startswith(f"env:{STASH_PREFIX}") else redact_urls(value)
    return value


def _differences(old: Any, new: Any, key: str) -> Iterator[Setting]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(old.get(name), new.get(name), f"{key}.{name}" if key else name)
        if isinstance(old, _Named) and [name for name in old if name in new] != [name for name in new if name in old]:
            yield Setting(key, list(old), list(new))
    elif old != new:
        yield Setting(key, _brief(old, key), _brief(new, key))


def _brief(value: Any, key: str) -> Any:
    """Shorten a section that only one output has, by leaving out the keys that aren't set."""
    if isinstance(value, _Named) or not isinstance(value, dict):
        return value
    is_source = key == f"sources.{value.get('name')}"
    defaults = SourceConfig(name="any").model_dump(mode="json") if is_source else {}
    return {name: item for name, item in value.items() if item not in (None, defaults.get(name))}
