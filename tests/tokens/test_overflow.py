import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import beam_tok
from beam_tok import ConfigError
from beam_tok.block import Tokens
from beam_tok.tokens.max_tokens import split, truncate
from tests.masks import pairs_of, tokens_of
from tests.support import GPT2_EOS, make_texts, reference_ids, write_jsonl

BOS, EOS = 1, 2
BODIES = st.lists(st.lists(st.tuples(st.integers(3, 99), st.booleans()), max_size=25), max_size=8)
TEXTS = make_texts(40, words=(3, 90))


def with_ends(body, bos, eos):
    return [(BOS, False)] * bos + body + [(EOS, True)] * eos


@settings(max_examples=60)
@given(BODIES, st.integers(3, 12), st.booleans(), st.booleans())
def test_windows_hold_every_id_once_with_its_loss_and_have_their_own_ends(bodies, most, bos, eos):
    documents = [with_ends(body, bos, eos) for body in bodies]
    windows = split(tokens_of(documents), most, BOS if bos else None, EOS if eos else None)
    pairs, sizes = pairs_of(windows.tokens), np.arange(len(bodies)) * 37
    for number, (body, document) in enumerate(zip(bodies, documents, strict=True)):
        own = [pairs[n] for n in np.flatnonzero(windows.document == number)]
        assert [pair for window in own for pair in window[bos : len(window) - eos]] == body
        assert all(len(window) == most for window in own[:-1])
        assert len(own[-1]) <= most
        assert windows.shares(sizes)[windows.document == number].sum() == (sizes[number] if document else 0)
        if bos:
            assert {window[0] for window in own} == {(BOS, False)}
        if eos:
            is_unmasked = all(loss for _, loss in document)
            assert [window[-1] for window in own] == [(EOS, is_unmasked)] * (len(own) - 1) + [(EOS, True)]


def test_a_truncated_answer_does_not_teach_to_stop():
    answer, plain = [(5, False), (6, True), (7, True), (EOS, True)], [(5, True), (6, True), (7, True), (EOS, True)]
    assert pairs_of(truncate(tokens_of([answer, plain]), 3, EOS)) == [
        [(5, False), (6, True), (EOS, False)],
        [(5, True), (6, True), (EOS, True)],
    ]


def test_plain_tokens_gain_no_mask():
    tokens = Tokens.join([np.arange(3, 12)])
    assert truncate(tokens, 4, EOS).loss is split(tokens, 4, BOS, EOS).tokens.loss is None


def test_drop_keeps_only_what_fits_a_row(run, tmp_path):
    output = run(write_jsonl(tmp_path / "a.jsonl", TEXTS), tokenizer={"overflow": "drop"}, pack={"seq_len": 64})
    whole = [[*reference_ids(text), GPT2_EOS] for text in TEXTS]
    long = [ids for ids in whole if len(ids) > 64]
    assert [document.ids for document in output.documents()] == [ids for ids in whole if len(ids) <= 64]
    assert output.totals["dropped"] == {"too_many_tokens": len(long)}
    assert output.totals["tokens_dropped"] == sum(map(len, long))
    assert not beam_tok.verify_output(output.path, against_source=100).problems


def test_windows_stay_in_one_split_through_a_shuffle_and_repacking(run, tmp_path):
    held_out = {"validation": {"fraction": 0.3}, "shuffle": True}
    tokenizer = {"max_tokens": 24, "overflow": "split"}
    output = run(write_jsonl(tmp_path / "a.jsonl", TEXTS), tokenizer=tokenizer, save_documents=True, **held_out)
    windows = [
        (f"a-{number}", [*ids[start : start + 23], GPT2_EOS])
        for number, ids in enumerate(map(reference_ids, TEXTS))
        for start in range(0, len(ids), 23)
    ]
    assert (output.totals["documents_repeated"], output.totals["tokens_dropped"]) == (len(windows) - len(TEXTS), 0)
    for made in (output, run(output.path, seed=5, **held_out)):
        train, validation = made.documents(), made.documents("validation")
        assert sorted((document.id, document.ids) for document in train + validation) == sorted(windows)
        assert not {document.id for document in train} & {document.id for document in validation}
        assert not beam_tok.verify_output(made.path, against_source=1000).problems


def test_rows_without_a_length_give_no_limit(run, tmp_path):
    with pytest.raises(ConfigError, match=r"Set tokenizer\.max_tokens"):
        run(write_jsonl(tmp_path / "a.jsonl", TEXTS), tokenizer={"overflow": "split"}, pack={"strategy": "none"})
