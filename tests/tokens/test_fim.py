"""Fill-in-the-middle with tokenizers that add a prefix space, and under max_tokens."""

import json

import numpy as np
import pyarrow as pa
import pytest

import beam_tok
from beam_tok.block import PLACE, Block, BlockKey
from beam_tok.config import TrainConfig, load_config
from beam_tok.tokens.documents import Encoders
from beam_tok.tokens.engines import load_reference
from beam_tok.tokens.segments import SegmentEncoder, encode_pairs
from beam_tok.tokens.training import train_model, transformers_files
from tests.support import GPT2_EOS, make_texts, reference_ids, tokenizer_folder, write_jsonl
from tests.tokens.chat.support import resolved

MARKERS = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
CODE = "def area(width,height): return width * height"


@pytest.fixture(scope="module")
def model():
    return train_model(
        [CODE * 9, *make_texts(30)], TrainConfig(vocab_size=330, character_coverage=1, model_type="bpe")
    )[0]


@pytest.fixture(params=["model", "Prepend", "always", "first", "t5", "t5 model"])
def path(request, model, tmp_path):
    if request.param.startswith("t5"):
        return tokenizer_folder("t5") / ("tokenizer.json" if request.param == "t5" else "spiece.model")
    if request.param == "model":
        (tmp_path / "own.model").write_bytes(model)
        return tmp_path / "own.model"
    spec = json.loads(transformers_files(model)["tokenizer.json"])
    if request.param != "Prepend":
        splitter = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": request.param, "split": False}
        spec |= {"normalizer": None, "pre_tokenizer": splitter}
    (tmp_path / "own.json").write_text(json.dumps(spec))
    return tmp_path / "own.json"


def in_order(ids, markers):
    assert [id for id in ids if id in markers] == list(markers)
    prefix, suffix, middle = map(ids.index, markers)
    return ids[prefix + 1 : suffix] + ids[middle + 1 : -1] + ids[suffix + 1 : middle]


def test_the_parts_add_up_to_the_text_and_other_documents_keep_their_ids(path):
    _, files, info = resolved(path, add_tokens=MARKERS, eos="</s>")
    config = load_config({"sources": [{"name": "a", "path": "a", "fim": {"rate": 0.8}}]})
    block = Block(BlockKey("a", 0, 0), pa.table({"text": [CODE] * 200, PLACE: np.arange(200, dtype=np.uint64)}))
    documents = [ids.tolist() for ids in Encoders(config, info, files.content, None).encode(block).tokens.split()]
    token, (markers,) = load_reference(files.main, files.content, "text").token, info.fim_markers
    rearranged = [in_order(ids, markers) for ids in documents if markers[0] in ids]
    assert {"".join(map(token, ids)).replace("▁", " ") for ids in rearranged} == {CODE}
    assert 140 < len(rearranged) < 180
    assert {tuple(ids[:-1]) for ids in documents if markers[0] not in ids} == {tuple(reference_ids(CODE, path))}


def test_a_completion_gains_no_space(path):
    _, files, info = resolved(path, eos="</s>")
    made = encode_pairs(SegmentEncoder(info, files.content), [[CODE[:9]]], [[CODE[9:]]])
    assert made.tokens.ids[:-1].tolist() == reference_ids(CODE, path)


@pytest.fixture(scope="module")
def texts():
    return [text.encode("ascii", "ignore").decode() for text in make_texts(30, words=(3, 60))]


@pytest.mark.parametrize(("overflow", "bos"), [("truncate", "none"), ("split", GPT2_EOS), ("drop", "none")])
def test_max_tokens_keeps_the_three_markers_together(run, tmp_path, texts, overflow, bos):
    names = {"prefix": "<P>", "suffix": "<S>", "middle": "<M>"}
    source = {"path": write_jsonl(tmp_path / "a.jsonl", texts), "fim": {"rate": 1, **names}}
    tokenizer, limit = {"add_tokens": list(names.values()), "bos": bos}, {"max_tokens": 24, "overflow": overflow}
    whole, fitted = run(source, tokenizer=tokenizer), run(source, tokenizer=tokenizer | limit)
    markers = (50257, 50258, 50259)
    for document in whole.documents():
        own = [each.ids for each in fitted.documents() if each.id == document.id]
        kept, right = [id for ids in own for id in in_order(ids, markers)], in_order(document.ids, markers)
        fits = len(document.ids) <= 24
        assert kept == {"truncate": right[:20], "split": right, "drop": right * fits}[overflow]
        assert own == [document.ids] if fits else all(len(ids) <= 24 for ids in own)
    assert len([each for each in fitted.documents() if each.ids[-2] == markers[2]]) < len(fitted.documents()) / 3
    assert beam_tok.verify_output(fitted.path, against_source="all").ok
    again = beam_tok.run({"tokenizer": limit}, input=whole.path, output=tmp_path / "again", workers=1)
    assert [shard.digest for shard in again.shards] == list(fitted.digests().values())


def test_a_limit_without_room_for_the_markers_gives_plain_text(run, tmp_path, texts):
    source = {"path": write_jsonl(tmp_path / "a.jsonl", texts[:3]), "fim": {"rate": 1}}
    output = run(source, tokenizer={"add_tokens": MARKERS, "max_tokens": 4, "overflow": "split"})
    assert "".join(output.texts()) == "".join(texts[:3])
    assert beam_tok.verify_output(output.path, against_source="all").ok
