"""The end of a run: checking that nothing is missing, cleaning up, and writing the card and the manifest.

This runs as the pipeline's last step and not in the launcher, because a Dataflow template's launcher exits at once.
"""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

import orjson
import pyarrow as pa
import xxhash

import beam_tok
from beam_tok.block import NO_LOSS, NO_TOKENS, SPLITS, TAIL, TOO_MANY_TOKENS, BlockKey, Counts
from beam_tok.errors import InputError, RunError, listed
from beam_tok.output.by_language import language_totals
from beam_tok.output.card import dataset_card, with_patterns
from beam_tok.output.folder import BAD_RECORDS, CARD, MANIFEST, TEMPORARY, TOKENIZER, Folder, digest_of
from beam_tok.output.manifest import (
    Carried,
    Manifest,
    Shard,
    SourceReport,
    SplitTotals,
    StoredFile,
    Totals,
    format_version,
)
from beam_tok.output.ownership import RunRecord, is_our_manifest
from beam_tok.output.reader import Output, read_tokenizer
from beam_tok.output.receipts import Receipt, Summed, step_reports, sum_if_counted, summed, totals_of, written_twice
from beam_tok.pipeline.own_steps import MASKED_BY_USER
from beam_tok.pipeline.plan.changes import replaced_between_readings
from beam_tok.pipeline.plan.crawl_urls import kept_fields
from beam_tok.pipeline.plan.workspace import REGROUPED
from beam_tok.pipeline.saving import CARRIED
from beam_tok.pipeline.worker import Worker
from beam_tok.storage import absolute

DEFAULT_BAD_SHARE = 0.1
_FEW_BAD_RECORDS = 5  # up to this many never exceed the default share
_ADVICE = {
    TAIL: "lower pack.seq_len or set pack.tail: pad",
    NO_TOKENS: "use a tokenizer that covers the text",
    TOO_MANY_TOKENS: "raise tokenizer.max_tokens or set tokenizer.overflow: split",
    NO_LOSS: "see that each document has something to learn, and has it within tokenizer.max_tokens",
}


def receipt_row(receipt: Receipt) -> Iterator[pa.Table]:
    """Yield a receipt as a table for a shuffle, with a number in the column `block` that its copies share."""
    number = pa.array([xxhash.xxh3_64_intdigest(receipt.key.name.encode())], pa.uint64())
    yield pa.table({"block": number, "receipt": [zlib.compress(receipt.model_dump_json().encode(), 1)]})


def sum_receipts(_: int, tables: Iterable[pa.Table]) -> Iterator[Summed]:
    packed = (receipt for table in tables for receipt in table["receipt"].to_pylist())
    yield summed(Receipt.model_validate_json(zlib.decompress(receipt)) for receipt in packed)


def finish(worker: Worker, receipts: Iterable[Receipt | Summed]) -> Iterator[Manifest]:
    """Make the manifest from the receipts of all blocks, and write it last, since it marks the output as finished."""
    folder, total = worker.folder, summed(receipts)
    ordered = _in_order(worker, total.receipts)
    record = RunRecord.read(folder)
    manifest = _manifest(worker, ordered, total.counts, record)
    _check_totals(manifest)
    _check_input(worker)
    folder.guard()
    _check_files(worker, manifest, record)
    _remove_other_receipts(worker, ordered)
    card, manifest_json = (
        dataset_card(manifest).encode(),
        orjson.dumps(manifest.model_dump(mode="json"), option=orjson.OPT_INDENT_2),
    )
    old_card, old_manifest_json = folder.read_if_present(CARD), folder.read_if_present(MANIFEST)
    if old_manifest_json and not is_our_manifest(old_manifest_json):
        raise RunError(f"{folder.url_of(MANIFEST)} is not beam-tok's. Move it, then run the same command again.")
    replace(record, data=()).with_files({CARD: card, MANIFEST: manifest_json}).write()
    folder.remove_folder(worker.workspace.path("scratch"))
    worker.job.spill_folder.remove_folder("")
    restored = with_patterns(old_card or b"")
    folder.update(CARD, card if not restored or record.is_ours(CARD, restored) else restored)
    folder.update(MANIFEST, manifest_json)
    worker.workspace.end_append()
    if worker.plan.appends:
        worker.workspace.remove_other_decisions(worker.plan)
    folder.remove_if_empty(TEMPORARY)
    yield manifest


def _in_order(worker: Worker, receipts: Iterable[Receipt]) -> list[Receipt]:
    """Return each block's receipt once, in the order of the corpus. Raise an error if a block has none."""
    by_key: dict[tuple[BlockKey, bool], Receipt] = {}
    for receipt in receipts:
        if by_key.setdefault((receipt.key, receipt.made_from == REGROUPED), receipt) is not receipt:
            raise written_twice(receipt.key)

    def needed(key: BlockKey, is_bucket: bool) -> Receipt:
        if (key, is_bucket) not in by_key:
            raise RunError(
                f"Block {key.name} was never written, so there is no manifest. A step of your own must pass on "
                "every block, even an empty one, and every source needs ReadDocuments or ToBlocks."
            )
        return by_key[key, is_bucket]

    ordered = []
    for name, source in worker.plan.written_sources.items():
        for unit in range(source.units):
            ordered.append(needed(BlockKey(name, unit, 0), False))
            while not ordered[-1].last:
                ordered.append(needed(BlockKey(name, unit, ordered[-1].key.part + 1), False))
    buckets = range(worker.buckets.count if worker.plan.regroups else 0)
    return ordered + [needed(worker.buckets.key_of(bucket), True) for bucket in buckets]


def _split_totals(shards: list[Shard]) -> SplitTotals:
    return SplitTotals(
        documents_written=sum(shard.documents for shard in shards),
        tokens=sum(shard.tokens for shard in shards),
        padding=sum(shard.padding for shard in shards),
        sequences=sum(shard.rows for shard in shards),
        tokens_with_loss=sum_if_counted(shard.tokens_with_loss for shard in shards),
    )


def _has_loss_mask(worker: Worker, shards: list[Shard]) -> bool:
    """Return whether the shards have a loss mask. Raise an error if one that should have it doesn't."""
    bare = [shard.path for shard in shards if shard.tokens_with_loss is None]
    if bare and (worker.plan.has_loss_mask or len(bare) < len(shards)):
        raise RunError(
            f"The output masks its loss, but {bare[0]} has no mask, so there is no manifest. "
            "Give every Pack the same loss_mask, and don't change rows after Pack."
        )
    return len(bare) < len(shards)


def _carried(worker: Worker, counts: Counts, name: str) -> Carried | None:
    """Describe the saved documents that a source of stored tokens took over, if it did."""
    if not (worker.config.save_documents and worker.plan.sources[name].bytes_per_token):
        return None
    source = worker.config.source(name)
    origins = Output(Folder(absolute(source.path[0]), worker.reader(name).storage)).manifest.saved_by
    origin = next(each for each in origins if each["name"] == source.subset)
    settings = {key: origin.get(key) for key in ("chat", "prompt", "completion")}
    return Carried(documents=counts[name, CARRIED], settings=settings)


def _source_report(worker: Worker, counts: Counts, name: str) -> SourceReport:
    totals = totals_of(counts, name)
    report = SourceReport(
        **totals,
        steps=step_reports(counts, name),
        masks_loss=worker.plan.masks_loss(name) or counts[name, MASKED_BY_USER] > 0,
        has_windows=worker.plan.sources[name].holds_windows or totals["documents_split"] > 0,
        carried=_carried(worker, counts, name),
    )
    _check_bad_share(worker, name, counts[name, "bad_records"], report.documents_read - report.without_document.total())
    return report


def _manifest(worker: Worker, receipts: list[Receipt], counts: Counts, record: RunRecord) -> Manifest:
    shards = sorted((shard for receipt in receipts for shard in receipt.shards), key=lambda shard: shard.split)
    by_split = {split: [shard for shard in shards if shard.split == split] for split in SPLITS}
    everything = _split_totals(shards)
    config = worker.config.model_dump(
        mode="json", exclude={"storage_options": True, "sources": {"__all__": {"storage_options"}}}
    )
    for stored, source in zip(config["sources"], worker.config.sources, strict=True):
        stored["filter"] = source.filter and worker.config.filter_for(source).model_dump(mode="json")
        stored["keep_columns"] = stored["keep_columns"] or kept_fields(worker.plan, source.name)
    is_masked = _has_loss_mask(worker, shards)
    manifest = Manifest(
        format_version=format_version(is_masked),
        beam_tok_version=beam_tok.__version__,
        config=config,
        tokenizer=worker.tokenizer if worker.config.tokenizes else None,
        totals=Totals(**totals_of(counts), padding=everything.padding, sequences=everything.sequences),
        sources={name: _source_report(worker, counts, name) for name in worker.plan.written_sources},
        splits={split: _split_totals(own) for split, own in by_split.items() if own},
        languages=language_totals(counts),
        inherits_cut_documents=worker.plan.inherits_cut_documents,
        has_labels=is_masked,
        shards=shards,
        files=[stored for receipt in receipts for stored in receipt.files],
        tokenizer_files=list(_tokenizer_files(record)) if worker.config.tokenizes else [],
    )
    for name, step in worker.plan.deciding.items():
        manifest = step.report(manifest, counts, worker.chain.corpus(name))
    for name, reference in manifest.against.items():
        _check_bad_share(worker, name, reference.bad_records, reference.documents_compared + reference.bad_records)
    return manifest


def _tokenizer_files(record: RunRecord) -> Iterator[StoredFile]:
    """Yield the tokenizer's files that we wrote, and that are unchanged since."""
    for path in sorted(path for path in record.digests if path.startswith(f"{TOKENIZER}/")):
        if (content := record.folder.read_if_present(path)) and record.is_ours(path, content):
            yield StoredFile(path=path, bytes=len(content), digest=digest_of(content))


def _check_bad_share(worker: Worker, name: str, bad: int, read: int) -> None:
    """Raise an error if too many records are bad. `read` doesn't count the records that held no document."""
    share = worker.config.max_bad_share
    if bad > (max(DEFAULT_BAD_SHARE * read, _FEW_BAD_RECORDS) if share is None else share * read):
        where = f"They are listed in {worker.folder.url_of(BAD_RECORDS)}"
        if worker.config.is_reference(name):
            where = "With on_bad_record: fail, the first is named"
        raise InputError(
            f'{bad:,} of the {read:,} records of source "{name}" are bad, which is more than '
            f"{DEFAULT_BAD_SHARE if share is None else share:.2%}. {where}. "
            "Correct them, or raise max_bad_share and run the same command again."
        )


def _check_totals(manifest: Manifest) -> None:
    """Raise an error if no document was written, or if a document or a token is unaccounted for."""
    totals = manifest.totals
    if not totals.documents_written:
        reasons = listed(f"{number:,} {reason}" for reason, number in Counter(totals.dropped).most_common())
        advice = next((fix for reason, fix in _ADVICE.items() if reason in totals.dropped), "loosen the filters")
        raise RunError(
            f"No document is left to write: {totals.documents_read:,} were read; dropped: {reasons}. "
            f"Check the input and text_field, or {advice}."
        )
    came, went = (
        totals.documents_read + totals.documents_repeated,
        totals.documents_written + sum(totals.dropped.values()),
    )
    if came != went or totals.tokens != sum(shard.tokens for shard in manifest.shards):
        raise RunError(
            f"The counts don't add up: {came:,} documents came in and {went:,} went out, or the shards hold other than "
            f"{totals.tokens:,} tokens. Don't change rows after Pack; then start over with --overwrite."
        )


def _check_input(worker: Worker) -> None:
    """Raise an error if an input file had different content in two passes.

    A worker's own check misses a file that was replaced by one of the same size and time.
    """
    if replaced := replaced_between_readings(worker.workspace, worker.workspace.units(worker.plan)):
        raise InputError(f"{listed(replaced, 3)} changed while the run read it. Start over with --overwrite.")


def _check_files(worker: Worker, manifest: Manifest, record: RunRecord) -> None:
    """Check that every file in the manifest is there with its size, and remove ours that it doesn't list."""
    if manifest.tokenizer:
        read_tokenizer(worker.folder, manifest.tokenizer)
    present = worker.folder.data_sizes()
    for stored in (*manifest.shards, *manifest.files):
        if present.pop(stored.path, None) != stored.bytes:
            raise RunError(f"{worker.folder.url_of(stored.path)} was removed or replaced. Run the same command again.")
    worker.folder.remove_all(record.data_files_among(present, manifest))


def _remove_other_receipts(worker: Worker, receipts: list[Receipt]) -> None:
    """Remove the receipts of blocks that no longer exist, because an input file was corrected."""
    if worker.job.resumes:
        current = {worker.workspace.receipt_path(receipt.key, receipt.made_from) for receipt in receipts}
        worker.folder.remove_all(worker.folder.sizes(worker.workspace.path("receipts")).keys() - current)
