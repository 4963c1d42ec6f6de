"""Making masked tokens and outputs, and reading masks back by the format's description."""

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import beam_tok
from beam_tok.block import Tokens
from tests.support import Output, documents_in, tokenizer_folder


def tokens_of(documents):
    """Each document is a list of (id, loss)."""
    flat = np.array([pair for document in documents for pair in document], np.int32).reshape(-1, 2)
    return Tokens.from_lengths(flat[:, 0].copy(), list(map(len, documents)))._replace(loss=flat[:, 1].astype(bool))


def pairs_of(tokens):
    return [
        list(zip(ids.tolist(), tokens.mask_of(row).tolist(), strict=True)) for row, ids in enumerate(tokens.split())
    ]


def mask_for(ids):
    """No loss on a "prompt" of three ids, nor on some ids after it."""
    return [place >= 3 and (id % 3 > 0 or place == len(ids) - 1) for place, id in enumerate(ids)]


def run_masked(path, output, masks=mask_for, **settings):
    def with_masks(block) -> beam_tok.Block:
        return block.with_column("learn", pa.array([masks(ids) for ids in block.array("input_ids").to_pylist()]))

    config = {"sources": [{"name": "talk", "path": path}], "output": output, "tokenizer": tokenizer_folder("gpt2")}
    job = beam_tok.prepare(config | settings)
    with beam.Pipeline(options=beam_tok.pipeline_options(["--direct_running_mode=in_memory"], workers=1)) as pipeline:
        tokenized = pipeline | beam_tok.ReadDocuments(job) | beam_tok.Tokenize(job) | beam.Map(with_masks)
        tokenized | beam_tok.Pack(job, loss_mask="learn") | beam_tok.WriteShards(job)
    return Output(output)


def masked_documents(output):
    """Each document of each split, with its mask."""
    for shard in output.shards() + output.shards("validation"):
        rows = pq.read_table(shard).to_pylist()
        masks = documents_in([row | {"input_ids": row["loss_mask"]} for row in rows])
        yield from zip(documents_in(rows), (mask.ids for mask in masks), strict=True)
