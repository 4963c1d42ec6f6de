"""Shard a mixture file of the nested_learning project, unchanged, into that project's .npy files and statistics.

    python pipelines/mixture.py configs/data/mixture.yaml --tokenizer-path spm.model --log-file stats.json

This does the work of that project's train_tokenizer.py and process_mixture.py. Each entry's output_dir gets int32
files named shard_00000.npy and so on. Documents are joined with one EOS after each and no BOS, and only the last
partial sequence is dropped. The log's `tokens` include the dropped ones. A stopped command resumes, and a finished one
starts again. Unknown options go to Beam, but only the local runner has been tried.

The keys of an entry in `datasets` are below, and the class `Entry` has their defaults.

    name                 for the log
    dataset              a Hub dataset; or text (one document a line), json, csv, parquet or arrow, with data_files
    subset               the Hub dataset's config
    split                if the dataset lacks it: train, validation, test, and then the first
    data_files           a path, glob or URL, a list of them, or a mapping by split
    text_column          the field with the text
    seq_len              the columns of a file
    sequences_per_shard  the rows of a file
    output_dir           a folder or URL; data/shards/NAME by default
    eos_id               -1 is the tokenizer's own
    max_records          read only the first N records; null or 0 reads all
    sample_limit         a new tokenizer is trained on a sample of the first N records; 0 or less means all

The result differs from that of the project's own scripts in these ways:

- A blank document is skipped, where they write a lone EOS. It counts towards max_records, unless it is a blank line
  of a text file.
- A record that has no text in the text column stops the run.
- Files are read in sorted order, whatever the order of data_files.
- A newly trained tokenizer is not the one that their script would give. To keep your ids, pass your existing model.
- Shards that their scripts left in an output_dir are not replaced, so move them first.
"""

import contextlib
import difflib
import hashlib
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Self

import click
import fsspec
import orjson
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError, model_validator

import beam_tok
from beam_tok import ConfigError, RunError, print_line, redact_urls

logger = logging.getLogger("beam_tok.mixture")

# The loaders of `datasets` that read data_files, and our format for each. JSON's kind is told by the file's name.
LOADERS = {"text": "text", "json": None, "csv": "csv", "parquet": "parquet", "arrow": "arrow"}
USUAL_SPLITS = ("train", "validation", "test")
TOKENS = ".beam_tok_tokens"  # the folder in an output_dir that holds the run, so that a stopped command resumes
LARGEST_LOG = 4_000_000  # bytes

Text = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
Files = Text | list[Text]


class Entry(BaseModel):
    model_config = ConfigDict(extra="allow")

    name: Text
    dataset: Text
    subset: Text | None = None
    split: Text = "train"
    data_files: Files | dict[str, Files] | None = None
    text_column: Text = "text"
    seq_len: Annotated[PositiveInt, Field(le=2**24)] = 2048
    sequences_per_shard: PositiveInt = 1024
    output_dir: Text | None = None
    eos_id: int = -1
    max_records: NonNegativeInt | None = None
    sample_limit: int | None = 100_000

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.dataset in LOADERS and not self.data_files:
            raise ValueError(f'"dataset: {self.dataset}" reads files; name them in data_files')
        return self

    @property
    def shards_folder(self) -> str:
        return self.output_dir or f"data/shards/{self.name}"

    @property
    def tokens_folder(self) -> str:
        return f"{self.shards_folder.rstrip('/')}/{TOKENS}"


class Mixture(BaseModel):
    datasets: Annotated[list[Entry], Field(min_length=1)]
    tokenizer_output_dir: Text = "artifacts/tokenizer"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f' Did you mean "{nearest[0]}"?' if nearest else ""


def locate(path: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return the file system of a path or URL, and the absolute path within it."""
    return fsspec.url_to_fs(path)


def read_mixture(url: str) -> Mixture:
    path, given = redact_urls(url), beam_tok.read_yaml(url)
    try:
        mixture = Mixture.model_validate(given if isinstance(given, dict) else {"datasets": given})
    except ValidationError as error:
        first = error.errors()[0]
        key, problem = ".".join(map(str, first["loc"][:3])), first["msg"].removeprefix("Value error, ")
        raise ConfigError(f"{path}: {key}: {problem}. The keys are listed at the top of mixture.py.") from None
    folders: dict[str, str] = {}
    for entry in mixture.datasets:
        if (folder := os.path.normpath(locate(entry.shards_folder)[1])) in folders:
            raise ConfigError(f'{path}: "{folders[folder]}" and "{entry.name}" share an output_dir. Give each its own.')
        folders[folder] = entry.name
        for key in entry.model_extra or ():
            name = re.split(r"[:=]", key)[
                0
            ]  # without a space after the colon, YAML takes the value for part of the key
            logger.warning(
                f'{path}: the key "{name}" of "{entry.name}" is ignored.{did_you_mean(name, Entry.model_fields)}'
            )
    return mixture


def source_of(entry: Entry, number: int) -> dict[str, Any]:
    """Return the entry as a source. Its name is numbered, since entries may have any name, even the same."""
    name = f"{number}-{re.sub(r'[^A-Za-z0-9.-]', '_', entry.name)[:60]}"
    source = {"name": name, "text_field": entry.text_column, "document": "line"}
    files = entry.data_files
    if isinstance(files, dict):
        files = files[next(split for split in (entry.split, *USUAL_SPLITS, *files) if split in files)] if files else []
    if entry.dataset in LOADERS:
        return {**source, "path": files, "format": LOADERS[entry.dataset]}
    hub = {"dataset": entry.dataset, "subset": entry.subset, "data_files": files}
    return {**source, **hub, "split": None if files else hub_split(entry)}


def hub_split(entry: Entry) -> str | None:
    """Return the entry's split, else the first usual one that the dataset has. None leaves the choice to the run."""
    for split in dict.fromkeys((entry.split, *USUAL_SPLITS)):
        try:
            beam_tok.resolve_dataset(entry.dataset, subset=entry.subset, split=split)
        except ConfigError:  # if more than the split is wrong, the run says so
            continue
        if split != entry.split:
            logger.warning(f'{entry.dataset} has no split "{entry.split}", so "{split}" is read.')
        return split
    return None


def train_if_missing(
    path: str, entries: list[Entry], sources: list[dict[str, Any]], recipe: dict[str, Any], workers: int | None
) -> None:
    files, place = locate(path)
    if files.exists(place):
        return
    print_line(f"{redact_urls(path)} is missing, so it is trained first.", err=True)
    # The first records, not a sample of all: that would read the whole of a dataset like FineWeb.
    limits = [max(entry.sample_limit or 0, 0) or None for entry in entries]
    limited = [{**source, "limit": limit} for source, limit in zip(sources, limits, strict=True)]
    with beam_tok.showing_progress() as report:
        config = {"sources": limited, "tokenizer": {"train": recipe}}
        beam_tok.train_tokenizer(config, to=path, workers=workers, on_progress=report)


def shard(entry: Entry, source: dict[str, Any], tokenizer: str, **launch: Any) -> dict[str, Any]:
    """Write an entry's .npy files, and return its statistics."""
    config = {
        "sources": [{**source, "limit": entry.max_records or None}],
        "output": entry.tokens_folder,
        # Without a pad id, the export joins the documents end to end and drops only the last partial sequence.
        "tokenizer": {
            "path": tokenizer,
            "bos": "none",
            "eos": entry.eos_id if entry.eos_id >= 0 else "auto",
            "pad": "none",
        },
        "pack": {"strategy": "none", "seq_len": entry.seq_len},
    }
    with beam_tok.showing_progress() as report:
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
    skipped = ", ".join(f"{count:,} {reason}" for reason, count in totals.dropped.items()) or "none"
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


def record_of(log: str) -> str:
    """Return the path of the hidden file that holds the digests of our logs, since a log has no key to spare."""
    folder, _, name = log.rpartition("/")
    return f"{folder}/.{name}.beam_tok"


def digest_of(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def read_if_present(files: fsspec.AbstractFileSystem, path: str) -> bytes:
    return files.cat_file(path, 0, LARGEST_LOG) if files.exists(path) else b""


def check_log_file(path: str) -> None:
    """Raise an error if the file exists and is not an unedited log of this command."""
    with explaining_log_file(path):
        files, log = locate(path)
        content = read_if_present(files, log)
        if content and digest_of(content) not in read_if_present(files, record_of(log)).split():
            raise ConfigError(
                f"{redact_urls(path)} is not a log that this command wrote, or was edited since, so it is not "
                "replaced. Move it, or give another --log-file."
            )


def write_log(path: str, statistics: dict[str, Any]) -> None:
    check_log_file(path)
    content = orjson.dumps(statistics, option=orjson.OPT_INDENT_2)
    with explaining_log_file(path):
        files, log = locate(path)
        # The old log's digest stays in the record, in case the command stops before the new log is written.
        digests = [digest_of(each) for each in (read_if_present(files, log), content) if each]
        write_whole(files, record_of(log), b"\n".join(digests))
        write_whole(files, log, content)


def write_whole(files: fsspec.AbstractFileSystem, path: str, content: bytes) -> None:
    """Write a file so that it is never seen half written. An object store does that by itself."""
    if "file" not in files.protocol:
        files.pipe_file(path, content)
        return
    target = os.path.realpath(path)  # a symbolic link stays one
    temporary = f"{target}.{os.getpid()}.tmp"
    files.makedirs(os.path.dirname(target), exist_ok=True)
    files.pipe_file(temporary, content)
    os.replace(temporary, target)


@contextlib.contextmanager
def explaining_log_file(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"Can't write {redact_urls(path)}: {error}. Give a --log-file that can be written.") from None


def check_options(others: Sequence[str]) -> None:
    """Check Beam's options now, so that a misspelled one stops the command before the tokenizer is trained."""
    try:
        beam_tok.pipeline_options(others)
    except ConfigError as error:
        own = [flag for parameter in command.params for flag in parameter.opts if flag[0] == "-"]
        if (unknown := re.match(r"Unknown option ([\w-]+)", str(error))) and (hint := did_you_mean(unknown[1], own)):
            raise ConfigError(f"{unknown[0]}.{hint}") from None
        raise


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
    if others := [manifest, *beam_args] if manifest.startswith("-") else beam_args:
        check_options(others)
    mixture = read_mixture(manifest)
    check_log_file(log_file)
    entries = mixture.datasets
    sources = [source_of(entry, number) for number, entry in enumerate(entries)]
    usual_name = f"spm_{recipe['vocab_size']}_{recipe['model_type']}.model"
    tokenizer = tokenizer_path or f"{mixture.tokenizer_output_dir.rstrip('/')}/{usual_name}"
    if tokenizer.endswith(".model"):
        train_if_missing(tokenizer, entries, sources, recipe, workers)
    stats = [
        shard(entry, source, tokenizer, workers=workers, overwrite=overwrite, beam_args=beam_args)
        for entry, source in zip(entries, sources, strict=True)
    ]
    write_log(log_file, {"manifest": redact_urls(manifest), "stats": stats})
    for entry in entries:
        beam_tok.remove_output(entry.tokens_folder)
    print_line(f"Statistics: {redact_urls(log_file)}")


if __name__ == "__main__":
    beam_tok.run_command(command)
