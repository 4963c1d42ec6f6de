"""Listing the files of a source that names a Hub dataset, and taking the settings for reading them from its card."""

import logging
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from beam_tok.config import SourceConfig
from beam_tok.errors import ConfigError
from beam_tok.sources.hub import datasets_rules
from beam_tok.sources.hub.resolve import HubFiles, resolve_dataset
from beam_tok.sources.selection import Listed, Selection, select_files
from beam_tok.storage import Entry, Storage
from beam_tok.storage.secrets import reveal

logger = logging.getLogger(__name__)


# For each `datasets` builder: the parameters that change its rows and have no equivalent setting here. Each comes with
# the values at which it has no effect.
UNMATCHED: dict[str, dict[str, tuple[Any, ...]]] = {
    "text": {"keep_linebreaks": (False,), "sample_by": ("line", "document")},
    "json": {"field": ()},
    "parquet": {"filters": ([],)},
    "csv": {
        **dict.fromkeys(("names", "column_names", "nrows", "comment", "escapechar", "dialect", "converters"), ()),
        **dict.fromkeys(("na_values", "true_values", "false_values", "thousands", "prefix"), ()),
        "header": ("infer", 0),
        "index_col": (False,),
        "skiprows": (0,),
        "skipfooter": (0,),
        "skipinitialspace": (False,),
        "lineterminator": ("\n",),
        "quotechar": ('"',),
        "doublequote": (True,),
        "decimal": (".",),
    },
}
_NO_QUOTES = 3  # csv.QUOTE_NONE


def with_card_settings(source: SourceConfig, builder: str, parameters: Mapping[str, Any]) -> SourceConfig:
    """Return the source with the settings that the card's parameters imply. The user's own settings take precedence."""
    _check_unmatched(source, builder, parameters)
    settings = {
        key: value
        for key, value in _settings(builder, parameters).items()
        if value is not None and key not in source.model_fields_set
    }
    try:
        checked = SourceConfig(name=source.name, **settings)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        raise ConfigError(
            f"The card of {source.dataset} gives the {key} {settings[key]!r}, which can't be used "
            f"({error.errors()[0]['msg'].removeprefix('Value error, ')}). Set {key} in the source."
        ) from None
    return source.model_copy(update={key: getattr(checked, key) for key in settings})


def _settings(builder: str, parameters: Mapping[str, Any]) -> dict[str, Any]:
    settings = {"encoding": parameters.get("encoding")} if builder in ("text", "csv", "json") else {}
    if builder == "text" and parameters.get("sample_by") != "document":
        settings["document"] = "line"
    if builder == "csv":
        settings["delimiter"] = parameters.get("delimiter") or parameters.get("sep")
        settings["quotes"] = False if parameters.get("quoting") == _NO_QUOTES else None
    return settings


def _check_unmatched(source: SourceConfig, builder: str, parameters: Mapping[str, Any]) -> None:
    """Raise an error if the card sets a parameter that we can't apply, unless the user said how to read the files."""
    if ("document" if builder == "text" else "format") in source.model_fields_set:
        return
    for key, harmless in UNMATCHED.get(builder, {}).items():
        value = parameters.get(key)
        is_given = value is not None or (key == "header" and key in parameters)  # null means that there is no header
        if is_given and value not in harmless:
            raise ConfigError(
                f"The card of {source.dataset} sets {key}: {value!r:.100}, which `datasets` applies and we can't. "
                f"{_fix(builder, key)} For its very rows, save them with `datasets` as Parquet, and set path."
            )


def _fix(builder: str, key: str) -> str:
    if own := {"field": "records", "escapechar": "escape"}.get(key):
        return f"To do the same here, set format to the files' own, and {own} to that value."
    if builder != "text":
        return "To read the files without it, set format to theirs."
    if key == "keep_linebreaks":
        return "For lines without their ends, set document: line."
    return "For paragraphs that end at any blank line and have no line end around them, set document: paragraph."


def hub_token(storage: Storage) -> str | None:
    token: str | None = reveal(storage.options.get("hf", {}).get("token"))
    return token


def from_hub(source: SourceConfig, storage: Storage) -> Selection:
    found = _resolve(source, storage)
    for warning in found.warnings:
        logger.warning(warning)
    return _select(found, source)


def as_card_says(source: SourceConfig, storage: Storage) -> SourceConfig:
    """Return the source with the settings by which `datasets` would read it.

    The plan stores them, so a resumed run reads the files in the same way.
    """
    if not source.dataset:
        return source
    found = _resolve(source, storage)
    files = _select(found, source).files
    builder = datasets_rules.builder_of([file.name for file in files])
    if builder is None or (builder == "text" and any(file.format != "text" for file in files)):
        return source
    read = with_card_settings(source, builder, found.parameters)
    if taken := [f"{key}: {value!r}" for key, value in read if value != getattr(source, key)]:
        logger.info(f'Source "{source.name}" is read as `datasets` reads it, with {", ".join(taken)}.')
    return read


def _resolve(source: SourceConfig, storage: Storage) -> HubFiles:
    return resolve_dataset(
        str(source.dataset),
        subset=source.subset,
        split=source.split,
        revision=source.revision,
        data_files=source.data_files,
        token=hub_token(storage),
    )


def _select(found: HubFiles, source: SourceConfig) -> Selection:
    names = [url.removeprefix(f"{found.root}/") for url, _ in found.files]
    candidates = [Listed(Entry(*file, ""), name, name, True) for file, name in zip(found.files, names, strict=True)]
    return select_files(candidates, source, str(source.dataset))
