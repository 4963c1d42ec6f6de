"""Shard a mixture file of the nested_learning project, unchanged, into that project's .npy files and statistics.

    python pipelines/mixture.py configs/data/mixture.yaml --tokenizer-path spm.model --log-file stats.json

docs/exports.md lists the keys, and where the result differs from that project's own scripts.
"""

import contextlib
import logging
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Self

import click
import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

import beam_tok
from beam_tok import ConfigError, RunError
from beam_tok.cli import main
from beam_tok.cli.progress import showing_progress
from beam_tok.cli.terminal import print_line
from beam_tok.config.values import Length, Text, Texts, Whole
from beam_tok.config.yaml_text import MAX_CHARACTERS, parse_yaml
from beam_tok.errors import listed, suggest
from beam_tok.output.folder import EXPORT_RECORD, MANIFEST, PLAN, RUN_RECORD, TEMPORARY, Folder, digest_of
from beam_tok.output.ownership import RunRecord
from beam_tok.pipeline.plan.owner import OWNER
from beam_tok.pipeline.plan.workspace import Workspace, stored_runs
from beam_tok.sources.hub import resolve_dataset
from beam_tok.storage import Storage, absolute, is_local, join
from beam_tok.storage.secrets import hide_secret, redact_urls
from beam_tok.tools.inspect.output import place_of

logger = logging.getLogger("beam_tok.mixture")

# The loaders of `datasets` that read data_files, and our format for each. JSON's kind is told by the file's name.
LOADERS = {"text": "text", "json": None, "csv": "csv", "parquet": "parquet", "arrow": "arrow"}
USUAL_SPLITS = ("train", "validation", "test")
TOKENS = ".beam_tok_tokens"  # in an output_dir: the run that a stopped command goes on with


class Entry(BaseModel):
    model_config = ConfigDict(extra="allow")

    name: Text
    dataset: Text
    subset: Text | None = None
    split: Text = "train"
    data_files: Texts | dict[str, Texts] | None = None
    text_column: Text = "text"
    seq_len: Annotated[Length, Field(le=2**24)] = 2048
    sequences_per_shard: Length = 1024
    output_dir: Text | None = None
    eos_id: Whole = -1
    max_records: Annotated[Whole, Field(ge=0)] | None = None
    sample_limit: Whole | None = 100_000

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.dataset in LOADERS and not self.data_files:
            raise ValueError(f'"dataset: {self.dataset}" reads files; name them in data_files')
        return self

    @property
    def shards_folder(self) -> str:
        return self.output_dir or f"data/shards/{self.name}"


class Mixture(BaseModel):
    datasets: Annotated[list[Entry], Field(min_length=1)]
    tokenizer_output_dir: Text = "artifacts/tokenizer"


def read_mixture(url: str) -> Mixture:
    path = redact_urls(url)
    try:
        given = parse_yaml(Storage().read(absolute(url), 0, 4 * MAX_CHARACTERS).decode("utf-8-sig"), path)
        mixture = Mixture.model_validate(given if isinstance(given, dict) else {"datasets": given})
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"Can't read the mixture {path}: {error}. Give a YAML file in UTF-8.") from None
    except ValidationError as error:
        first = error.errors()[0]
        key, problem = ".".join(map(str, first["loc"][:3])), first["msg"].removeprefix("Value error, ")
        raise ConfigError(f"{path}: {key}: {problem}. See the keys in docs/exports.md.") from None
    folders: dict[str, str] = {}
    for entry in mixture.datasets:
        if (folder := absolute(entry.shards_folder)) in folders:
            raise ConfigError(f'{path}: "{folders[folder]}" and "{entry.name}" share an output_dir. Give each its own.')
        folders[folder] = entry.name
        for key in entry.model_extra or ():
            hint = suggest(key, Entry.model_fields)
            logger.warning(f'{path}: the key "{hide_secret(key)}" of "{entry.name}" is ignored.{hint}')
    return mixture


def source_of(entry: Entry, number: int) -> dict[str, Any]:
    """The entry as one of our sources. Its name is numbered, since entries may have any name, even the same."""
    name = f"{number}-{re.sub(r'[^A-Za-z0-9.-]', '_', entry.name)[:60]}"
    source = {"name": name, "text_field": entry.text_column, "document": "line"}
    files = entry.data_files
    if isinstance(files, dict):
        files = files[next(split for split in (entry.split, *USUAL_SPLITS, *files) if split in files)] if files else ()
    if entry.dataset in LOADERS:
        return {**source, "path": files, "format": LOADERS[entry.dataset]}
    hub = {"dataset": entry.dataset, "subset": entry.subset, "data_files": files}
    return {**source, **hub, "split": None if files else hub_split(entry)}


def hub_split(entry: Entry) -> str | None:
    """The entry's split, else the first of the usual ones that the dataset has. None leaves the choice to the run."""
    for split in dict.fromkeys((entry.split, *USUAL_SPLITS)):
        try:
            resolve_dataset(entry.dataset, subset=entry.subset, split=split, revision=None, data_files=None, token=None)
        except ConfigError:  # if more than the split is wrong, the run says so
            continue
        if split != entry.split:
            logger.warning(f'{entry.dataset} has no split "{entry.split}", so "{split}" is read.')
        return split
    return None


def train_if_missing(
    path: str, entries: list[Entry], sources: list[dict[str, Any]], recipe: dict[str, Any], workers: int | None
) -> None:
    if Folder.at(path).exists(""):
        return
    print_line(f"{redact_urls(path)} is missing, so it is trained first.", err=True)
    # The first records, not a sample of all: that would read the whole of a dataset like FineWeb.
    limits = [max(entry.sample_limit or 0, 0) or None for entry in entries]
    limited = [{**source, "limit": limit} for source, limit in zip(sources, limits, strict=True)]
    with showing_progress() as report:
        config = {"sources": limited, "tokenizer": {"train": recipe}}
        beam_tok.train_tokenizer(config, to=path, workers=workers, on_progress=report)


def shard(entry: Entry, source: dict[str, Any], tokenizer: str, **launch: Any) -> dict[str, Any]:
    """Write an entry's .npy files, and return its statistics."""
    config = {
        "sources": [{**source, "limit": entry.max_records or None}],
        "output": join(entry.shards_folder, TOKENS),
        # Without a pad id, the export joins the documents end to end and drops only the last partial sequence.
        "tokenizer": {
            "path": tokenizer,
            "bos": "none",
            "eos": entry.eos_id if entry.eos_id >= 0 else "auto",
            "pad": "none",
        },
        "pack": {"strategy": "none", "seq_len": entry.seq_len},
    }
    with showing_progress() as report:
        manifest = beam_tok.run(config, on_progress=report, **launch)
    if manifest is None:
        raise ConfigError("These Beam options only hand the job over. Leave them out, so that its end can be awaited.")
    exported = beam_tok.export(
        config["output"],
        format="npy",
        to=entry.shards_folder,
        sequences_per_shard=entry.sequences_per_shard,
        flat=True,
        workers=launch["workers"],
        overwrite=True,
    )
    totals = manifest.totals
    sequences, tail = divmod(totals.tokens, entry.seq_len)
    skipped = listed(f"{count:,} {reason}" for reason, count in totals.dropped.items())
    print_line(
        f"{entry.name}: {totals.documents_written:,} records (skipped: {skipped}), {sequences:,} sequences "
        f"({tail:,} last tokens dropped), {len(exported.files):,} shard(s) in {entry.shards_folder}"
    )
    return {
        "name": entry.name,
        "dataset": entry.dataset,
        "subset": entry.subset,
        "records": totals.documents_written,
        "sequences": sequences,
        "tokens": totals.tokens,
        "shards": len(exported.files),
        "output_dir": entry.shards_folder,
    }


def remove_run(folder: Folder) -> None:
    """Remove what the run wrote, its records last. A file that anyone else added or edited stays."""
    record = RunRecord.read(folder)
    written = record.paths()
    for path in sorted(written, key=lambda path: path == MANIFEST):
        if not record.digests.get(path) or record.is_ours(path, folder.read_if_present(path) or b""):
            folder.remove(path)
    for run in stored_runs(folder):
        Workspace(folder, run).remove()
    folder.remove_temporaries([])
    for path in (PLAN, RUN_RECORD, OWNER):
        folder.remove(path)
    for emptied in sorted({TEMPORARY, *map(posixpath.dirname, [PLAN, *written]), ""}, reverse=True):
        folder.remove_if_empty(emptied)
    if left := folder.sizes(""):
        logger.warning(f"{folder.url} holds files that beam-tok didn't write, so they stay: {listed(sorted(left), 3)}.")


def digests_of_logs(url: str) -> str:
    """A log has that project's keys and no others, so a hidden file beside it records which ones we wrote."""
    folder, _, name = url.rpartition("/")
    return f"{folder}/.{name}.beam_tok"


def is_our_log(url: str, content: bytes) -> bool:
    if digests := Storage().read_if_present(digests_of_logs(url)):
        return digest_of(content).encode() in digests.split()
    with contextlib.suppress(ValueError, LookupError, TypeError):  # the first release recorded none
        log = orjson.loads(content)
        is_as_written = list(log) == ["manifest", "stats"] and orjson.dumps(log, option=orjson.OPT_INDENT_2) == content
        return is_as_written and any(Folder.at(each["output_dir"]).exists(EXPORT_RECORD) for each in log["stats"])
    return False


def check_log_file(path: str) -> None:
    url = absolute(path)
    with explaining_log_file(path):
        content = Storage().stat(url) and Storage().read(url, 0, MAX_CHARACTERS)
        if content and not is_our_log(url, content):
            raise ConfigError(
                f"{redact_urls(path)} is not a log that this command wrote, or was edited since, so it is not "
                "replaced. Move it, or give another --log-file."
            )


def write_log(path: str, log: dict[str, Any]) -> None:
    check_log_file(path)
    url, content, storage = absolute(path), orjson.dumps(log, option=orjson.OPT_INDENT_2), Storage()
    with explaining_log_file(path):
        digests = [digest_of(each) for each in (storage.read_if_present(url), content) if each]
        for target, own in ((digests_of_logs(url), "\n".join(digests).encode()), (url, content)):
            target = place_of(target).rstrip("/") if is_local(target) else target  # a link stays one
            storage.write(target, own, temporary_folder=target.rpartition("/")[0] or "/")


@contextlib.contextmanager
def explaining_log_file(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"Can't write {redact_urls(path)}: {error}. Give a --log-file that can be written.") from None


def check_options(others: Sequence[str]) -> None:
    """A misspelled option must stop the command before the tokenizer is trained, not after."""
    if others:
        from beam_tok.runners.options import parse_options

        parse_options(others, [flag for parameter in command.params for flag in parameter.opts if flag[0] == "-"])


@click.command(
    "mixture.py", context_settings={"ignore_unknown_options": True, "show_default": True, "max_content_width": 110}
)
@click.argument("manifest")
@click.argument("beam_args", nargs=-1, type=click.UNPROCESSED, metavar="[BEAM OPTIONS]")
@click.option("--tokenizer-path", metavar="FILE.model", help="Default: spm_VOCAB_TYPE.model in tokenizer_output_dir.")
@click.option("--log-file", default="data/mixtures/mixture_stats.json", metavar="FILE", help="For the statistics.")
@click.option("--vocab-size", default=32_000, help="For training, as are the next three.")
@click.option("--model-type", default="unigram", type=click.Choice(["unigram", "bpe"]))
@click.option("--character-coverage", default=0.9995)
@click.option("--hard-vocab-limit/--no-hard-vocab-limit", "strict", help="Fail if the text can't fill the vocabulary.")
@click.option("--workers", type=click.IntRange(1), metavar="N", help="Default: one for each core.")
@click.option("--overwrite", is_flag=True, help="Discard the work of a stopped command.")
def command(
    manifest: str,
    beam_args: Sequence[str],
    tokenizer_path: str | None,
    log_file: str,
    workers: int | None,
    overwrite: bool,
    **recipe: Any,
) -> None:
    """Shard the datasets of a nested_learning mixture file. The tokenizer is trained first if it is missing."""
    check_options([manifest, *beam_args] if manifest.startswith("-") else beam_args)
    mixture = read_mixture(manifest)
    check_log_file(log_file)
    entries = mixture.datasets
    sources = [source_of(entry, number) for number, entry in enumerate(entries)]
    usual_name = f"spm_{recipe['vocab_size']}_{recipe['model_type']}.model"
    tokenizer = tokenizer_path or join(mixture.tokenizer_output_dir, usual_name)
    if tokenizer.endswith(".model"):
        train_if_missing(tokenizer, entries, sources, recipe, workers)
    stats = [
        shard(entry, source, tokenizer, workers=workers, overwrite=overwrite, beam_args=beam_args)
        for entry, source in zip(entries, sources, strict=True)
    ]
    write_log(log_file, {"manifest": redact_urls(manifest), "stats": stats})
    for entry in entries:
        remove_run(Folder.at(join(entry.shards_folder, TOKENS)))
    print_line(f"Statistics: {redact_urls(log_file)}")


if __name__ == "__main__":
    main(command)
