"""Splitting a config into what may be stored and shown, and the means to reach its files."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from beam_tok.config.settings import Config, StorageOptions
from beam_tok.errors import ConfigError
from beam_tok.storage import Storage
from beam_tok.storage.filesystems import check_protocol
from beam_tok.storage.secrets import SECRET_ARGUMENT, SECRET_OPTION, redact_urls, stash, stash_secrets
from beam_tok.storage.urls import canonical_protocol, protocol_of


@dataclass(frozen=True)
class Access:
    """The storage for the output and the tokenizer, and that of each source with options of its own."""

    storage: Storage
    by_source: Mapping[str, Storage]

    def source(self, name: str) -> Storage:
        return self.by_source.get(name, self.storage)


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
    for source in settings.get("sources", ()):
        if "path" in source:
            source["path"] = [unsigned(url) for url in source["path"]]
        if options := source.pop("storage_options", None):
            own[source["name"]] = _stashed(shared, f"{label} all") | _stashed(options, f"{label} {source['name']}")
        _stash_arguments(source.get("filter"), f"{label} {source['name']}")
    _stash_arguments(settings.get("filter"), label)
    if config.tokenizer.path:
        settings["tokenizer"]["path"] = unsigned(config.tokenizer.path)
    if config.output and redact_urls(config.output) != config.output:
        raise ConfigError("The output's URL holds a password or signature. Move it to storage_options.")
    access = Access(
        Storage(_stashed(shared, f"{label} all"), signed),
        {name: Storage(options, signed) for name, options in own.items()},
    )
    return Config.model_validate(settings), access


def storage_with(options: StorageOptions | None) -> Storage:
    """The storage for reading a finished output."""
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
