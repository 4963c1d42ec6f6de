"""Dagster assets for a corpus: its normalized documents, and the tokens that are made from them."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from beam_tok.config import Config, ConfigSource, load_config
from beam_tok.dataset.spans import digest_of_files
from beam_tok.errors import BeamTokError, ConfigError, OutputMismatchError, RunError, import_extra, listed
from beam_tok.integrations.stages import document_files, documents_config, tokens_config
from beam_tok.shards.folder import MANIFEST, Folder
from beam_tok.shards.manifest import Manifest, StoredFile, read_manifest

if TYPE_CHECKING:
    import dagster as dg
else:
    dg = import_extra("dagster", feature="beam_tok.integrations.dagster", extra="dagster")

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
    """The assets NAME_documents and NAME_tokens, stored in folders of those names below the config's output.

    `config` and `flags` are those of `load_config`. An asset downstream of either receives a `datasets.Dataset`.
    """
    checked = load_config(config, **flags)
    checked.check_output()
    root = Folder.at(str(checked.output), checked.storage_options)
    documents_folder = Folder(root.url_of(f"{name}_documents"), root.storage)
    tokens_folder = Folder(root.url_of(f"{name}_tokens"), root.storage)
    shared = {"group_name": name, "kinds": {"parquet"}}

    @dg.asset(name=f"{name}_documents", io_manager_def=_DatasetReader(documents_folder), **shared)
    def documents() -> dg.Output:
        """The documents after normalizing, filters and deduplication."""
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
    """Dagster shows a Failure's description as the reason, and doesn't retry a wrong config."""
    try:
        yield
    except BeamTokError as error:
        raise dg.Failure(str(error), allow_retries=not isinstance(error, ConfigError)) from None


def _make(config: Config, workers: int | None, beam_args: Sequence[str]) -> Manifest:
    """Keep the finished work if the input and the settings are the same, and else start anew."""
    from beam_tok.runners.launch import run  # listing the assets shouldn't load Beam

    try:
        manifest = run(config, workers=workers, beam_args=beam_args)
    except OutputMismatchError as error:
        dg.get_dagster_logger().info(f"Starting anew, since a plain rerun was refused: {error}")
        manifest = run(config, workers=workers, beam_args=beam_args, overwrite=True)
    if manifest is None:
        raise ConfigError("These beam_args only save or submit the job, but an asset must wait for it. Remove them.")
    return manifest


def _output(folder: Folder, manifest: Manifest, *earlier: Manifest) -> dg.Output:
    """Drops count from the source on, so they include those of the `earlier` run."""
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
        """The run has written the files itself."""

    def load_input(self, context: dg.InputContext) -> Any:
        from beam_tok.integrations.arrow_cache import load_files  # `datasets` is slow to import

        split = (context.definition_metadata or {}).get("split", "train")
        with _as_failure():
            return load_files(self._folder, _files_of(self._folder, split))


def _files_of(folder: Folder, split: str) -> Sequence[StoredFile]:
    manifest = read_manifest(folder)
    by_split: dict[str, list[StoredFile]] = {} if manifest.tokenizer else {"train": document_files(manifest)}
    for shard in manifest.shards:
        by_split.setdefault(shard.split, []).append(shard)
    if not by_split.get(split):
        filled = listed(name for name, files in by_split.items() if files)
        raise RunError(f'{folder.url} has no rows in split "{split}". The splits with rows are: {filled}.')
    return by_split[split]
