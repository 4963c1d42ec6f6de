"""Text that a tokenizer loses is counted, and a document that it fails on is named."""

import json
import string

import pyarrow as pa
import pytest

import beam_tok
from tests.support import cli, make_texts, reference_ids, tokenizer_folder, write_jsonl
from tests.tokens.test_engines import load

CHINESE = ["河边有一座磨坊", "今天下雨了"]
LETTERS = ["</s>", *string.ascii_lowercase]
T5_UNK = 2


def write_tokenizer(path, pieces=LETTERS, added=(), normalizer=None, **model):
    vocab = {piece: number for number, piece in enumerate(pieces)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    spec = {
        "version": "1.0",
        "added_tokens": [{"id": len(vocab) + n, "content": token, **flags} for n, token in enumerate(added)],
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"vocab": vocab, **(model if "type" in model else {"type": "BPE", "merges": [], **model})},
    }
    path.write_text(json.dumps(spec))
    return {"path": path, "eos": 0}


@pytest.mark.parametrize("bos", ["none", "a"])
def test_documents_of_nothing_but_end_tokens_are_dropped_and_their_text_counted(run, tmp_path, caplog, bos):
    tokenizer = write_tokenizer(tmp_path / "t.json") | {"bos": bos}
    output = run(write_jsonl(tmp_path / "a.jsonl", ["the mill", *CHINESE]), tokenizer=tokenizer, save_documents=True)
    totals = output.totals
    assert (totals["documents_written"], totals["dropped"], totals["characters_skipped"]) == (1, {"no_tokens": 2}, 12)
    assert totals["unknown_rate"] == 12 / (12 + totals["tokens"])
    assert "12 skipped characters" in caplog.text
    assert beam_tok.verify_output(output.path, against_source="all").ok


@pytest.mark.parametrize("file", ["tokenizer.json", "spiece.model"])
def test_the_unknown_rate_is_given_for_each_source_and_warned_of_where_high(run, tmp_path, caplog, file):
    texts = {"zh": CHINESE, "en": ["the mill stands by the river " * 50 + "河"]}
    sources = [{"name": name, "path": write_jsonl(tmp_path / f"{name}.jsonl", own)} for name, own in texts.items()]
    output = run(sources, tokenizer=tokenizer_folder("t5") / file)
    ids = {name: [n for text in own for n in (*reference_ids(text, "t5"), 1)] for name, own in texts.items()}
    for name, source in output.manifest["sources"].items():
        assert source["unknown_rate"] == ids[name].count(T5_UNK) / len(ids[name]) > 0
    assert (output.totals["tokens_unknown"], output.totals["unknown_rate"]) == (3, 3 / output.totals["tokens"])
    assert ('source "zh"' in caplog.text, 'source "en"' in caplog.text) == (True, False)
    assert "3 unknown tokens" in (output.path / "README.md").read_text()


@pytest.mark.parametrize(
    "settings",
    [
        {"pack": {"seq_len": 50, "tail": "drop"}},
        {"tokenizer": {"max_tokens": 9}},
        {"mix": {"tokens": 3000}, "shuffle": True, "validation": {"tokens": 200}, "dedup": "exact"},
    ],
)
def test_the_unknown_tokens_counted_are_those_in_the_shards(run, tmp_path, settings):
    texts = [text.replace(" ", " 河 ") for text in make_texts(20, words=(10, 30))] + ["\x01", "\x02"]
    source = {"path": write_jsonl(tmp_path / "a.jsonl", texts), **({"max_epochs": 9} if "mix" in settings else {})}
    tokenizer = {"path": tokenizer_folder("t5"), **settings.get("tokenizer", {})}
    output = run(source, **settings | {"tokenizer": tokenizer})
    rows = output.rows() + output.rows("validation")
    assert output.totals["tokens_unknown"] == sum(row["input_ids"].count(T5_UNK) for row in rows) > 0
    assert beam_tok.verify_output(output.path, against_source="all").ok


def test_a_mix_reaches_its_tokens_without_the_documents_that_give_none(run, tmp_path):
    texts = ["abcdefghi"] * 20 + CHINESE * 50
    source = {"path": write_jsonl(tmp_path / "a.jsonl", texts), "max_epochs": 2}
    output = run(source, tokenizer=write_tokenizer(tmp_path / "t.json"), mix={"tokens": 400}, save_documents=True)
    assert [len(document.ids) for document in output.documents()] == [10] * 40
    assert beam_tok.verify_output(output.path, against_source="all").ok


def test_an_end_token_that_is_also_the_unknown_one_is_no_loss(run, tmp_path):
    tokenizer = write_tokenizer(tmp_path / "t.json", unk_token="</s>") | {"bos": 0}
    assert run(write_jsonl(tmp_path / "a.jsonl", ["mill", "a 河 b"]), tokenizer=tokenizer).totals["tokens_unknown"] == 1


def test_a_tokenizer_that_loses_nothing_has_a_rate_of_zero(run, tmp_path):
    output = run(write_jsonl(tmp_path / "a.jsonl", CHINESE))
    assert (output.totals["unknown_rate"], output.manifest["tokenizer"]["skips_characters"]) == (0, False)


@pytest.mark.parametrize(
    ("changes", "text", "skipped"),
    [
        ({}, "The  mill\n河河", 3),
        ({"normalizer": {"type": "Lowercase"}}, "The  mill\n河河", 2),
        ({"added": ["河"]}, "河边", 1),
        ({"pieces": [*LETTERS, "##b"], "continuing_subword_prefix": "##"}, "abc", 1),
    ],
)
def test_only_what_the_vocabulary_lacks_counts_as_skipped(tmp_path, changes, text, skipped):
    encoder = load(**write_tokenizer(tmp_path / "t.json", **changes))
    assert encoder.count_skipped(pa.array([text])) == skipped


def test_a_byte_level_vocabulary_may_lack_bytes():
    assert reference_ids("\x04\x13", "smollm2") == []
    texts = pa.array(["\x04", "clean " * 20_000, "a\x04b\x13 河 🙂", "clean " * 20_000, "\x06"])
    assert load(tokenizer_folder("smollm2")).count_skipped(texts[1:]) == 3


def test_a_document_that_cannot_be_encoded_is_named_in_one_line(tmp_path):
    model = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    write_tokenizer(tmp_path / "t.json", ["[SEP]", "the", "mill"], **model, max_input_chars_per_word=100)
    source = write_jsonl(tmp_path / "a.jsonl", [{"id": "good", "text": "the mill"}, {"id": "odd", "text": "the river"}])
    flags = ["--output", tmp_path / "out", "--tokenizer", tmp_path / "t.json", "--set", "tokenizer.eos=0"]
    result = cli("run", "--input", source, *flags, "--workers", 1)
    assert (result.status, "Traceback" in result.err) == (1, False)
    assert 't.json can\'t encode document "odd": WordPiece error' in result.err.splitlines()[-1]
