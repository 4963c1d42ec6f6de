"""`mix.after` against a plain statement of its rules. tests/slow/test_phases.py has it in whole runs."""

from types import SimpleNamespace

import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from beam_tok.block import EARLIER, Tokens
from beam_tok.config import load_config
from beam_tok.corpus.after import After
from beam_tok.corpus.step import Corpus, decide_in_memory
from beam_tok.corpus.survey import HELD_OUT, TRAINED
from beam_tok.storage.store import Store
from tests.corpus.rounds import InMemory, blocks_of

INFO = SimpleNamespace(encoding="bytes", bos_id=None, eos_id=0)
IDS = st.sampled_from(["1", "2", "3", "https://a.example/"])
TEXTS = st.text("ab", min_size=1, max_size=3)


def tokens_of(texts):
    return Tokens.join([np.array([*text.encode(), 0]) for text in texts])


def output_of(documents, path):
    """Return what `After` reads of an output, with a shard for each document."""
    shards = [SimpleNamespace(id=id, text=text, split=split, documents=1) for id, text, split in documents]
    sources = {"old": SimpleNamespace(masks_loss=False)}
    return SimpleNamespace(
        manifest=SimpleNamespace(shards=shards, config={"sources": [{"name": "old", "path": [path]}]}, sources=sources),
        tokenizer=INFO,
        settings=SimpleNamespace(tokenizer=SimpleNamespace(max_tokens=None)),
        read_documents=lambda shard, _: (tokens_of([shard.text]), pa.table({"id": [shard.id], "source": ["old"]})),
    )


@settings(max_examples=30)
@given(
    st.lists(st.tuples(IDS, TEXTS, st.sampled_from(["train", "validation"])), min_size=1, max_size=4),
    st.lists(st.tuples(IDS, TEXTS), min_size=1, max_size=8),
    st.sampled_from(["data/a.jsonl", "data", "data/a.jsonl.gz"]),
    st.integers(3, 8),
)
def test_a_document_is_found_by_its_tokens_or_by_the_id_of_one_that_has_changed(earlier, present, path, block_size):
    ids, texts = zip(*present, strict=True)
    blocks = blocks_of(texts, block_size, id=pa.array(ids, pa.large_string()))
    plan = SimpleNamespace(
        config=load_config({"sources": ["data/a.jsonl"]}),
        sources={"data": SimpleNamespace(bytes_per_token=None)},
        masks_loss=lambda source: False,
        number_of=lambda key: key.unit,
        key_of=lambda number: blocks[number].key,
    )
    tokenizing = SimpleNamespace(
        earlier_outputs=[output_of(earlier, path)],
        tokenizer=INFO,
        encode_like=lambda output, block: (tokens_of(block.values("text")), INFO),
    )
    stores = map(Store(InMemory()).below, ("sketches", "scratch", "results"))
    corpus = Corpus(plan, len(blocks), *stores, None, tokenizing)
    decide_in_memory(After(), corpus, blocks)

    are_related = not path.endswith(".gz") or any((id, text) in present for id, text, _ in earlier)
    expected = [0] * len(present)
    for old_id, old_text, split in earlier:
        goes_by_id = (old_id, old_text) not in present and (are_related or "://" in old_id)
        for number, (id, text) in enumerate(present):
            if text == old_text or (goes_by_id and id == old_id):
                expected[number] |= TRAINED if split == "train" else HELD_OUT
    assert [n for block in blocks for n in After().apply(block, corpus).columns[EARLIER].to_pylist()] == expected
