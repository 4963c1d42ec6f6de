"""Tokenizers without a tokenizer.json, and tokens that only the files beside a tokenizer declare.

The expected ids of declared tokens are those that transformers 5.27 gives.
"""

import json
import shutil

import pytest

import beam_tok
from beam_tok import ConfigError
from beam_tok.config import TrainConfig
from beam_tok.tokens.chat.messages import parse_conversation
from beam_tok.tokens.encoder import Encoder
from beam_tok.tokens.training import train_model, transformers_files
from tests.support import GPT2_EOS, make_texts, reference_ids, tokenizer_folder, write_jsonl
from tests.tokens.chat.support import assistant, chat_encoder, resolved, user
from tests.tokens.test_engines import HARD, encode

SIZE = 320
TAGS = ["<|im_start|>", "<|im_end|>"]
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


def load(path, **settings):
    _, files, info = resolved(path, **settings)
    return Encoder(info, files.content)


def write_json(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def write_vocabulary(name, folder, start=""):
    """Write a real tokenizer's pieces in the older files."""
    model = json.loads((tokenizer_folder(name) / "tokenizer.json").read_bytes())["model"]
    if "merges" in model:
        write_json(folder, **{f"{start}vocab": model["vocab"]})
        (folder / f"{start}merges.txt").write_bytes("\r\n".join(["#version: 0.2", *model["merges"], ""]).encode())
    else:
        (folder / f"{start}vocab.txt").write_bytes("\n".join(sorted(model["vocab"], key=model["vocab"].get)).encode())


@pytest.mark.parametrize(("name", "file"), [("gpt2", "x-vocab.json"), ("bert", "x-vocab.txt")])
def test_the_older_files_give_the_ids_of_the_tokenizer_json(tmp_path, name, file):
    write_vocabulary(name, tmp_path, "x-")
    right, alone = load(tokenizer_folder(name), special_tokens="parse"), load(tmp_path / file, special_tokens="parse")
    assert (alone.info.roles, alone.info.vocab_size) == (right.info.roles, right.info.vocab_size)
    assert encode(alone, HARD) == encode(right, HARD)


def test_a_folder_of_older_files_is_run_and_repacked(run, tmp_path):
    write_vocabulary("gpt2", tmp_path)
    shutil.copy(tokenizer_folder("gpt2") / "config.json", tmp_path)
    write_json(tmp_path, added_tokens={"<new>": 50257})
    output = run(write_jsonl(tmp_path / "a.jsonl", ["the mill<new>"]), tokenizer=tmp_path)
    assert output.documents()[0].ids == [*reference_ids("the mill"), 50257, GPT2_EOS]
    assert beam_tok.verify_output(output.path, against_source="all").ok
    assert run(output.path, tokenizer=tmp_path).documents() == output.documents()


@pytest.mark.parametrize(("settings", "id"), [(None, 5), ({"do_lower_case": False}, 5), ({"model_max_length": 9}, 4)])
def test_a_cased_vocabulary_keeps_its_case_unless_it_has_settings_that_do_not(tmp_path, settings, id):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\nthe\nThe\n")
    write_json(tmp_path, **({"tokenizer_config": settings} if settings else {}))
    assert encode(load(tmp_path), ["The"]) == [[2, id, 3]]


@pytest.mark.parametrize(
    ("settings", "ids"),
    [
        ({}, [0, 7, 2]),
        ({"tokenizer_class": "BartTokenizer", "add_prefix_space": True}, [0, 4, 7, 2]),
        (
            {"tokenizer_class": "GPT2Tokenizer", "bos_token": "</s>", "eos_token": "</s>", "add_bos_token": True},
            [2, 7, 2],
        ),
        ({"tokenizer_class": "Qwen2Tokenizer", "eos_token": "</s>"}, [5, 6, 2]),
    ],
)
def test_the_class_says_how_text_is_split_and_what_is_put_around_it(tmp_path, settings, ids):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "Ġ", "1", "2", "12", "a"]
    write_json(tmp_path, vocab={piece: n for n, piece in enumerate(pieces)}, tokenizer_config=settings)
    (tmp_path / "merges.txt").write_text("1 2\n")
    assert encode(load(tmp_path), ["12"]) == [ids]


@pytest.mark.parametrize(
    ("merges", "settings", "message"),
    [
        ("#version: 0.2\na b\n", {}, 'merges.txt line 2, "a b", is no merge'),
        ("", {"tokenizer_class": "CLIPTokenizer"}, 'its class "clip" splits text is not known'),
        ("", {"auto_map": {}}, "code of its own"),
    ],
)
def test_older_files_that_cannot_be_converted_are_refused(tmp_path, merges, settings, message):
    write_json(tmp_path, vocab={"a": 0, "Ġ": 1}, tokenizer_config=settings)
    (tmp_path / "merges.txt").write_text(merges)
    with pytest.raises(ConfigError, match=message):
        load(tmp_path)


@pytest.fixture(scope="module")
def model():
    return train_model(make_texts(30), TrainConfig(vocab_size=SIZE, model_type="bpe"))[0]


@pytest.fixture(params=["tokenizer.json", "tokenizer.model"])
def folder(request, model, tmp_path):
    (tmp_path / request.param).write_bytes(transformers_files(model).get(request.param, model))
    return tmp_path


@pytest.mark.parametrize(
    ("settings", "others", "first"),
    [
        ({}, {"added_tokens": {TAGS[1]: SIZE + 1, TAGS[0]: SIZE}}, SIZE),
        ({}, {"added_tokens": {TAGS[0]: 900, TAGS[1]: 901}}, SIZE),
        ({"additional_special_tokens": TAGS}, {}, SIZE),
        ({"extra_special_tokens": {"start_token": TAGS[0], "end_token": TAGS[1]}}, {}, SIZE),
        ({}, {"special_tokens_map": {"additional_special_tokens": [{"content": tag} for tag in TAGS]}}, SIZE),
        ({"pad_token": "<fill>", "extra_special_tokens": TAGS}, {"added_tokens": {"<x>": SIZE}}, SIZE + 2),
    ],
)
def test_declared_tokens_are_tokens(folder, settings, others, first):
    write_json(folder, tokenizer_config={"eos_token": "</s>", **settings}, **others)
    assert load(folder).info.vocab_size == first + 2
    made = chat_encoder(folder, chat_template=CHATML).encode([parse_conversation([user(TAGS[1]), assistant("so")])])
    assert [id for id in made.tokens.ids.tolist() if id >= SIZE] == [first, first + 1] * 2


def test_text_gives_a_declared_token_unless_it_is_special(folder):
    settings = {"eos_token": "</s>", "additional_special_tokens": ["<b>"]}
    write_json(folder, tokenizer_config=settings, added_tokens={"zebra": SIZE, "<b>": SIZE + 1})
    encoder = load(folder, add_tokens=["<c>"])
    assert [id for id in encode(encoder, ["a zebra <b> <c>"])[0] if id >= SIZE] == [SIZE]
    assert encoder.reference.token_id("<c>") == SIZE + 2


def test_an_added_token_that_the_normalizer_changes_leaves_the_other_ids_alone(model, tmp_path):
    spec = json.loads(transformers_files(model)["tokenizer.json"])
    spec["added_tokens"].append(
        spec["added_tokens"][0] | {"id": SIZE, "content": "<x>", "normalized": True, "special": False}
    )
    write_json(tmp_path, own=spec)
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    encoder = chat_encoder(tmp_path / "own.json", "all", eos="</s>", chat_template=template)
    made = encoder.encode([parse_conversation([user("the <x> mill")])])
    assert made.tokens.ids.tolist() == reference_ids("the <x> mill", tmp_path / "own.json")


def test_the_sentinels_of_t5_are_numbered_from_the_end(run, tmp_path):
    path = tokenizer_folder("t5") / "spiece.model"
    assert load(path).reference.token_id("<extra_id_0>") == 32099
    plain = run(write_jsonl(tmp_path / "a.jsonl", ["the mill"]), tokenizer=path)
    info = plain.manifest["tokenizer"]
    assert (info["added_tokens"]["32099"], info["vocab_size"]) == ("<extra_id_0>", 32100)
    assert beam_tok.verify_output(plain.path).ok
