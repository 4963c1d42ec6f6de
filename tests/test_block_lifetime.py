"""A block is freed when it is written. Python seldom looks for old cycles, so one that holds a block adds up."""

import gc

import pytest

from beam_tok.block import Block
from beam_tok.sources.builder import BlockBuilder
from tests.sources.crawls import crawl, page
from tests.sources.reading import jsonl, parquet, put, tar
from tests.support import run_job, tokenizer_folder

TURNS = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]
REFUSING = (
    "{% for m in messages %}{% if m.content == 'No' %}{{ raise_exception('no') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONVERSATIONS = [TURNS, [{"role": "user", "content": "No"}, TURNS[1]], TURNS[:1], "none"]
SOURCES = {
    "a.warc": (crawl(["The boats came back in the spring.", ""]), {}),
    "a.jsonl": (jsonl(["good", {"text": 5}, "\0" * 50]) + b'{"text": "\\ud800"}\n{broken\n\xff\n', {}),
    "a.csv": (b'text,n\ngood,1\n\xff,2\n"a"b,3\nmore,4,5\n', {}),
    "a.parquet": (parquet({"text": ["good", None, "\0" * 50]}), {}),
    "a.tar": (tar({"a.txt": "good", "b.txt": b"\0" * 5000, "c.txt": b"\xff"}), {}),
    "pages.jsonl": (jsonl([page(), "<div>" * 600]), {"extract": "resiliparse"}),
    "chat.jsonl": (jsonl({"messages": messages} for messages in CONVERSATIONS), {"chat": True}),
}


@pytest.fixture
def blocks_left():
    def count():
        return sum(type(each) in (Block, BlockBuilder) for each in gc.get_objects())

    gc.collect()
    gc.disable()
    before = count()
    yield lambda: count() - before
    gc.enable()


@pytest.mark.parametrize("name", SOURCES)
def test_dropped_records_keep_no_block_alive(tmp_path, blocks_left, name):
    content, settings = SOURCES[name]
    template = put(tmp_path / "template.jinja", REFUSING)
    tokenizer = {"path": tokenizer_folder("smollm2"), "chat_template": template} if "chat" in settings else {}
    source = {"path": put(tmp_path / name, content), **settings}
    output = run_job(source, tmp_path / "out", tokenizer=tokenizer, on_bad_record="skip", max_bad_share=1)
    assert output.manifest["totals"]["dropped"]
    assert blocks_left() == 0
