"""Writing a block: its receipt first, and then its shards and other files."""

from collections.abc import Iterator
from concurrent.futures import Future

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beam_tok.block import BY_LANGUAGE, VALIDATION, Block
from beam_tok.errors import RunError
from beam_tok.output.folder import MANIFEST, Folder, digest_of
from beam_tok.output.manifest import StoredFile
from beam_tok.output.ownership import (
    RunRecord,
    digests_in_receipts,
    is_covered_by_receipt,
    is_our_manifest,
    listed_in,
    manifest_if_sound,
)
from beam_tok.output.parquet import describe_shard, shard_bytes
from beam_tok.output.receipts import LENGTH, Receipt, is_step_count, read_receipt
from beam_tok.pipeline.plan.owner import read_owner, taken_over
from beam_tok.pipeline.worker import Worker
from beam_tok.storage import is_local
from beam_tok.storage.remote import in_background
from beam_tok.storage.store import to_checked_json

Contents = dict[str, bytes | memoryview]


def _by_split(rows: pa.Table) -> dict[str, pa.Table]:
    """Divide packed rows into the train and validation splits. An empty split is left out."""
    if not len(rows):
        return {}
    if "seq_lengths" not in rows.column_names:
        raise RunError("WriteShards takes packed rows. Put Tokenize and Pack before it.")
    train = len(rows) - pc.sum(rows[VALIDATION]).as_py()  # train rows come first
    sides = {"train": rows[:train], "validation": rows[train:]}
    return {split: side.drop_columns([VALIDATION]) for split, side in sides.items() if len(side)}


class WriteBehind:
    """Writes each block, and yields its receipt once its files are stored. An upload overlaps with the next block."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._uploads: list[tuple[Receipt, Future[None]]] = []

    def take(self, block: Block | Receipt) -> Iterator[Receipt]:
        if isinstance(block, Receipt):  # an earlier launch wrote this block
            yield block
            return
        receipt, contents = files_of(self._worker, block)
        self._worker.observe("document_tokens", _document_lengths(block))
        yield from self.flush()
        self._uploads.append((receipt, in_background(publish, self._worker, receipt, contents)))
        if is_local(self._worker.folder.url):
            yield from self.flush()

    def flush(self) -> Iterator[Receipt]:
        if self._uploads:
            receipt, upload = self._uploads.pop()
            upload.result()
            count_written(self._worker, receipt)
            yield receipt


def _document_lengths(block: Block) -> list[int]:
    """Return the number of tokens of each document in a packed block."""
    if not len(block):
        return []
    documents, lengths = (pc.list_flatten(block.array(name)).to_numpy() for name in ("doc_indices", "seq_lengths"))
    in_validation = block.values(VALIDATION)[pc.list_parent_indices(block.array("seq_lengths")).to_numpy()]
    totals = np.bincount(2 * documents.astype(np.int64) + in_validation, lengths).astype(np.int64)
    return list(totals[totals > 0].tolist())


def count_written(worker: Worker, receipt: Receipt) -> None:
    """Add a block that was just written to the runner's counters."""
    for _, name, number in receipt.counts:
        if not (name.startswith((LENGTH, BY_LANGUAGE)) or is_step_count(name)):
            worker.meter("", {name: number})
    for shard in receipt.shards:
        worker.meter("", {"shards": 1, "sequences": shard.rows, "padding": shard.padding})


def write_block(worker: Worker, block: Block) -> Receipt:
    """Write a block and return its receipt. Writing it again, even at the same time, gives the same files."""
    receipt, contents = files_of(worker, block)
    publish(worker, receipt, contents)
    return receipt


def files_of(worker: Worker, block: Block) -> tuple[Receipt, Contents]:
    """Return a block's receipt, and the content of each of its files by path."""
    contents: Contents = dict(block.side_files)
    files = [StoredFile(path=path, bytes=len(content), digest=digest_of(content)) for path, content in contents.items()]
    shards = []
    for split, rows in _by_split(block.table).items():
        path, content = f"{split}/{block.key.name}.parquet", shard_bytes(rows)
        contents[path] = content
        shards.append(describe_shard(path, split, rows, content))
    receipt = Receipt(
        key=block.key,
        last=block.last,
        made_from=block.made_from,
        tokenizer=worker.tokenizer.sha256 if worker.config.tokenizes else None,
        counts=[(*name, number) for name, number in sorted(block.counts.items())],
        shards=shards,
        files=files,
    )
    return receipt, contents


def publish(worker: Worker, receipt: Receipt, contents: Contents) -> None:
    """Write the receipt and then the files, so that a kill leaves no file of ours unrecorded.

    A resumed run trusts a receipt only if its files are there with the digests that it gives.
    """
    folder, receipt_path = worker.folder, worker.workspace.receipt_path(receipt.key, receipt.made_from)
    for path in filter(folder.exists, contents):
        _check_ours(worker, path, contents[path], receipt_path)
    earlier = read_receipt(folder, receipt_path) if worker.job.resumes else None
    if worker.job.resumes and not worker.job.appends:
        worker.once("unfinished", lambda: _remove_manifest(folder))
    if earlier != receipt:
        for path in set(earlier.paths if earlier else ()) - contents.keys():  # its input was corrected since
            folder.remove(path)
        folder.write(receipt_path, to_checked_json(receipt))
    for path, content in contents.items():
        folder.write(path, content)
        if not is_local(folder.url):
            _take_back_if_late(worker, path, content)


def _remove_manifest(folder: Folder) -> None:
    """Remove the manifest of an output that is being repaired, so that it doesn't look finished meanwhile."""
    if is_our_manifest(folder.read_if_present(MANIFEST) or b""):
        folder.remove(MANIFEST)


def _check_ours(worker: Worker, path: str, content: bytes | memoryview, receipt_path: str) -> None:
    """Raise an error if the file that is already at `path` may not be replaced."""
    folder = worker.folder
    if is_covered_by_receipt(folder, path, receipt_path):
        return
    if path in worker.once("data without receipts", lambda: set(RunRecord.read(folder).data)):
        return
    there = folder.read_if_present(path) or b""
    if bytes(content[: len(there)]) != there:  # replacing a copy of this file, or of its start, loses nothing
        folder.guard()
        raise RunError(
            f"{folder.url_of(path)} is in the way, and beam-tok has no record of writing it. "
            "Move it, then run the same command again."
        )


def _take_back_if_late(worker: Worker, path: str, content: bytes | memoryview) -> None:
    """Remove an upload that arrived after another run took over the output, and raise an error.

    An upload can't be cancelled, and it may have replaced one of the other run's files. Then that run's manifest is
    removed too, so that its output doesn't look finished.
    """
    folder = Folder(worker.folder.url, worker.folder.storage)
    owner = read_owner(folder)
    if owner is None or owner.run == worker.job.run or folder.read_if_present(path) != bytes(content):
        return
    if digest_of(content) not in digests_in_receipts(folder, path) or folder.sizes(worker.workspace.path("receipts")):
        if path in listed_in(manifest_if_sound(folder)):
            folder.remove(MANIFEST)
        folder.remove(path)
    raise taken_over(folder)
