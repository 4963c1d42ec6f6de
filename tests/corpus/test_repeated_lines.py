from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from beam_tok.corpus.repeated_lines import RepeatedLines
from tests.corpus.rounds import blocks_of, decided


def cleaned(texts, max_documents, block_size=1000):
    step, blocks = RepeatedLines(max_documents=max_documents), blocks_of(texts, block_size)
    corpus = decided(step, blocks)
    outcomes = [(block.array("text"), step.apply(block, corpus).text) for block in blocks]
    return [text for old, new in outcomes for text in (old if new is None else new).to_pylist()]


LINES = st.sampled_from(["Home", " Home\r", "Home\u00a0", "home", "", "  ", "Log in", "©", *map(str, range(12))])


@settings(max_examples=40)
@given(
    documents=st.lists(st.lists(LINES, min_size=1, max_size=6), min_size=1, max_size=45),
    most=st.integers(1, 8),
    block_size=st.sampled_from([1, 4, 1000]),
)
def test_every_copy_of_a_line_that_too_many_documents_hold_is_removed(documents, most, block_size):
    holders = Counter(line for lines in documents for line in {line.strip() for line in lines} if line)
    wanted = ["\n".join(line for line in lines if holders[line.strip()] <= most) for lines in documents]
    assert cleaned(["\n".join(lines) for lines in documents], most, block_size) == wanted


def test_a_line_counts_once_for_each_document_that_holds_it():
    assert cleaned(["la\nla\nla", "la\n\nend"], 2) == ["la\nla\nla", "la\n\nend"]
    assert cleaned(["la\nla\nla", "la\n\nend"], 1) == ["", "\nend"]
