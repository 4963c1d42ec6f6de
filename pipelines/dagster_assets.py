"""A corpus as Dagster assets: documents, tokens, and an asset of your own that reads the tokens.

export BEAM_TOK_CONFIG=corpus.yaml
dagster asset materialize -f pipelines/dagster_assets.py --select '*'
"""

import os
from collections import Counter

import dagster as dg
from datasets import Dataset

from beam_tok.integrations.dagster import corpus_assets

corpus = corpus_assets(os.environ.get("BEAM_TOK_CONFIG", "corpus.yaml"))


@dg.asset(group_name="corpus")
def source_shares(corpus_tokens: Dataset) -> dg.MaterializeResult:
    """Each source's share of the train split's tokens."""
    tokens: Counter[str] = Counter()
    for row in corpus_tokens.select_columns(["sources", "seq_lengths"]):
        for source, length in zip(row["sources"], row["seq_lengths"], strict=True):
            tokens[source] += length
    return dg.MaterializeResult(metadata={"shares": {name: count / tokens.total() for name, count in tokens.items()}})


defs = dg.Definitions(assets=[corpus.documents, corpus.tokens, source_shares])
