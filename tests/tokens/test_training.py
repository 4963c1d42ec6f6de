import random
import re

import numpy as np
import pyarrow as pa
import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

import beam_tok
from beam_tok import ConfigError, RunError
from beam_tok.config import TrainConfig
from beam_tok.corpus.training import Quota, draw_sample, merge_samples
from beam_tok.tokens.engines import SentencePiece, encode_in_pieces
from beam_tok.tokens.training import train_model
from tests.support import cli, make_texts, reference_ids, write_jsonl

TRAIN = {"vocab_size": 350}
AWKWARD = ["def f():\n\tif x:\n        return  1\n\n", "  lead and trail  ", "unseen: ქართული 🦉 ﬁ ①", "a\r\nb\x00c"]


def processor(texts, **settings):
    model, warnings = train_model(texts, TrainConfig(**settings))
    return sentencepiece.SentencePieceProcessor(model_proto=model), warnings


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
def test_text_survives_encoding_and_decoding(model_type):
    trained, warnings = processor(make_texts(200), model_type=model_type, **TRAIN)
    assert (trained.get_piece_size(), warnings) == (350, [])
    assert [trained.decode(trained.encode(text)) for text in AWKWARD] == AWKWARD
    assert trained.decode(trained.encode("a\u2581b")) == "a b"


@pytest.mark.parametrize("separator", [" ", ""])
def test_documents_of_6000_bytes_are_used(separator):
    rng = random.Random(0)
    texts = [separator.join(rng.choices(["quartz", "jungle", "vortex"], k=1000)) for _ in range(10)]
    trained, _ = processor(texts, vocab_size=290)
    assert len(trained.encode("quartz")) <= 2


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
def test_too_little_text_lowers_the_size_or_names_it(model_type):
    texts = make_texts(10, words=(5, 10))
    trained, (warning,) = processor(texts, model_type=model_type)
    size = trained.get_piece_size()
    assert size < 32000
    assert f"largest vocab_size that works is {size}" in warning
    with pytest.raises(RunError, match=f"largest vocab_size that works is {size}"):
        processor(texts, model_type=model_type, strict=True)
    assert processor(texts, model_type=model_type, strict=True, vocab_size=size)[0].get_piece_size() == size


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
@pytest.mark.parametrize("vocab_size", [1, 100, 300])
def test_too_many_characters_raise_the_size_or_name_it(model_type, vocab_size):
    texts = ["".join(chr(0x4E00 + (7 * n + k) % 500) for k in range(40)) for n in range(500)]
    trained, (warning,) = processor(texts, model_type=model_type, vocab_size=vocab_size)
    assert f"smallest vocab_size that works is {trained.get_piece_size()}" in warning
    with pytest.raises(RunError, match="smallest vocab_size that works"):
        processor(texts, model_type=model_type, vocab_size=vocab_size, strict=True)


def test_a_bpe_model_takes_a_huge_text_in_pieces_with_the_ids_of_one_call():
    engine = SentencePiece(train_model(make_texts(200), TrainConfig(model_type="bpe", **TRAIN))[0])
    text = "\n".join(make_texts(400, seed=1))
    assert not engine.is_unigram
    assert encode_in_pieces(engine.encode, [text], piece=20_000)[0].tolist() == engine.processor.encode(text)


@given(st.lists(st.text(min_size=1, max_size=30), min_size=1, max_size=40), st.integers(1, 200), st.integers(1, 5))
def test_the_sample_is_the_same_however_the_corpus_is_cut_and_holds_little_more_than_its_quota(texts, size, parts):
    def sample(own):
        ranks = np.array([random.Random(text).getrandbits(64) for text in own], np.uint64)
        return draw_sample(pa.array(own, pa.large_string()), ranks, Quota(size))

    merged = merge_samples([sample(texts[n::parts]) for n in range(parts)], Quota(size))
    assert merged == sample(texts)
    assert sum(map(len, list(merged.values())[:-1])) < size


@pytest.fixture
def corpus(tmp_path):
    for n in range(3):
        write_jsonl(tmp_path / "data" / f"{n}.jsonl", make_texts(100, seed=n))
    return tmp_path / "data"


def test_a_run_trains_saves_and_then_reuses_its_tokenizer(run, corpus, tmp_path):
    path = tmp_path / "models" / "ours.model"
    first = run(corpus, tokenizer={"path": path, "train": TRAIN})
    assert path.read_bytes() == (first.path / "tokenizer" / "tokenizer.model").read_bytes()
    assert first.documents()[0].ids == [*reference_ids(make_texts(1)[0], path), 2]
    fit = first.manifest["tokenizer"]["training"]["data"]
    assert (fit["held_out_bytes"] > 0, fit["bytes_per_token"] > 2, fit["unknown_rate"]) == (True, True, 0)

    saved_at = path.stat().st_mtime_ns
    assert run(corpus, tokenizer={"path": path, "train": TRAIN}, output=first.path).digests() == first.digests()
    assert run(corpus, tokenizer={"path": path, "train": TRAIN}, seed=5).digests() == first.digests()
    assert run(corpus, tokenizer=first.path / "tokenizer").digests() == first.digests()
    assert path.stat().st_mtime_ns == saved_at

    path.write_bytes(train_model(make_texts(50, seed=9), TrainConfig(**TRAIN))[0])
    with pytest.raises(ConfigError, match=r"tokenizer\.sha256 was"):
        run(corpus, tokenizer={"path": path, "train": TRAIN}, output=first.path)


def test_the_model_follows_the_seed_but_not_workers_or_blocks(run, corpus):
    def model(**settings):
        return run(corpus, tokenizer={"train": {**TRAIN, "sample_size": "30kB"}}, **settings).manifest["tokenizer"][
            "sha256"
        ]

    assert model() == model(workers=2, block_size="9kB") != model(seed=1)


def test_the_sample_follows_weights_limits_and_filters(run, tmp_path):
    sources = [
        {"name": name, "path": write_jsonl(tmp_path / f"{name}.jsonl", texts), **settings}
        for name, texts, settings in [
            ("heavy", make_texts(300, 1), {"weight": 3}),
            ("light", make_texts(300, 2) + [f"zzqqzzqq {n}" for n in range(900)], {"weight": 1}),
            ("few", make_texts(300, 3, words=(50, 50)), {"weight": 1, "sample_limit": 2}),
        ]
    ]
    output = run(sources, tokenizer={"train": {**TRAIN, "sample_size": "50kB"}}, filter={"min_chars": 20})
    trained = {name: fit["trained_bytes"] for name, fit in output.manifest["tokenizer"]["training"].items()}
    assert 30_000 <= trained["heavy"] < 31_000
    assert 10_000 <= trained["light"] < 11_000
    assert 200 < trained["few"] < 700
    assert "zzqq" not in (output.path / "tokenizer" / "tokenizer.json").read_text()


def test_a_lost_model_is_trained_again_to_the_same_bytes(run, corpus):
    output = run(corpus, tokenizer={"train": TRAIN})
    before = output.manifest
    (output.path / "tokenizer" / "tokenizer.model").unlink()
    assert run(corpus, tokenizer={"train": TRAIN}, output=output.path).manifest == before


def test_the_command_trains_the_model_that_a_run_would(run, corpus, tmp_path):
    path = tmp_path / "alone.model"
    result = cli("train-tokenizer", "--input", corpus, "--vocab-size", 350, "--to", path)
    assert result.status == 0
    assert re.search(r"Bytes per token +Unknown", result.out)
    assert (
        path.read_bytes() == (run(corpus, tokenizer={"train": TRAIN}).path / "tokenizer/tokenizer.model").read_bytes()
    )
    assert "nothing was trained" in cli("train-tokenizer", "--input", corpus, "--to", path).err
    assert beam_tok.train_tokenizer(input=corpus, to=path, vocab_size=340, overwrite=True).vocab_size == 340
    assert sentencepiece.SentencePieceProcessor(model_file=str(path)).get_piece_size() == 340


def test_one_document_is_enough_and_none_is_an_error(run, tmp_path, caplog):
    assert (
        run(write_jsonl(tmp_path / "a.jsonl", ["just this"]), tokenizer={"train": {}}).totals["documents_written"] == 1
    )
    assert "The tokenizer was trained at that size" in caplog.text
    with pytest.raises(RunError, match="No text is left to train"):
        run(write_jsonl(tmp_path / "b.jsonl", [" "]), tokenizer={"train": {}})
