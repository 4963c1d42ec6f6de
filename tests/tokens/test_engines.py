"""`make test` runs this file on tokenizers 1.x and on 0.23."""

import json
import multiprocessing
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from beam_tok import ConfigError
from beam_tok.config import PackConfig, TokenizerConfig
from beam_tok.storage import Storage
from beam_tok.tokens.encoder import Encoder
from beam_tok.tokens.engines import encode_in_pieces, set_threads
from beam_tok.tokens.files import fetch_tokenizer
from beam_tok.tokens.resolve import resolve_tokenizer
from tests.support import GPT2_EOS, make_texts, reference_ids, tokenizer_folder, write_jsonl

HARD = [
    "plain words",
    "  two spaces first, and a tab\t's after\n\n\n",
    "naïve café 中文 한글 🙂 👩‍👩‍👧 e\u0301",
    "def f(x):\r\n        return x ** 2  # done",
    "a <|endoftext|> b </s> c [SEP] d <|im_end|> e <s>",
    "x" * 500,
    "\x00 nul \u2028 separator \ufeff mark",
]
# The file, and the BOS, EOS and pad ids that its publisher gives.
TOKENIZERS = {
    "gpt2": ("gpt2", "tokenizer.json", (None, 50256, 50256)),
    "smollm2": ("smollm2", "tokenizer.json", (None, 2, 2)),
    "bert": ("bert", "tokenizer.json", (101, 102, 0)),
    "t5": ("t5", "tokenizer.json", (None, 1, 0)),
    "xlmr": ("xlmr", "tokenizer.json", (0, 2, 1)),
    "t5-model": ("t5", "spiece.model", (None, 1, 0)),
    "xlmr-model": ("xlmr", "sentencepiece.bpe.model", (None, 2, 2)),
}


def load(path, pack=None, **settings):
    config = TokenizerConfig(path=path, **{"engine": "reference", **settings})
    files = fetch_tokenizer(config, Storage())
    return Encoder(resolve_tokenizer(files, config, pack or PackConfig()), files.content)


def encode(encoder, texts):
    column = pa.array(texts, pa.large_string())
    return [ids.tolist() for ids in encoder.encode(column, column).split()]


@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_job_writes_the_reference_ids_between_one_start_and_one_end(name, run, tmp_path):
    folder, file, (bos, eos, pad) = TOKENIZERS[name]
    path = tokenizer_folder(folder) / file
    texts = HARD + make_texts(20)
    output = run(write_jsonl(tmp_path / "a.jsonl", texts), tokenizer=path if "model" in file else path.parent)
    start = [] if bos is None else [bos]
    assert [d.ids for d in output.documents()] == [[*start, *reference_ids(text, path), eos] for text in texts]
    assert [output.manifest["tokenizer"][key] for key in ("bos_id", "eos_id", "pad_id")] == [bos, eos, pad]
    assert (output.path / "tokenizer" / f"tokenizer{path.suffix}").read_bytes() == path.read_bytes()


def test_text_that_spells_eos_is_plain_text_unless_parsed(gpt2):
    text = "one<|endoftext|>two"
    assert encode(load(gpt2), [text])[0].count(GPT2_EOS) == 1
    assert encode(load(gpt2, special_tokens="parse"), [text])[0] == [505, GPT2_EOS, 11545, GPT2_EOS]


def test_marked_up_text_does_not_get_a_second_start_or_end():
    encoder = load(tokenizer_folder("bert"), special_tokens="parse")
    assert encode(encoder, ["[CLS] hello [SEP]", "hello"]) == [[101, 7592, 102]] * 2


@pytest.mark.parametrize(
    ("settings", "ids"),
    [
        ({"bos": "<|endoftext|>"}, [GPT2_EOS, 31373, GPT2_EOS]),
        ({"eos": "none"}, [31373]),
        ({"eos": "!", "bos": 7}, [7, 31373, 0]),
    ],
)
def test_chosen_special_tokens(gpt2, settings, ids):
    assert encode(load(gpt2, **settings), ["hello"]) == [ids]


def test_a_model_gets_bos_where_its_settings_ask_for_it(tmp_path):
    shutil.copy(tokenizer_folder("xlmr") / "sentencepiece.bpe.model", tmp_path / "tokenizer.model")
    (tmp_path / "tokenizer_config.json").write_text('{"add_bos_token": true}')
    assert load(tmp_path).info.bos_id == 1


def test_a_bare_file_that_names_no_eos_is_not_guessed_at(gpt2, tmp_path):
    shutil.copy(gpt2 / "tokenizer.json", tmp_path)
    with pytest.raises(ConfigError, match=r"Set tokenizer.eos .* It has \"<\|endoftext\|>\""):
        load(tmp_path / "tokenizer.json")
    assert load(tmp_path / "tokenizer.json", eos="<|endoftext|>").info.eos_id == GPT2_EOS


def test_an_eos_that_ends_a_chat_turn_is_warned_of():
    assert any("<|im_end|>, which ends a chat turn" in w for w in load(tokenizer_folder("smollm2")).info.warnings)
    assert not load(tokenizer_folder("smollm2"), eos="<|endoftext|>").info.warnings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eos": "<eot>"}, 'tokenizer.eos is "<eot>", which the tokenizer doesn\'t have'),
        ({"bos": 50257}, "tokenizer.bos"),
        ({"pad": "none"}, "there is no pad token"),
        ({"max_tokens": 1}, "Set it to 2 or more"),
    ],
)
def test_settings_that_cannot_work(gpt2, settings, message):
    with pytest.raises(ConfigError, match=message):
        load(gpt2, **settings)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", b"{", "Can't load the tokenizer"),
        ("x.model", b"no model", "Can't load the tokenizer"),
        ("x.model", b"", "Can't load the tokenizer"),
        ("x.model", None, "beam-tok train-tokenizer"),
    ],
)
def test_a_damaged_or_missing_file_is_named(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        load(tmp_path / name)


def test_stored_truncation_padding_and_dropout_are_off(gpt2, tmp_path):
    spec = json.loads((gpt2 / "tokenizer.json").read_text())
    spec["truncation"] = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    spec["padding"] = {
        **{"strategy": {"Fixed": 300}, "direction": "Right", "pad_to_multiple_of": None},
        **{"pad_id": 0, "pad_type_id": 0, "pad_token": "!"},
    }
    spec["model"]["dropout"] = 0.5
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    text = make_texts(1, words=(50, 50))[0]
    assert encode(load(tmp_path, eos="none", pad="!"), [text]) == [reference_ids(text)]


def test_max_tokens_keeps_eos_and_counts_the_rest(run, tmp_path):
    text = " ".join(["word"] * 19)
    output = run(write_jsonl(tmp_path / "a.jsonl", [text, "short"]), tokenizer={"max_tokens": 8})
    assert [d.ids for d in output.documents()] == [[*reference_ids(text)[:7], GPT2_EOS], [19509, GPT2_EOS]]
    assert (output.totals["tokens_dropped"], output.totals["documents_truncated"]) == (12, 1)


def test_a_document_of_no_tokens_is_counted(run, tmp_path):
    tokenizer = {"path": tokenizer_folder("bert"), "bos": "none", "eos": "none"}
    output = run(write_jsonl(tmp_path / "a.jsonl", ["\x01\x02", "hello"]), tokenizer=tokenizer)
    assert ([d.ids for d in output.documents()], output.totals["dropped"]) == ([[7592]], {"no_tokens": 1})


def test_text_of_more_tokens_than_bytes():
    texts = ["\ufdfa" * 200] * 3
    assert encode(load(tokenizer_folder("t5"), eos="none"), texts) == [reference_ids(text, "t5") for text in texts]


def test_threads_share_one_tokenizer(gpt2):
    encoder, texts = load(gpt2), make_texts(200)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda _: encode(encoder, texts), range(8)))
    assert results == [[[*reference_ids(text), GPT2_EOS] for text in texts]] * 8


def test_a_process_that_was_forked_after_an_encode_gives_the_same_ids(gpt2):
    set_threads(2)
    encoder, texts = load(gpt2), make_texts(200)
    expected = encode(encoder, texts)
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(encode(encoder, texts) != expected))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def seam_texts():
    rng = random.Random(0)
    return {
        "words": " ".join(make_texts(250)),
        "spaces and newlines": "".join(rng.choices([" ", "  ", "\n", "\n\n", " \n ", "a", "'s", "word"], k=30_000)),
        "no space": "".join(rng.choices("abcdefghij中文", k=60_000)),
        "one letter": "a" * 60_001,
        "a short period": "abc" * 20_001,
    }


@pytest.mark.parametrize("tokenizer", ["gpt2", "smollm2", "bert", "t5"])
@pytest.mark.parametrize("kind", seam_texts())
def test_a_text_in_pieces_has_the_ids_of_one_whole_call(tokenizer, kind):
    text, longest = seam_texts()[kind], 0

    def whole(texts):
        nonlocal longest
        longest = max(longest, *map(len, texts))
        return [np.array(reference_ids(each, tokenizer), np.int32) for each in texts]

    assert encode_in_pieces(whole, [text], piece=12_000)[0].tolist() == reference_ids(text, tokenizer)
    if kind == "words":
        assert longest < len(text) / 2
