"""BOS, EOS and pad. What is said of `transformers` was seen with 4.57 and 5.27."""

import base64
import codecs
import json
import shutil

import pytest

import beam_tok
from beam_tok import ConfigError
from beam_tok.config import TrainConfig
from beam_tok.tokens.engines import has_compiled_tokenizers
from beam_tok.tokens.training import train_model, transformers_files
from tests.support import cli, make_texts, tokenizer_folder, write_jsonl
from tests.tokens.test_engines import encode, load

UNK, BOS, EOS, PAD, SIZE = 0, 1, 2, 3, 320
NAMES = {"bos_token": "<s>", "eos_token": "</s>"}
ADDED = {str(SIZE): {"content": "<end>", "special": True}, str(SIZE + 1): {"content": "<fill>", "special": True}}


def template(before, after):
    ids = {"<s>": BOS, "</s>": EOS}
    first, last = ([{"SpecialToken": {"id": token, "type_id": 0}} for token in side] for side in (before, after))
    single = [*first, {"Sequence": {"id": "A", "type_id": 0}}, *last]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {token: {"id": token, "ids": [ids[token]], "tokens": [token]} for token in ids},
    }


@pytest.fixture(scope="module")
def model():
    return train_model(make_texts(30), TrainConfig(vocab_size=SIZE, model_type="bpe"))[0]


@pytest.fixture
def folder(model, tmp_path):
    """`folder(form, settings, **other files)`. The form is "model", or says which ends the template has."""

    def write(form, settings=None, **others):
        path = tmp_path / "tok"
        path.mkdir()
        if form == "model":
            (path / "tokenizer.model").write_bytes(model)
        else:
            ends = {"bare": None, "bos": template(["<s>"], []), "both": template(["<s>"], ["</s>"])}[form]
            others["tokenizer"] = json.loads(transformers_files(model)["tokenizer.json"]) | {"post_processor": ends}
        for name, content in {"tokenizer_config": settings or {}, **others}.items():
            (path / f"{name}.json").write_text(json.dumps(content))
        return path

    return write


def warnings_on(role, info):
    return [warning for warning in info.warnings if f"tokenizer.{role}" in warning]


@pytest.mark.parametrize(
    ("kind", "form", "asked", "bos", "warns"),
    [
        ("LlamaTokenizerFast", "bare", True, BOS, True),
        ("LlamaTokenizerFast", "bare", False, None, False),
        ("LlamaTokenizerFast", "bare", None, None, True),
        ("LlamaTokenizer", "bos", True, BOS, False),
        ("LlamaTokenizer", "bos", False, None, True),
        ("LlamaTokenizer", "bos", None, BOS, False),
        ("LlamaTokenizer", "model", True, BOS, False),
        ("LlamaTokenizer", "model", False, None, False),
        ("LlamaTokenizer", "model", None, None, True),
        ("GemmaTokenizer", "bare", True, BOS, True),
        ("CodeLlamaTokenizer", "bare", None, BOS, False),
        ("CodeLlamaTokenizer", "model", None, BOS, False),
        ("GPTNeoXTokenizer", "bare", True, BOS, True),
        ("GPTNeoXTokenizer", "bos", None, None, False),
        ("PreTrainedTokenizerFast", "bare", True, None, True),
        ("PreTrainedTokenizerFast", "bos", False, BOS, True),
        ("PreTrainedTokenizerFast", "bos", None, BOS, False),
        ("Qwen2Tokenizer", "bare", False, None, False),
        ("XLMRobertaTokenizer", "model", None, None, True),
        (None, "bare", True, BOS, True),
        (None, "model", None, None, False),
    ],
)
def test_bos_is_that_of_transformers_or_the_launch_warns(folder, kind, form, asked, bos, warns):
    path = folder(form, {**NAMES, "tokenizer_class": kind, "add_bos_token": asked})
    info = load(path).info
    assert (info.bos_id, len(warnings_on("bos", info))) == (bos, warns)
    assert not warnings_on("bos", load(path, bos="none").info)


def test_the_models_type_stands_in_for_the_class(folder):
    info = load(folder("bare", NAMES, config={"model_type": "mistral"})).info
    assert 'transformers 4 starts a text with "<s>", and 5 with no token' in warnings_on("bos", info)[0]


@pytest.mark.parametrize("form", ["model", "bare"])
@pytest.mark.parametrize(
    ("settings", "names", "ids"),
    [
        ({"eos_token": "<pad>", "pad_token": {"content": "<unk>"}}, {}, (None, PAD, UNK)),
        ({**NAMES, "bos_token": "<pad>", "add_bos_token": True}, {}, (PAD, EOS, PAD)),
        (NAMES, {"eos_token": "<s>"}, (None, BOS, PAD)),
        ({**NAMES, "added_tokens_decoder": {}}, {"eos_token": "<s>"}, (None, EOS, PAD)),
        ({**NAMES, "add_eos_token": False}, {}, (None, EOS, PAD)),
        ({"eos_token": "<end>", "pad_token": "<fill>", "added_tokens_decoder": ADDED}, {}, (None, SIZE, SIZE + 1)),
    ],
)
def test_both_forms_take_the_tokens_that_the_settings_name(folder, form, settings, names, ids):
    info = load(folder(form, settings, special_tokens_map=names)).info
    assert (info.bos_id, info.eos_id, info.pad_id) == ids


@pytest.mark.parametrize("form", ["model", "bare"])
@pytest.mark.parametrize(
    ("settings", "role"),
    [
        ({"eos_token": "<end>"}, "eos"),
        ({"eos_token": "<end>", "added_tokens_decoder": {"999": {"content": "<end>"}}}, "eos"),
        ({**NAMES, "bos_token": "<end>", "add_bos_token": True}, "bos"),
    ],
)
def test_a_named_token_without_an_id_stops_the_launch(folder, form, settings, role):
    path = folder(form, settings)
    with pytest.raises(ConfigError, match=f'name "<end>" as {role.upper()}.*set tokenizer.{role}'):
        load(path)
    assert getattr(load(path, **{role: "<s>"}).info, f"{role}_id") == BOS


def test_a_named_pad_without_an_id_is_warned_of(folder):
    info = load(folder("model", {"pad_token": "<fill>"})).info
    assert (info.pad_id, len(warnings_on("pad", info))) == (EOS, 1)


@pytest.mark.parametrize(("asked", "eos"), [(True, PAD), (False, EOS)])
def test_settings_and_template_that_differ_on_eos_are_warned_of(folder, asked, eos):
    info = load(
        folder("both", {"tokenizer_class": "LlamaTokenizer", "eos_token": "<pad>", "add_eos_token": asked})
    ).info
    assert (info.eos_id, len(warnings_on("eos", info))) == (eos, 1)


@pytest.mark.parametrize("stated", [300, [300, 301], -1, 10**6, True])
def test_an_id_in_the_models_config_that_is_not_special_stops_the_launch(folder, stated):
    with pytest.raises(ConfigError, match=r"name no end-of-document token.*Set tokenizer\.eos"):
        load(folder("bare", config={"eos_token_id": stated}))


def test_only_special_ids_in_the_models_config_count(folder):
    info = load(folder("bare", config={"eos_token_id": [300, EOS], "pad_token_id": 301})).info
    assert (info.eos_id, info.pad_id) == (EOS, PAD)


def test_an_output_whose_eos_is_only_in_the_settings_is_shown_and_repacked(folder, run, tmp_path):
    path = folder("model", {"eos_token": "<end>", "pad_token": "<fill>", "added_tokens_decoder": ADDED})
    output = run(write_jsonl(tmp_path / "a.jsonl", ["the mill"]), tokenizer=path)
    assert (output.documents()[0].ids[-1], output.manifest["tokenizer"]["vocab_size"]) == (SIZE, SIZE + 2)
    assert "<end>" in cli("inspect", output.path, "--row", 0).out
    assert beam_tok.verify_output(output.path, against_source="all").ok
    again = beam_tok.run(input=output.path, output=tmp_path / "again", seq_len=16, workers=1)
    assert (again.tokenizer.eos_token, again.tokenizer.pad_id) == ("<end>", SIZE + 1)


@pytest.mark.parametrize("command", ["plan", "run"])
def test_the_summary_shows_each_token_beside_its_id(command, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", ["the mill"])
    printed = cli(command, "--input", source, "--output", tmp_path / "out", "--tokenizer", tokenizer_folder("bert")).out
    assert 'BOS 101 "[CLS]", EOS 102 "[SEP]", pad 0 "[PAD]"' in printed


def test_the_template_is_read_from_a_tokenizer_that_lacks_the_letter_a(tmp_path):
    vocab = {"河": 0, "<s>": BOS, "</s>": EOS}
    spec = {"model": {"type": "BPE", "vocab": vocab, "merges": []}, "post_processor": template(["<s>"], [])}
    (tmp_path / "t.json").write_text(json.dumps({"version": "1.0", "added_tokens": [], **spec}))
    assert encode(load(tmp_path / "t.json", eos="</s>"), ["河"]) == [[BOS, 0, EOS]]


def test_a_byte_order_mark_changes_nothing(gpt2, tmp_path):
    for name in ("tokenizer.json", "config.json"):
        (tmp_path / name).write_bytes(codecs.BOM_UTF8 + (gpt2 / name).read_bytes())
    assert encode(load(tmp_path), ["hello"]) == [[31373, 50256]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.model", b"".join(b"%s %d\n" % (base64.b64encode(b"%c" % n), n) for n in range(99)), "tiktoken"),
        ("cl100k.tiktoken", b"IQ== 0\r\nIg== 1\r\n", r"tiktoken file.*Give the model's tokenizer\.json"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        ("tokenizer.model", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        ("tokenizer.json", b"\n<!DOCTYPE html><html></html>", "web page"),
        ("tekken.json", b'{"config": {}, "vocab": [{"rank": 0, "token_bytes": "AA=="}]}', "tekken"),
        ("vocab.json", b'{"a": 0, "model": 1}', "such as a vocabulary"),
        ("vocab.txt", b"[PAD]\n[UNK]\n", "its vocabulary lacks"),
        ("words.txt", b"[PAD]\n[UNK]\n", "no SentencePiece model"),
        ("tokenizer.model", b'{"model": {}}', r"a name that ends in \.json"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_kind_is_named_for_what_it_is(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        load(tmp_path / name)


def test_a_layout_that_only_the_old_library_reads(gpt2, tmp_path):
    spec = json.loads((gpt2 / "tokenizer.json").read_text())
    steps = [spec["pre_tokenizer"], {"type": "Digits", "individual_digits": True}]
    spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    shutil.copy(gpt2 / "config.json", tmp_path)
    if has_compiled_tokenizers():
        with pytest.raises(ConfigError, match=r'0\.23 reads such files.*pip install "tokenizers==0\.23\.\*"'):
            load(tmp_path)
    else:
        assert encode(load(tmp_path), ["12"]) == [[16, 17, 50256]]
