"""Whether the files of an output are those that its manifest lists."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import orjson
import pyarrow as pa
import pyarrow.compute as pc

from beam_tok.blocks import DROPPED
from beam_tok.inspection.output import Output
from beam_tok.plan.workspace import is_being_appended_to
from beam_tok.shards.folder import (
    BAD_RECORDS,
    CARD,
    DOCUMENTS,
    DROPPED_DOCUMENTS,
    MANIFEST,
    TOKENIZER,
    digest_of,
)
from beam_tok.shards.manifest import Shard, StoredFile
from beam_tok.shards.ownership import written_files
from beam_tok.shards.parquet import open_parquet
from beam_tok.tokenization.engines import load_reference
from beam_tok.verify.columns import is_kept_type, names_to_check
from beam_tok.verify.findings import MOVE_IT, RUN_AGAIN_FOR_TOKENIZER, Contents, Problem, differences
from beam_tok.verify.shard import check_shard

SAVED = "documents_saved"

_BLOCK_FILE = re.compile(r"[^/]+/[^/]+-\d{5,}-\d{3,}\.(parquet|jsonl)")


def unit_of(stored: StoredFile) -> tuple[str, str]:
    """The source and the unit's number in a file's name, unless its documents were regrouped."""
    source, unit, _ = stored.path.partition("/")[2].rsplit("-", 2)
    return source, unit


def check_file(output: Output, stored: StoredFile) -> Contents:
    if not _BLOCK_FILE.fullmatch(stored.path):
        return Contents(["is listed in the manifest, but is not named as beam-tok names its files"])
    content = _read(output, stored.path, stored.digest)
    if isinstance(content, str):
        return Contents([content])
    if faults := differences({"bytes": len(content)}, dict(stored)):
        return Contents(faults)
    try:
        if isinstance(stored, Shard):
            return check_shard(open_parquet(pa.BufferReader(content)), stored, output)
        return _check_side_file(stored, content, output)
    except (OSError, pa.ArrowException, ValueError, LookupError, TypeError) as error:
        return Contents([f"can't be decoded ({type(error).__name__}: {str(error).strip():.200})"])


def _read(output: Output, path: str, digest: str) -> bytes | str:
    """The file's content, or what is wrong with it."""
    try:
        content = output.folder.storage.read_if_present(output.folder.url_of(path))
    except OSError as error:
        return f"can't be read: {error.strerror or error}"
    if content is None:
        return "is missing"
    return content if digest_of(content) == digest else "differs from the manifest's digest"


def _check_side_file(stored: StoredFile, content: bytes, output: Output) -> Contents:
    folder = stored.path.partition("/")[0]
    if folder == BAD_RECORDS:
        source, _ = unit_of(stored)
        return Contents([], Counter((source, DROPPED + orjson.loads(line)["reason"]) for line in content.splitlines()))
    counts: Counter[tuple[str, str]] = Counter()
    if folder in (DOCUMENTS, DROPPED_DOCUMENTS):
        file = open_parquet(pa.BufferReader(content))
        kept = names_to_check(output, file.schema_arrow)
        types = {field.name: field.type for field in file.schema_arrow}
        if absent := [name for name in kept if not is_kept_type(types.get(name, pa.null()))]:
            return Contents([f"has no column {absent[0]} of plain values, though keep_columns names it"])
        for group in range(file.num_row_groups):
            table = file.read_row_group(group, use_threads=False)
            if any(table[name].null_count for name in ("id", "text", "source")):
                return Contents(["has a document without its id, text or source"])
            names = (
                pa.repeat(SAVED, len(table))
                if folder == DOCUMENTS
                else pc.binary_join_element_wise(DROPPED, table["reason"], "")
            )
            counts.update(zip(table["source"].to_pylist(), names.to_pylist(), strict=True))
    return Contents([], counts)


def check_tokenizer(output: Output) -> list[Problem]:
    info = output.manifest.tokenizer
    if info is None:
        return []
    path = f"{TOKENIZER}/{info.file}"
    content = _read(output, path, info.sha256)
    if isinstance(content, str):
        return [Problem(path, content)]
    try:
        vocab_size = load_reference(info.file, content, info.special_tokens).vocab_size + len(info.added_tokens)
    except Exception as error:  # `tokenizers` raises the base class
        return [Problem(path, f"can't be loaded: {error!s:.200}")]
    return [Problem(path, text) for text in differences({"vocab_size": vocab_size}, dict(info))]


def check_listing(output: Output) -> Iterator[Problem]:
    listed = Counter(stored.path for stored in (*output.manifest.shards, *output.manifest.files))
    yield from (Problem(MANIFEST, f"lists {path} {times} times") for path, times in listed.items() if times > 1)
    # Readers pass over the likes of .DS_Store.
    extra = sorted(path for path in output.sizes().keys() - listed if path.endswith(".parquet") or "/." not in path)
    ours = written_files(output.folder) if extra else set()
    if ours and is_being_appended_to(output.folder):
        extra = [path for path in extra if path not in ours]
    for path in extra:
        problem = Problem(path, "is not in the manifest")
        yield problem if path in ours else replace(problem, fix=MOVE_IT)


def check_companions(output: Output) -> Iterator[Problem]:
    """The tokenizer's settings, and the card, which is the user's to edit."""
    info = output.manifest.tokenizer
    for stored in output.manifest.tokenizer_files:
        is_main = info and stored.path == f"{TOKENIZER}/{info.file}"
        if not is_main and isinstance(fault := _read(output, stored.path, stored.digest), str):
            yield Problem(stored.path, fault, RUN_AGAIN_FOR_TOKENIZER)
    if not output.folder.exists(CARD):
        yield Problem(CARD, "is missing")
