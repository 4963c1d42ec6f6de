"""One config as two runs: the first makes the documents, and the second makes tokens from those."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from beam_tok.blocks import COLUMN_TYPES
from beam_tok.config import Config, SourceConfig
from beam_tok.errors import RunError
from beam_tok.plan.parts import saved_types, settings_to_read
from beam_tok.shards.folder import DOCUMENTS, Folder
from beam_tok.shards.manifest import Manifest, StoredFile, read_manifest
from beam_tok.shards.parquet import read_shard

logger = logging.getLogger(__name__)

_FOR_DOCUMENTS = {"normalize", "filter", "curate", "dedup", "save_documents", "save_dropped"}
_FOR_BAD_RECORDS = {"on_bad_record", "max_bad_share"}
_FOR_TOKENS = {"tokenizer", "mix", "validation", "shuffle", "pack"}
_SOURCE_FOR_TOKENS = {"weight", "max_epochs", "sample_limit", "fim"}
_SOURCE_FOR_BOTH = {"name", "to_split", "block_size", "memory"}


def documents_config(config: Config, output: str) -> Config:
    """It holds no setting of the second run, so that changing one leaves the documents as they are."""
    settings = config.model_dump(exclude_unset=True, exclude=_FOR_TOKENS)
    sources = [source.model_dump(exclude_unset=True, exclude=_SOURCE_FOR_TOKENS) for source in config.sources]
    return Config.model_validate(settings | {"sources": sources, "save_documents": "only", "output": output})


def tokens_config(config: Config, documents: Folder, output: str) -> Config:
    """Each source keeps its name, weight and columns, but reads its part of the saved documents."""
    files: dict[str, list[StoredFile]] = defaultdict(list)
    for stored in document_files(read_manifest(documents)):
        files[stored.path.removeprefix(f"{DOCUMENTS}/").rsplit("-", 2)[0]].append(stored)
    if not files:
        raise RunError(f"{documents.url} holds no document. Loosen the filters, and make the documents again.")
    columns = _kept_columns(documents, next(iter(files.values()))[0], saved_types(config))
    sources = []
    for source in config.sources:
        if own := files.pop(source.name, None):
            sources.append(_reading(source, [documents.url_of(stored.path) for stored in own], columns))
        else:
            logger.warning(f'{documents.url} holds no document of source "{source.name}", so the tokens hold none.')
    if files:
        raise RunError(
            f'{documents.url} holds source "{min(files)}", which the config lacks. Make the documents again.'
        )
    # A conversation may turn out bad only when its template renders it.
    may_be_bad = any(source.has_segments for source in config.sources)
    settings = config.model_dump(
        exclude_unset=True, exclude=_FOR_DOCUMENTS | (set() if may_be_bad else _FOR_BAD_RECORDS)
    )
    return Config.model_validate(settings | {"sources": sources, "output": output})


def document_files(manifest: Manifest) -> list[StoredFile]:
    return [stored for stored in manifest.files if stored.path.startswith(f"{DOCUMENTS}/")]


def _kept_columns(folder: Folder, stored: StoredFile, parts: Iterable[str]) -> dict[str, str]:
    names = {arrow_type: name for name, arrow_type in COLUMN_TYPES.items()}
    fields = [
        field for field in read_shard(folder, stored).schema if field.name not in ("id", "text", "source", *parts)
    ]
    return {field.name: names.get(field.type, "string") for field in fields}


def _reading(source: SourceConfig, paths: list[str], columns: dict[str, str]) -> dict[str, Any]:
    settings = source.model_dump(exclude_unset=True, include=_SOURCE_FOR_TOKENS | _SOURCE_FOR_BOTH)
    settings |= settings_to_read(source.model_dump(include={"chat", "prompt", "completion"}))
    return settings | {"path": paths, "id_field": "id", "keep_columns": list(columns), "column_types": columns}
