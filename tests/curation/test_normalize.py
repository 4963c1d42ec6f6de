import random
import re
import sys
import unicodedata

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from beam_tok.block import Block, BlockKey
from beam_tok.config import NormalizeConfig
from beam_tok.curation.columns import is_blank
from beam_tok.curation.run_step import Link, run_step
from beam_tok.curation.steps.normalize import Normalize, normalized
from tests.support import write_jsonl

TEXTS = st.lists(st.text("ab \t\n\r\x00\x0b\x1c\x7f\x85\xa0\u2003\u2028\u3000\u200be\u0301ﬁ", max_size=12), max_size=6)
BY_PYTHON = [
    ({}, lambda text: text),
    ({"unicode": "NFC"}, lambda text: unicodedata.normalize("NFC", text)),
    ({"unicode": "nfkc"}, lambda text: unicodedata.normalize("NFKC", text)),
    ({"line_ends": True}, lambda text: text.replace("\r\n", "\n").replace("\r", "\n")),
    (
        {"control_characters": True},
        lambda text: "".join(c for c in text if c in "\t\n\r" or unicodedata.category(c) != "Cc"),
    ),
    ({"strip": True}, str.strip),
    ({"collapse_whitespace": True}, lambda text: re.sub(r"\s+", " ", text)),
    ({"max_whitespace": 2}, lambda text: re.sub(r"(\s{2})\s+", r"\1", text)),
    (
        {"line_ends": True, "unicode": "nfkc", "max_whitespace": 1, "strip": True},
        lambda text: re.sub(r"(\s)\s+", r"\1", unicodedata.normalize("NFKC", re.sub("\r\n?", "\n", text))).strip(),
    ),
]


@pytest.mark.parametrize(("settings", "expected"), BY_PYTHON)
@given(texts=TEXTS)
def test_each_step_agrees_with_plain_python(settings, expected, texts):
    block = Block(BlockKey("data", 0, 0), pa.table({"text": pa.array(texts, pa.large_string())}))
    result = run_step(block, Link("normalize", Normalize(settings=NormalizeConfig(**settings)).load({})))
    assert result.array("text").to_pylist() == [expected(text) for text in texts if expected(text).strip()]
    assert result.counts["data", "documents_changed"] == sum(expected(text) != text for text in texts)


@given(texts=TEXTS)
def test_blank_is_what_python_strips_to_nothing(texts):
    assert is_blank(pa.array(texts, pa.large_string())).tolist() == [not text.strip() for text in texts]


def test_a_run_counts_changed_documents_and_keeps_the_id_of_the_text_as_read(run, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in ("hello world", "\x01", "e\u0301\r\n")])
    output = run(path, normalize={"unicode": "nfc", "control_characters": True, "strip": True, "max_whitespace": 999})
    assert output.texts() == ["hello world", "é"]
    assert output.documents()[0].id == "df8d09e93f874900a99b8775cc15b6c7"
    assert output.documents()[1].id == run(path).documents()[2].id
    assert (output.totals["documents_changed"], output.totals["dropped"]) == (2, {"empty_text": 1})


@pytest.mark.parametrize(("form", "decomposed"), [("NFC", "NFD"), ("NFKC", "NFKD")])
def test_long_runs_of_marks_get_the_standards_result(form, decomposed):
    characters = map(chr, range(sys.maxunicode + 1))
    marks = [c for c in characters if unicodedata.combining(unicodedata.normalize(decomposed, c)[0])]
    rng = random.Random(0)
    for few in (marks, "\u0301\u0323\u0344\u0f73\uff9e\U0001d165", "\u0307\u0323\u031b\u0345"):
        text = "".join(base + "".join(rng.choices(few, k=rng.randrange(900))) for base in ["", *"eṩᾂｶ가ﬁ\u034f"] * 3)
        assert normalized(form, text) == unicodedata.normalize(form, text)
    # Python alone would take many minutes over this.
    text = "".join(marks) * 600
    in_order = sorted("".join(unicodedata.normalize(decomposed, c) for c in marks) * 600, key=unicodedata.combining)
    assert normalized(form, text) == "".join(in_order)
