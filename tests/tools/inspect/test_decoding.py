import functools
import io
from types import SimpleNamespace

import numpy as np
import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st

from beam_tok.tokens.engines import load_reference
from beam_tok.tools.inspect.decoding import Decoder
from tests.support import GPT2_EOS, make_texts, tokenizer_folder

WORDS = st.sampled_from(
    ["the", " ", "  ", "\n", "unbelievably", "don't", ".", "中文", "鬱", "🦜", "👩‍👩‍👧", "é", "\ufffd"]
)


@functools.cache
def decoder(name):
    if name == "trained":
        model = io.BytesIO()
        options = {"byte_fallback": True, "remove_extra_whitespaces": False, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(make_texts(40)), model_writer=model, vocab_size=330, **options
        )
        reference = load_reference("t.model", model.getvalue(), "text")
    else:
        reference = load_reference("t.json", (tokenizer_folder(name) / "tokenizer.json").read_bytes(), "text")
    bos, eos = {"gpt2": (None, GPT2_EOS), "bert": (101, 102), "t5": (None, 1), "trained": (1, 2)}[name]
    return Decoder(reference, SimpleNamespace(bos_id=bos, eos_id=eos))


def document_of(text, decoder):
    ids = [decoder.info.bos_id, *decoder.reference.encode([text])[0], decoder.info.eos_id]
    return np.array([id for id in ids if id is not None], np.int32)


@pytest.mark.parametrize("name", ["gpt2", "bert", "t5", "trained"])
@settings(max_examples=60)
@given(words=st.lists(WORDS, max_size=25), row=st.integers(1, 30))
def test_spans_join_up_to_the_librarys_text_wherever_rows_cut(name, words, row):
    own = decoder(name)
    document = document_of("".join(words), own)
    starts = range(0, len(document), row)
    spans = [span for start in starts for span in own.spans(document, start, min(start + row, len(document)))]
    body = document[own.info.bos_id is not None : -1]
    assert [id for span in spans for id in span.ids] == document.tolist()
    assert "".join(span.text for span in spans if span.role == "text") == own.reference.decode(body)


def test_tokens_that_split_a_character_make_one_span():
    document = document_of("a 🦜 b", decoder("gpt2"))
    spans = decoder("gpt2").spans(document, 0, len(document))
    assert [(span.text, len(span.ids)) for span in spans] == [("a", 1), (" 🦜", 3), (" b", 1), ("<|endoftext|>", 1)]


def test_marks_that_decode_to_nothing_show_by_name():
    document = document_of("river", decoder("trained"))
    spans = decoder("trained").spans(document, 0, len(document))
    assert (spans[0], spans[-1]) == (("<s>", [1], "bos", True), ("</s>", [2], "eos", True))
