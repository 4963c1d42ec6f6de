"""`make test` runs this file on tokenizers 1.x and on 0.23."""

import json
import random
import tomllib

import pytest
from packaging.requirements import Requirement

from beam_tok import RunError
from beam_tok.tokens import fast_engines
from beam_tok.tokens.engines import has_compiled_tokenizers, load_reference
from tests.support import GPT2_EOS, ROOT, make_texts, reference_ids, tokenizer_folder, write_jsonl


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
    assert ("fastokens can't match the reference" in caplog.text) != has_compiled_tokenizers()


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


def test_without_the_engines_only_a_user_of_the_old_library_is_told_of_speed(monkeypatch, run, tmp_path, caplog):
    monkeypatch.setattr(fast_engines, "is_installed", lambda engine: engine not in fast_engines.ENGINES)
    run(write_jsonl(tmp_path / "a.jsonl", make_texts(3)), block_size=100)
    assert caplog.text.count('"fast" extra') == (0 if has_compiled_tokenizers() else 1)


@pytest.mark.parametrize("special_tokens", ["text", "parse"])
def test_fastokens_splits_digits_like_the_reference_and_leaves_it_the_bytes_that_smollm2_lacks(special_tokens):
    spec = json.loads((tokenizer_folder("smollm2") / "tokenizer.json").read_bytes())
    spec["post_processor"] = {"type": "RobertaProcessing", "sep": ["a", 81], "cls": ["a", 81]}
    spec["post_processor"] |= {"trim_offsets": True, "add_prefix_space": False}
    for number, (text, special) in enumerate([("<|x2|>", True), ("<tag1>", False)], 49152):
        spec["added_tokens"].append(spec["added_tokens"][0] | {"id": number, "content": text, "special": special})
    content, rng = json.dumps(spec).encode(), random.Random(0)
    bits = ["a", "'s", " ", "   ", "\n\n", "1", "907", "²", "½", "٣", "３", "\x04", "\U00100000", "<|x2|>", "<tag1>"]
    texts = ["".join(rng.choices(bits, k=rng.randint(0, 6))) for _ in range(500)]
    reference = load_reference("tokenizer.json", content, special_tokens)
    assert fast_engines.passes_probe("fastokens", content, special_tokens, reference, bits[-2:])
    engine = fast_engines.Guarded(fast_engines.load_fast("fastokens", content, special_tokens), reference)
    assert fast_engines.disagreements(engine, reference, texts) == []


def test_fastokens_sees_a_numeral_beside_a_token_that_must_be_a_whole_word():
    spec = json.loads((tokenizer_folder("smollm2") / "tokenizer.json").read_bytes())
    word = {"id": 49152, "content": "zqx", "special": False, "single_word": True}
    spec["added_tokens"].append(spec["added_tokens"][0] | word)
    content = json.dumps(spec).encode()
    engine, reference = (
        fast_engines.load_fast("fastokens", content, "text"),
        load_reference("tokenizer.json", content, "text"),
    )
    assert fast_engines.disagreements(engine, reference, ["zqx", "٣zqx", "zqxⅧ", "1zqx"]) == []


@pytest.mark.parametrize(
    ("system", "with_wheels", "without"),
    [("linux", "x86_64 aarch64", "ppc64le s390x riscv64"), ("darwin", "arm64 x86_64", ""), ("win32", "AMD64", "ARM64")],
)
def test_a_base_install_has_the_engines_where_they_have_wheels(system, with_wheels, without):
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    markers = [each.marker for each in map(Requirement, dependencies) if each.name in fast_engines.ENGINES]
    for machine in f"{with_wheels} {without}".split():
        chosen = [marker.evaluate({"sys_platform": system, "platform_machine": machine}) for marker in markers]
        assert chosen == [machine in with_wheels.split()] * 2
