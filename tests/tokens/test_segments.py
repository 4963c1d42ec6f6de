"""Segments, prompts with completions, fill-in-the-middle, and added tokens."""

import functools
import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from beam_tok import ConfigError
from beam_tok.config.tokenizer import FimConfig
from beam_tok.tokens.engines import load_reference
from beam_tok.tokens.fim import encode_fim, find_markers
from beam_tok.tokens.segments import SegmentEncoder, encode_pairs
from tests.support import GPT2_EOS, make_texts, reference_ids, tokenizer_folder, write_jsonl
from tests.tokens.chat.support import resolved, shown

MARKERS = ["<fim_prefix>", "<fim_middle>", "<fim_suffix>"]
PREFIX, MIDDLE, SUFFIX = 50257, 50258, 50259


@functools.cache
def loaded(name):
    _, files, info = resolved(tokenizer_folder(name), add_tokens=MARKERS)
    return SegmentEncoder(info, files.content), load_reference(files.main, files.content, "text")


TEXTS = st.lists(st.sampled_from(["the", "re", " ", "\n", "é", "中", "🦉", "'s", "<fim_prefix>", "12"])).map("".join)


@settings(max_examples=150)
@given(st.lists(st.tuples(TEXTS | st.just(MIDDLE), st.booleans()), max_size=6))
def test_ids_are_the_whole_texts_and_a_token_has_loss_if_any_of_its_bytes_has(segments):
    encoder, reference = loaded("gpt2")
    segments = [*segments, ("end", True)]
    ids, mask = [], []
    for is_text, run in itertools.groupby(segments, lambda segment: isinstance(segment[0], str)):
        pieces, losses = zip(*run, strict=True)
        if is_text:
            own = reference_ids("".join(pieces))
            of_bytes = iter([loss for piece, loss in zip(pieces, losses, strict=True) for _ in piece.encode()])
            pieces, losses = own, [max(itertools.islice(of_bytes, len(reference.token(id)))) for id in own]
        ids += pieces
        mask += losses
    made = encoder.encode([segments, segments])
    assert (made.tokens.ids.tolist(), made.mask.tolist()) == (ids * 2, mask * 2)


@pytest.mark.parametrize(
    ("name", "right"),
    [
        ("gpt2", "Q:ĠWhere?ĠA:«ĠHere.<|endoftext|>»"),
        ("bert", "[CLS]q:where?a:«here.[SEP]»"),
        ("t5", "▁Q:▁Where?▁A:«▁Here.</s>»"),
    ],
)
def test_a_completion_and_its_eos_have_loss(name, right):
    encoder, reference = loaded(name)
    made = encode_pairs(encoder, [["Q: ", "Where?", " A:"]], [[" ", "Here."]])
    assert shown(made.tokens.ids.tolist(), made.mask, lambda ids: "".join(map(reference.token, ids))) == right


def test_a_unigram_piece_is_not_taken_for_a_control_token():
    made = loaded("t5")[0].encode([[("a </s> b", True)]])
    assert len(made.tokens.ids) > 3
    assert 1 not in made.tokens.ids


def rearranged(texts, places=None, seed=0, **options):
    encoder, config = loaded("gpt2")[0], FimConfig(**options)
    places = np.arange(len(texts), dtype=np.uint64) if places is None else places
    made = encode_fim(encoder, texts, places, config, find_markers(config, encoder.controls.ids), seed)
    assert (made.mask.all(), made.failures) == (True, {})
    return [ids.tolist() for ids in made.tokens.split()]


def test_fim_rearranges_its_share_in_both_orders_and_loses_no_character():
    texts = [f"{text} <fim_middle> 🦉" for text in make_texts(400, words=(5, 20))]
    decode, kinds = loaded("gpt2")[1].decode, []
    for text, ids in zip(texts, rearranged(texts), strict=True):
        assert ids.pop() == GPT2_EOS
        if ids[0] != PREFIX:
            assert ids == reference_ids(text)
            continue
        assert [id for id in ids if id > GPT2_EOS] == [PREFIX, SUFFIX, MIDDLE]
        suffix, middle = ids.index(SUFFIX), ids.index(MIDDLE)
        assert decode(ids[1:suffix]) + decode(ids[middle + 1 :]) + decode(ids[suffix + 1 : middle]) == text
        kinds.append(suffix == 1)
    assert 170 < len(kinds) < 230
    assert 80 < sum(kinds) < 125


def test_fim_follows_the_place_and_the_seed_and_not_the_block():
    texts = make_texts(20)
    whole = rearranged(texts, rate=1)
    assert rearranged(texts[7:], np.arange(7, 20, dtype=np.uint64), rate=1) == whole[7:]
    assert rearranged(texts, seed=1, rate=1) != whole
    assert rearranged(texts, rate=0) == [[*reference_ids(text), GPT2_EOS] for text in texts]


def test_fim_without_markers_says_how_to_add_them():
    with pytest.raises(ConfigError, match=r'Set tokenizer\.add_tokens: \["<fim_prefix>"'):
        find_markers(FimConfig(), ["<s>"])


def test_added_tokens_are_in_the_saved_tokenizer_and_no_text_gives_them(run, tmp_path):
    output = run(write_jsonl(tmp_path / "a.jsonl", ["a <fim_middle> b"]), tokenizer={"add_tokens": MARKERS})
    assert output.manifest["tokenizer"]["vocab_size"] == 50260
    assert reference_ids("".join(MARKERS), output.path / "tokenizer/tokenizer.json", parse=True) == [
        PREFIX,
        MIDDLE,
        SUFFIX,
    ]
    assert output.documents()[0].ids == [*reference_ids("a <fim_middle> b"), GPT2_EOS]


def test_a_trained_tokenizer_gets_the_tokens_and_the_template_and_keeps_them_when_reused(run, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", make_texts(100))
    tokenizer = {"path": tmp_path / "ours.model", "train": {"vocab_size": 350}, "add_tokens": MARKERS}
    first, second = (run(data, tokenizer=tokenizer | {"chat_template": "{{ messages }}"}) for _ in range(2))
    for output in (first, second):
        saved = output.path / "tokenizer"
        assert output.manifest["tokenizer"]["vocab_size"] == 353
        model = load_reference("tokenizer.model", (saved / "tokenizer.model").read_bytes(), "text")
        added = json.loads((saved / "tokenizer.json").read_bytes())["added_tokens"]
        assert [model.token_id(marker) for marker in MARKERS] == [350, 351, 352]
        assert [(token["id"], token["content"]) for token in added[-3:]] == list(enumerate(MARKERS, 350))
        assert (saved / "chat_template.jinja").read_text() == "{{ messages }}"
    assert first.digests() == second.digests()
