"""Publishing a block's files, and then its receipt."""

import pyarrow as pa
import pyarrow.compute as pc

from beam_tok.blocks import VALIDATION, Block
from beam_tok.errors import RunError
from beam_tok.shards.folder import MANIFEST, digest_of
from beam_tok.shards.manifest import StoredFile
from beam_tok.shards.parquet import describe_shard, shard_bytes
from beam_tok.shards.receipts import Receipt
from beam_tok.steps.job import Worker


def _by_split(rows: pa.Table) -> dict[str, pa.Table]:
    if not len(rows):
        return {}
    if "seq_lengths" not in rows.column_names:
        raise RunError("WriteShards takes packed rows. Put Tokenize and Pack before it.")
    train = len(rows) - pc.sum(rows[VALIDATION]).as_py()  # train rows come first
    sides = {"train": rows[:train], "validation": rows[train:]}
    return {split: side.drop_columns([VALIDATION]) for split, side in sides.items() if len(side)}


def write_block(worker: Worker, block: Block) -> Receipt:
    """Writing the same block again, even at the same time, gives the same files."""
    contents: dict[str, bytes | memoryview] = dict(block.side_files)
    files = [StoredFile(path=path, bytes=len(content), digest=digest_of(content)) for path, content in contents.items()]
    shards = []
    for split, rows in _by_split(block.table).items():
        path, content = f"{split}/{block.key.name}.parquet", shard_bytes(rows)
        contents[path] = content
        shards.append(describe_shard(path, split, rows, content))
    _publish(worker, contents)
    receipt = Receipt(
        key=block.key,
        last=block.last,
        made_from=block.made_from,
        tokenizer=worker.tokenizer.sha256 if worker.config.tokenizes else None,
        counts=[(*name, number) for name, number in sorted(block.counts.items())],
        shards=shards,
        files=files,
    )
    worker.folder.write(worker.workspace.receipt_path(block.key, block.made_from), receipt.model_dump_json().encode())
    return receipt


def _publish(worker: Worker, contents: dict[str, bytes | memoryview]) -> None:
    worker.job.check_not_stopped()
    worker.workspace.check_owned()
    if worker.job.resumes:  # a finished output is being mended, and isn't finished meanwhile
        worker.once("unfinished", lambda: worker.folder.remove(MANIFEST))
    for path, content in contents.items():
        worker.folder.write(path, content)
    if not worker.workspace.is_owned():
        # Another run began while we wrote. It would notice a missing shard, but perhaps not a foreign one.
        for path in contents:
            worker.folder.remove(path)
        worker.workspace.check_owned()
