"""`make test` runs this file on tokenizers 1.x and on 0.23."""

import pytest

from beam_tok import RunError
from beam_tok.tokens import fast_engines
from beam_tok.tokens.engines import has_compiled_tokenizers, load_reference
from tests.support import GPT2_EOS, make_texts, reference_ids, tokenizer_folder, write_jsonl


@pytest.fixture
def wrong_engine(monkeypatch):
    """Stands in for a fast engine, and loses the first id of the texts that `is_wrong` picks."""

    def install(is_wrong):
        class Wrong:
            name = "fastokens"

            def __init__(self, content, parse_special):
                self.reference = load_reference("tokenizer.json", content, "text")

            def encode(self, texts):
                return [ids[is_wrong(text) :] for text, ids in zip(texts, self.reference.encode(texts), strict=True)]

        monkeypatch.setitem(fast_engines.ENGINES, "fastokens", Wrong)
        monkeypatch.setattr(fast_engines, "faster_engine_for", lambda content: "fastokens")

    return install


def test_the_manifest_names_the_engine(run, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", make_texts(30))
    for name, engine in {
        "bert": "nanotoken",
        "gpt2": "tokenizers" if has_compiled_tokenizers() else "fastokens",
    }.items():
        auto = run(path, tokenizer=tokenizer_folder(name))
        reference = run(path, tokenizer={"path": tokenizer_folder(name), "engine": "reference"})
        assert [output.manifest["tokenizer"]["engine"] for output in (auto, reference)] == [engine, "tokenizers"]
        assert auto.digests() == reference.digests()


def test_the_probe_catches_a_wrong_engine(wrong_engine, run, tmp_path, caplog):
    wrong_engine(lambda text: "\t's" in text)
    output = run(write_jsonl(tmp_path / "a.jsonl", ["it\t's"]))
    assert output.manifest["tokenizer"]["engine"] == "tokenizers"
    assert output.documents()[0].ids == [*reference_ids("it\t's"), GPT2_EOS]
    assert "fastokens can't match the reference" in caplog.text


@pytest.mark.parametrize("words", [(5, 50), (9000, 9000)])
def test_the_sampled_check_catches_an_engine_that_passed_the_probe(wrong_engine, run, tmp_path, words):
    wrong_engine(lambda text: text.startswith("Note"))
    with pytest.raises(RunError, match=r'document "a-0"\. Set tokenizer.engine: reference'):
        run(write_jsonl(tmp_path / "a.jsonl", make_texts(3, words=words)), output=tmp_path / "out")
    assert not (tmp_path / "out" / "manifest.json").exists()


def test_a_character_that_the_engines_dispute_goes_to_the_reference(wrong_engine, run, tmp_path):
    wrong_engine(lambda text: "\u2e5d" in text)
    texts = [*make_texts(21), "rare \u2e5d mark", *make_texts(30, seed=1)]
    output = run(write_jsonl(tmp_path / "a.jsonl", texts))
    assert output.manifest["tokenizer"]["engine"] == "fastokens"
    assert output.texts() == texts


def test_bert_is_exact_on_newer_characters(run, tmp_path):
    points = [*range(0x2E00, 0x2E60), *range(0x1B00, 0x1B80), *range(0x11F40, 0x11F50), *range(0x0600, 0x0620)]
    texts = [f"left{chr(point)}right" for point in points]
    output = run(write_jsonl(tmp_path / "a.jsonl", texts), tokenizer=tokenizer_folder("bert"))
    assert [d.ids[1:-1] for d in output.documents()] == [reference_ids(text, "bert") for text in texts]


def test_without_the_extra_only_a_user_of_the_old_library_is_told_of_speed(monkeypatch, run, tmp_path, caplog):
    monkeypatch.setattr(fast_engines, "is_installed", lambda engine: engine not in fast_engines.ENGINES)
    run(write_jsonl(tmp_path / "a.jsonl", make_texts(3)), block_size=100)
    assert caplog.text.count('"fast" extra') == (0 if has_compiled_tokenizers() else 1)
