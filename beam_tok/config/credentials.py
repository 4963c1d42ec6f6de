"""Separating a config's secrets and storage options from the settings that may be stored and shown."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from beam_tok.config.settings import Config
from beam_tok.config.source import StorageOptions
from beam_tok.config.values import is_dotted
from beam_tok.config.yaml_text import parse_yaml
from beam_tok.errors import ConfigError
from beam_tok.storage import Storage
from beam_tok.storage.filesystems import check_protocol
from beam_tok.storage.secrets import SECRET_ARGUMENT, SECRET_OPTION, redact_urls, stash, stash_secrets
from beam_tok.storage.urls import canonical_protocol, protocol_of

_OF_STEP = "curate "  # no source's name has a space


@dataclass(frozen=True)
class Access:
    """The storage for the output and the tokenizer, and that of each source with options of its own."""

    storage: Storage
    by_source: Mapping[str, Storage]

    def source(self, name: str) -> Storage:
        return self.by_source.get(name, self.storage)

    def step_source(self, name: str) -> Storage:
        """Return the storage of a source inside a step's settings, such as a benchmark."""
        return self.source(_OF_STEP + name)


def separate_access(config: Config) -> tuple[Config, Access]:
    """Return the config without storage options or secrets, and an `Access` that refers to them."""
    label = str(config.output)
    settings = config.model_dump(exclude_unset=True)
    signed: dict[str, str] = {}
    links: dict[str, dict[str, int]] = defaultdict(dict)

    def unsigned(url: str) -> str:
        if (plain := redact_urls(url)) == url:
            return url
        # Links may differ in their query alone, as in download?file=a&token=t.
        number = links[plain].setdefault(url, len(links[plain]))
        name = f"{plain}?link={number + 1}" if number and protocol_of(url) == "https" else plain
        signed[name] = stash(url, f"{label} {name}")
        return name

    shared = settings.pop("storage_options", {})
    own = {}

    def take_options(source: dict[str, Any], name: str) -> None:
        if options := source.pop("storage_options", None):
            if not (isinstance(options, Mapping) and all(isinstance(each, Mapping) for each in options.values())):
                raise ConfigError(f"{name}: group storage options by protocol, as in {{s3: {{endpoint_url: ...}}}}.")
            own[name] = _stashed(shared, f"{label} all") | _stashed(dict(options), f"{label} {name}")

    def without_access(value: Any, prefix: str) -> Any:
        """Remove the secrets from a built-in step's settings, where any text may be a URL and any section a source."""
        if isinstance(value, dict):
            take_options(value, f"{prefix}{value.get('name')}")
            return {key: without_access(item, prefix) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [without_access(item, prefix) for item in value]
        return unsigned(value) if isinstance(value, str) else value

    if isinstance(settings.get("dedup"), dict):
        settings["dedup"] = without_access(settings["dedup"], "")
    for holder in (settings, *settings.get("sources", ())):
        place = f"{label} {holder['name']}" if "name" in holder else label
        _stash_arguments(holder.get("filter"), place)
        for index, step in enumerate(holder.get("curate") or ()):
            for name, given in step.items():
                is_users = is_dotted(name)
                step[name] = (
                    stash_secrets(given, f"{place} curate {index}", SECRET_ARGUMENT)
                    if is_users
                    else without_access(given, "" if name.lower() == "dedup" else _OF_STEP)  # it reads as a run does
                )
    for source in settings.get("sources", ()):
        if "path" in source:
            source["path"] = [unsigned(url) for url in source["path"]]
        take_options(source, source["name"])
    if config.tokenizer.path:
        settings["tokenizer"]["path"] = unsigned(config.tokenizer.path)
    folders = [("output", config.output), ("cache", config.cache)]
    for name, url in (*folders, *(("earlier output", url) for url in (config.mix.after if config.mix else ()))):
        if url and redact_urls(url) != url:
            raise ConfigError(f"The {name}'s URL holds a password or signature. Move it to storage_options.")
    access = Access(
        Storage(_stashed(shared, f"{label} all"), signed),
        {name: Storage(options, signed) for name, options in own.items()},
    )
    return Config.model_validate(settings), access


def secret_variables(stored: Config | None, access: Access) -> list[str]:
    """Return the environment variables from which workers read secrets, given what `separate_access` returned."""
    return re.findall(r"'env:([^']+)'", repr((access, stored and stored.model_dump(exclude_unset=True))))


def holds_secret(override: str) -> bool:
    """Whether a "dotted.key=YAML value" override spells out a secret, rather than refer to one with env: or secret:."""
    key, _, text = override.partition("=")
    settings = {key.rpartition(".")[2]: parse_yaml(text, f"The value of {key}")}
    secret_key = SECRET_OPTION if "storage_options" in override else SECRET_ARGUMENT
    return redact_urls(override) != override or stash_secrets(settings, key, secret_key) != settings


def storage_with(options: StorageOptions | None) -> Storage:
    """Return the storage for reading a finished output."""
    return Storage({canonical_protocol(protocol): given for protocol, given in (options or {}).items()})


def _stashed(options: StorageOptions, label: str) -> dict[str, dict[str, Any]]:
    for protocol in options:
        check_protocol(protocol)
    return {
        canonical_protocol(protocol): stash_secrets(given, f"{label} {protocol}", SECRET_OPTION)
        for protocol, given in options.items()
    }


def _stash_arguments(filter_settings: dict[str, Any] | None, label: str) -> None:
    for index, custom in enumerate((filter_settings or {}).get("custom", ())):
        if "args" in custom:
            custom["args"] = stash_secrets(custom["args"], f"{label} filter {index}", SECRET_ARGUMENT)
