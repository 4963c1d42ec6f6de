"""Dagster assets for a corpus. One config becomes two runs: the first makes documents, and the second makes tokens."""

import contextlib
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from beam_tok.config import Config, ConfigSource, SourceConfig, load_config
from beam_tok.config.declarations import Affects, keys_affecting
from beam_tok.config.values import Section
from beam_tok.errors import BeamTokError, ConfigError, OutputMismatchError, RunError, import_extra, listed
from beam_tok.output.folder import DOCUMENTS, MANIFEST, Folder
from beam_tok.output.manifest import Manifest, StoredFile, read_manifest
from beam_tok.output.reader import Output, digest_of_files
from beam_tok.pipeline.plan.columns import saved_columns, settings_to_read
from beam_tok.pipeline.steps import has_repeat

logger = logging.getLogger(__name__)


def _settings_for(section: Section, parts: Affects) -> dict[str, Any]:
    """Return the given settings that affect these parts of a run, and those that affect nothing."""
    others = keys_affecting(type(section), ~parts) - keys_affecting(type(section), parts)
    return section.model_dump(exclude_unset=True, exclude=others)


def documents_config(config: Config, output: str) -> Config:
    """Return the config of the first run. It lacks the second run's settings, so changing one keeps the documents."""
    parts = Affects.READING | Affects.CURATION
    sources = [_settings_for(source, parts) for source in config.sources]
    own = {"sources": sources, "save_documents": "only", "output": output}
    return Config.model_validate(_settings_for(config, parts) | own)


def tokens_config(config: Config, documents: Folder, output: str) -> Config:
    """Return the config of the second run, in which each source reads its own saved documents, with all columns."""
    files: dict[str, list[StoredFile]] = defaultdict(list)
    for stored in document_files(read_manifest(documents)):
        files[stored.path.removeprefix(f"{DOCUMENTS}/").rsplit("-", 2)[0]].append(stored)
    if not files:
        raise RunError(f"{documents.url} holds no document. Loosen the filters, and make the documents again.")
    columns = saved_columns(Output(documents))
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
    settings = _settings_for(config, Affects.READING | Affects.TOKENS | Affects.LAYOUT)
    # Saved plain text has no bad records, but a conversation may turn out bad when its template renders it.
    if not any(source.has_segments for source in config.sources):
        settings["on_bad_record"] = "fail"
    return Config.model_validate(settings | {"sources": sources, "save_documents": False, "output": output})


def document_files(manifest: Manifest) -> list[StoredFile]:
    return [stored for stored in manifest.files if stored.path.startswith(f"{DOCUMENTS}/")]


def _reading(source: SourceConfig, paths: list[str], columns: dict[str, str]) -> dict[str, Any]:
    """Return the source's settings for the second run, where it reads these files of saved documents."""
    settings = {"name": source.name} | _settings_for(source, Affects.TOKENS | Affects.LAYOUT)
    settings |= settings_to_read(source.model_dump())
    return settings | {"path": paths, "id_field": "id", "keep_columns": list(columns), "column_types": columns}


if TYPE_CHECKING:
    import dagster as dg
else:
    dg = import_extra("dagster", feature="beam_tok.integrations.dagster", extra="dagster")

# These describe the config's tokenizer, so they are reset when the run config gives another.
_OF_ONE_TOKENIZER = ("revision", "train", "bos", "eos", "pad")


class CorpusAssets(NamedTuple):
    documents: dg.AssetsDefinition
    tokens: dg.AssetsDefinition


def corpus_assets(
    config: ConfigSource,
    *,
    name: str = "corpus",
    workers: int | None = None,
    beam_args: Sequence[str] = (),
    **flags: Any,
) -> CorpusAssets:
    """Return the assets NAME_documents and NAME_tokens, stored in folders of those names below the config's output.

    `config` and `flags` are those of `load_config`. An asset downstream of either receives a `datasets.Dataset`.
    """
    checked = load_config(config, **flags)
    checked.check_output()
    if has_repeat(checked):
        raise ConfigError(
            f"{name}_documents holds each document once, so the step repeat would have no effect on {name}_tokens. "
            "Remove that step, or call beam_tok.run in an asset of your own."
        )
    root = Folder.at(str(checked.output), checked.storage_options)
    documents_folder = Folder(root.url_of(f"{name}_documents"), root.storage)
    tokens_folder = Folder(root.url_of(f"{name}_tokens"), root.storage)
    shared = {"group_name": name, "kinds": {"parquet"}}

    @dg.asset(name=f"{name}_documents", io_manager_def=_DatasetReader(documents_folder), **shared)
    def documents() -> dg.Output:
        """The documents after all curation steps, with the columns that those add."""
        with _as_failure():
            manifest = _make(documents_config(checked, documents_folder.url), workers, beam_args)
        return _output(documents_folder, manifest)

    @dg.asset(
        name=f"{name}_tokens",
        deps=[documents],
        io_manager_def=_DatasetReader(tokens_folder),
        config_schema={
            "tokenizer": dg.Field(str, is_required=False, description="Another tokenizer: a Hub name or a path."),
            "seq_len": dg.Field(int, is_required=False, description="Another number of ids in a row."),
        },
        **shared,
    )
    def tokens(context: dg.AssetExecutionContext) -> dg.Output:
        """Packed rows of token ids. They are made from the stored documents, not from the source."""
        with _as_failure():
            if not documents_folder.exists(MANIFEST):
                raise ConfigError(f"{documents_folder.url} has no {MANIFEST}. Materialize {name}_documents first.")
            chosen = _with_choices(checked, **context.op_execution_context.op_config)
            manifest = _make(tokens_config(chosen, documents_folder, tokens_folder.url), workers, beam_args)
        return _output(tokens_folder, manifest, read_manifest(documents_folder))

    return CorpusAssets(documents, tokens)


def _with_choices(config: Config, tokenizer: str | None = None, seq_len: int | None = None) -> Config:
    if tokenizer:
        config = load_config(config, overrides={f"tokenizer.{key}": None for key in _OF_ONE_TOKENIZER})
    return load_config(config, tokenizer=tokenizer, seq_len=seq_len)


@contextlib.contextmanager
def _as_failure() -> Iterator[None]:
    """Raise our errors as Dagster's Failure, whose text its UI shows. A wrong config is not retried."""
    try:
        yield
    except BeamTokError as error:
        raise dg.Failure(str(error), allow_retries=not isinstance(error, ConfigError)) from None


def _make(config: Config, workers: int | None, beam_args: Sequence[str]) -> Manifest:
    """Run the config. Finished work is kept if the input and the settings are the same, and else overwritten."""
    from beam_tok.runners.launch import run  # listing the assets shouldn't load Beam

    try:
        manifest = run(config, workers=workers, beam_args=beam_args)
    except OutputMismatchError as error:
        dg.get_dagster_logger().info(f"Starting over, since a plain rerun was refused: {error}")
        manifest = run(config, workers=workers, beam_args=beam_args, overwrite=True)
    if manifest is None:
        raise ConfigError("These beam_args only save or submit the job, but an asset must wait for it. Remove them.")
    return manifest


def _output(folder: Folder, manifest: Manifest, *earlier: Manifest) -> dg.Output:
    """Return an asset's value and metadata. Its counts of drops include those of the `earlier` run."""
    dropped = sum((Counter(each.totals.dropped) for each in (*earlier, manifest)), Counter[str]())
    totals, tokenizer = manifest.totals, manifest.tokenizer
    rows = totals.sequences if tokenizer else totals.documents_written
    metadata: dict[str, Any] = {
        "path": dg.MetadataValue.path(folder.url),
        "rows": rows,
        "dagster/row_count": rows,
        "documents_read": (*earlier, manifest)[0].totals.documents_read,
        "documents_written": totals.documents_written,
        "dropped": dg.MetadataValue.json(dict(dropped)),
        "documents_by_source": {name: source.documents_written for name, source in manifest.sources.items()},
    }
    if tokenizer:
        metadata |= {
            "tokens": totals.tokens,
            "tokens_dropped": totals.tokens_dropped,
            "padding": totals.padding,
            "tokens_by_source": {name: source.tokens for name, source in manifest.sources.items()},
            "tokenizer": tokenizer.name,
            "vocab_size": tokenizer.vocab_size,
        }
    version = digest_of_files(manifest.shards if tokenizer else document_files(manifest))
    return dg.Output(manifest, metadata=metadata, data_version=dg.DataVersion(version))


class _DatasetReader(dg.IOManager):
    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def handle_output(self, context: dg.OutputContext, obj: Manifest) -> None:
        """Do nothing, since the run has written the files itself."""

    def load_input(self, context: dg.InputContext) -> Any:
        from beam_tok.integrations.arrow_cache import load_files  # `datasets` is slow to import

        split = (context.definition_metadata or {}).get("split", "train")
        output = Output(self._folder)
        with _as_failure():
            return load_files(output, _files_of(output, split))


def _files_of(output: Output, split: str) -> Sequence[StoredFile]:
    manifest = output.manifest
    by_split: dict[str, list[StoredFile]] = {} if manifest.tokenizer else {"train": document_files(manifest)}
    for shard in manifest.shards:
        by_split.setdefault(shard.split, []).append(shard)
    if not by_split.get(split):
        filled = listed(name for name, files in by_split.items() if files)
        raise RunError(f'{output.url} has no rows in split "{split}". The splits with rows are: {filled}.')
    return by_split[split]
