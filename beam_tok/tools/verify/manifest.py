"""Checking that an output's files are those that its manifest lists, and that the manifest's numbers add up."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import orjson
import pyarrow as pa
import pyarrow.compute as pc

from beam_tok.block import (
    BAD_RECORD_REASONS,
    BY_MIX,
    BY_TOKENIZING,
    DROPPED,
    EMPTY_TEXT,
    LANGUAGE,
    TAIL,
    TOO_LONG,
    TOO_SHORT,
    UNSAVED_DROPS,
    USER_STEP,
    WHERE,
    Counts,
    means_no_document,
)
from beam_tok.output.folder import BAD_RECORDS, CARD, DOCUMENTS, DROPPED_DOCUMENTS, MANIFEST, TOKENIZER, digest_of
from beam_tok.output.manifest import Manifest, Shard, SourceReport, SourceTotals, StoredFile
from beam_tok.output.ownership import RunRecord
from beam_tok.output.parquet import open_parquet
from beam_tok.output.receipts import WITH_LOSS, sum_if_counted, totals_of
from beam_tok.pipeline.plan.workspace import is_being_appended_to
from beam_tok.pipeline.steps import of_source
from beam_tok.tokens.engines import load_reference
from beam_tok.tools.inspect.output import InspectedOutput
from beam_tok.tools.verify.shard import (
    MOVE_IT,
    RUN_AGAIN_FOR_TOKENIZER,
    Contents,
    Problem,
    check_shard,
    differences,
    is_kept_type,
    names_to_check,
)

SAVED = "documents_saved"

_BLOCK_FILE = re.compile(r"[^/]+/[^/]+-\d{5,}-\d{3,}\.(parquet|jsonl)")


def check_file(output: InspectedOutput, stored: StoredFile) -> Contents:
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


def _read(output: InspectedOutput, path: str, digest: str) -> bytes | str:
    """Return the file's content, or a string that says what is wrong with it."""
    try:
        content = output.folder.storage.read_if_present(output.folder.url_of(path))
    except OSError as error:
        return f"can't be read: {error.strerror or error}"
    if content is None:
        return "is missing"
    return content if digest_of(content) == digest else "doesn't match its checksum in the manifest"


def _check_side_file(stored: StoredFile, content: bytes, output: InspectedOutput) -> Contents:
    folder = stored.path.partition("/")[0]
    if folder == BAD_RECORDS:
        source, _ = stored.unit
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


def check_tokenizer(output: InspectedOutput) -> list[Problem]:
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


def check_listing(output: InspectedOutput) -> Iterator[Problem]:
    listed = Counter(stored.path for stored in (*output.manifest.shards, *output.manifest.files))
    yield from (Problem(MANIFEST, f"lists {path} {times} times") for path, times in listed.items() if times > 1)
    # Hidden files such as .DS_Store do no harm, since readers ignore them.
    extra = sorted(
        path for path in output.folder.data_sizes().keys() - listed if path.endswith(".parquet") or "/." not in path
    )
    ours = RunRecord.read(output.folder).paths() if extra else set()
    if ours and is_being_appended_to(output.folder):
        extra = [path for path in extra if path not in ours]
    for path in extra:
        problem = Problem(path, "is not in the manifest")
        yield problem if path in ours else replace(problem, fix=MOVE_IT)


def check_companions(output: InspectedOutput) -> Iterator[Problem]:
    """Check the tokenizer's other files. The dataset card only has to exist, since the user may edit it."""
    info = output.manifest.tokenizer
    for stored in output.manifest.tokenizer_files:
        is_main = info and stored.path == f"{TOKENIZER}/{info.file}"
        if not is_main and isinstance(fault := _read(output, stored.path, stored.digest), str):
            yield Problem(stored.path, fault, RUN_AGAIN_FOR_TOKENIZER)
    if not output.folder.exists(CARD):
        yield Problem(CARD, "is missing")


_DROPS_AFTER_SAVING = (*BY_MIX, *BY_TOKENIZING, TAIL)
_FILTER_REASONS = (TOO_SHORT, TOO_LONG, LANGUAGE)


def manifest_faults(manifest: Manifest) -> Iterator[str]:
    parts: dict[str, SourceTotals] = {f"sources.{name}": source for name, source in manifest.sources.items()}
    for name, part in {**parts, "totals": manifest.totals}.items():
        came, went = part.documents_read + part.documents_repeated, part.documents_written + sum(part.dropped.values())
        if came != went:
            yield f"{name}: {came:,} documents were read or repeated, but {went:,} were written or dropped"
    sums = {key: _added([getattr(part, key) for part in parts.values()]) for key in SourceTotals.model_fields}
    yield from _under("totals, summed over the sources", differences(sums, dict(manifest.totals)))
    if manifest.tokenizer:
        yield from _under("totals, summed over the shards", differences(_sums(manifest.shards), dict(manifest.totals)))
    for split in sorted({*manifest.splits, *(shard.split for shard in manifest.shards)}):
        sums = _sums([shard for shard in manifest.shards if shard.split == split])
        stated = dict(manifest.splits[split]) if split in manifest.splits else {}
        yield from _under(f"splits.{split}, summed over its shards", differences(sums, stated))
    if manifest.mix:
        by_value = sum(value.tokens_wanted for value in manifest.mix.values.values())
        if by_value != (by_source := sum(source.tokens_wanted or 0 for source in manifest.sources.values())):
            yield f"mix: tokens_wanted adds up to {by_value:,} over its values, but to {by_source:,} over the sources"


def content_faults(output: InspectedOutput, counts: Counts) -> Iterator[str]:
    """Compare each source's numbers in the manifest with `counts`, which were counted in the files."""
    manifest = output.manifest
    for name in sorted({*manifest.sources, *(source for source, _ in counts)}):
        source, held = manifest.sources.get(name, SourceReport()), totals_of(+counts, name)
        found: dict[str, object] = {"documents_written": counts[name, SAVED]}
        if manifest.tokenizer:
            found = {key: held[key] for key in ("documents_written", "documents_cut", "tokens", WITH_LOSS, "lengths")}
        if source.tokens_reached is not None:
            found["tokens_reached"] = counts[name, "train_tokens"]
        faults = differences(found, dict(source))
        faults += _saved_faults(output, source, counts[name, SAVED]) + _drop_faults(output, name, held["dropped"])
        yield from _under(f"sources.{name}, counted in the files", faults)


def _has_only_our_steps(output: InspectedOutput) -> bool:
    """Tell whether the plan shows that no pipeline of the user's made the output.

    A document that such a pipeline drops may have been saved as kept, and is not saved as dropped.
    """
    return bool(output.plan and not output.plan.is_users_pipeline)


def _saved_faults(output: InspectedOutput, source: SourceReport, saved: int) -> list[str]:
    if output.settings.save_documents is not True:
        return []
    later_drops = sum(source.dropped.get(reason, 0) for reason in _DROPS_AFTER_SAVING)
    expected = source.documents_written + later_drops - source.documents_repeated
    expected = source.carried.documents if source.carried else expected
    if saved > expected and not _has_only_our_steps(output):
        return []
    return differences({"the number of saved documents": saved}, {"the number of saved documents": expected})


def _drop_faults(output: InspectedOutput, name: str, held: dict[str, int]) -> list[str]:
    """Check that the files hold each drop that the run saves or lists, and no others."""
    stated = output.manifest.sources.get(name, SourceReport()).dropped
    reasons = {*held, *(reason for reason in stated if _is_stored(reason, output, name))}
    if not _has_only_our_steps(output):  # then these may also be of documents that a step removed without a reason
        reasons -= {reason for reason in (EMPTY_TEXT, USER_STEP) if held.get(reason, 0) <= stated.get(reason, 0)}
    return differences(
        {f"dropped.{reason}": held.get(reason, 0) for reason in sorted(reasons)},
        {f"dropped.{reason}": stated.get(reason, 0) for reason in reasons},
    )


def _is_stored(reason: str, output: InspectedOutput, source: str) -> bool:
    if reason in BAD_RECORD_REASONS and output.settings.on_bad_record == "skip":
        return True
    if not output.settings.save_dropped or reason in (*UNSAVED_DROPS, TAIL):
        return False
    if reason in _FILTER_REASONS:
        return True
    steps = output.manifest.sources[source].all_steps
    is_ours = reason.startswith(WHERE) or any(reason in step.dropped for step in steps)
    if not is_ours and means_no_document(reason):
        return False
    return (is_ours or _has_only_our_steps(output)) and _holds_text(output, source)


def _holds_text(output: InspectedOutput, name: str) -> bool:
    """Tell whether a source is known to hold text. A source of stored tokens has none to save when it is dropped."""
    if output.plan and name in output.plan.sources:
        return not output.plan.sources[name].bytes_per_token
    if reports := output.manifest.sources[name].steps:  # stored tokens skip the steps that need text
        own = of_source(output.steps, name)
        return any(own[report.name].step.needs_text for report in reports if report.name in own)
    from_hub = any(source.dataset for source in output.settings.sources if source.name == name)
    return from_hub or bool(output.settings.save_documents)


def _sums(shards: Sequence[Shard]) -> dict[str, object]:
    keys = {"documents_written": "documents", "tokens": "tokens", "padding": "padding", "sequences": "rows"}
    sums: dict[str, object] = {total: sum(getattr(shard, key) for shard in shards) for total, key in keys.items()}
    return sums | {WITH_LOSS: sum_if_counted(shard.tokens_with_loss for shard in shards)}


def _added(values: list) -> object:
    if values and isinstance(values[0], dict):
        return dict(sum(map(Counter, values), Counter()))
    return sum_if_counted(values)


def _under(heading: str, faults: list[str]) -> list[str]:
    return [f"{heading}: {fault}" for fault in faults]
