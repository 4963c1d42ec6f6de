"""Mutated files for the readers, the config loader and the other parsers. Only our own errors may come out.

For a longer run than the tests': python -m tests.fuzz.harness TARGET EXECUTIONS [SEED]
"""

import bz2
import contextlib
import datetime
import gzip
import json
import logging
import lzma
import random
import sys
import tarfile
import tempfile
from pathlib import Path

import pyarrow as pa

from beam_tok.config import load_config
from beam_tok.config.credentials import separate_access
from beam_tok.config.source import ChatConfig
from beam_tok.curation.fasttext_model import SMALLEST_MODEL, model_labels
from beam_tok.curation.steps.blocklist import compile_domains
from beam_tok.errors import BeamTokError
from beam_tok.tokens.chat.encoder import load_templates
from beam_tok.tokens.chat.files import Chat
from beam_tok.tokens.chat.loss_mask import Controls
from beam_tok.tokens.chat.messages import BadConversation, parse_conversation
from tests.sources.crawls import conversion, crawl, page, response
from tests.sources.reading import arrow, jsonl, parquet, put, read, tar, zipped

RECORDS = [{"id": n, "text": f'é "{n}"\n\\', "meta": {"body": "b", "list": [n]}, "n": n / 2} for n in range(3)]
TABLE = pa.Table.from_pylist(RECORDS).append_column("when", [[datetime.datetime(2020, 1, 1)] * 3])
LINES = jsonl(RECORDS)
CONFIG = b"""output: out
block_size: 64MB
sources:
  - &a {name: a, path: [x, "https://u:p@h/y?sig=1"], extensions: .jsonl, limit: 1e3, weight: 70%, encoding: utf-16}
  - {<<: *a, name: b, delimiter: ";", keep_columns: n, column_types: {n: int}, filter: {where: ["n in [1, 2]"]}}
filter: {languages: [en, no], min_chars: 1, custom: [{path: m.f, args: {api_key: k}}]}
tokenizer: {path: t.model, eos: [SEP], train: true}
mix: {tokens: 10B}
storage_options:
  s3: {secret: s, client_kwargs: {a: 1}}
"""
MEMBERS = [
    {"d/a.jsonl": LINES, "é" * 60 + ".jsonl.gz": gzip.compress(LINES, mtime=0), "README": "r"},
    {"1.txt": "one", "1.json": json.dumps(RECORDS[0]), "2.json": "{}", "2.txt": "two"},
    {"a.parquet": parquet(TABLE)},
    {"in.zip": zipped({"a.txt": "one"}), "in.xz": lzma.compress(tar({"b.txt": "two"}), preset=0)},
]
CALL = {"type": "function", "function": {"name": "f", "arguments": '{"a": [1]}'}}
CONVERSATIONS = [
    {"messages": [{"role": "user", "content": "é <|end|>"}, {"role": "assistant", "content": "a", "thinking": "t"}]},
    {"messages": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a", "weight": 0}], "system": "s"},
    {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "q"}]},
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "content": {"n": 1}},
        ],
        "tools": [CALL],
    },
]
TEMPLATE = """{{ bos_token }}{% set ns = namespace(n=0) %}{% for m in messages %}{% set ns.n = ns.n + 1 %}
<|start|>{{ m.role }}
{{ m['content'] | trim }}{% for c in m.tool_calls or [] %}{{ c | tojson }}{% endfor %}<|end|>
{% endfor %}{% if add_generation_prompt %}<|start|>assistant
{% endif %}"""
MARKED = TEMPLATE.replace("{{ m['c", "{% if m.role == 'assistant' %}{% generation %}{{ m['c").replace(
    "<|end|>", "<|end|>{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}"
)
# By the name that the file gets.
SEEDS = {
    "a.jsonl": [LINES],
    "a.json": [LINES, json.dumps(RECORDS).encode(), json.dumps([*RECORDS, None, "s"], indent=1).encode()],
    "wrapped.json": [
        json.dumps({"v": 1, "columns": ["text", "n"], "data": data}, indent=indent).encode()
        for data in (RECORDS, [["a", 1], ["b", None]], TABLE.drop("when").to_pydict(), {"text": {"0": "a", "1": "b"}})
        for indent in (None, 1)
    ],
    "escaped.csv": [b'id,text,n\n1,"a \\"b\\" \\\\\nc",2\n2,C:\\d,\n'],
    "separated.txt": ["é one\r\n--\r\ntwo\n--\n--\nthree".encode()],
    "a.csv": [b'Title\n\nid,text,n\r\n1,"a,""b""\nc",2\n2,d,\n', b"text; n\na; 1.5\n", b"n\ttext\n1\ta\n"],
    "a.txt": ["é one\r\ntwo\n\n \nthree".encode(), "one\n\ntwo".encode("utf-16")],
    "a.parquet": [parquet(TABLE, row_group_size=2, compression=how, store_schema=False) for how in ("none", "zstd")],
    "a.arrow": [arrow(TABLE), arrow(TABLE, pa.ipc.new_stream)],
    "a.jsonl.gz": [gzip.compress(LINES, mtime=0) * 2],
    "a.jsonl.zst": [pa.compress(LINES, "zstd", asbytes=True) * 2],
    "a.jsonl.bz2": [bz2.compress(LINES)],
    "a.jsonl.xz": [lzma.compress(LINES, preset=0)],
    "a.warc": [crawl("ab"), response(gzip.compress(page().encode(), mtime=0), headers="Content-Encoding: gzip\r\n")],
    "a.warc.gz": [gzip.compress(crawl("ab"), mtime=0) * 2],
    "a.wet": [conversion("é one\ntwo") * 2],
    "a.html": [page("é").encode(), page("é", '<meta charset="latin1">').encode("latin-1")],
    # Without the padding, which would take most of the changes.
    "a.tar": [
        (whole := tar(members, format=format))[: -(-len(whole.rstrip(b"\0")) // 512) * 512 + 1024]
        for members in MEMBERS
        for format in (tarfile.PAX_FORMAT, tarfile.GNU_FORMAT)
    ],
    "a.zip": [zipped(members, method) for members in MEMBERS for method in (0, 8, 12, 14)],
    "a.paths": [b"a.txt\r\n# note\n./a.txt\n"],
    ".gitignore": [b"*.log\n!/a*.t?t\n**/b/**\n[!a-c[:digit:]]x\\ \nd/\n"],
    "config.yaml": [CONFIG],
    "chat.jsonl": [jsonl(CONVERSATIONS)],
    "template.jinja": [TEMPLATE.encode(), MARKED.encode()],
    "domains.list": ["# note\r\nexample.org\n0.0.0.0 a.example b.example\n*.é.example\nhttps://c.example/x\n".encode()],
    "fasttext.bin": [SMALLEST_MODEL],
}
SETTINGS = [
    {},
    {"on_bad_record": "skip", "keep_columns": ["n", "meta", "when"], "column_types": {"meta": "string", "when": "int"}},
    {"on_bad_record": "skip", "max_record_size": 40, "document": "paragraph", "filter": {"where": "n > 0"}},
    {"text_field": ["text", "meta.body"], "id_field": "meta.list.0", "document": "line"},
    {"on_bad_record": "skip", "document": "line", "quotes": False, "keep_columns": "text"},
    {"encoding": "utf-16"},
    {"on_bad_record": "skip", "template": "{{{text}}} {n}"},
]
LAYOUTS = {
    "wrapped.json": {"records": "data"},
    "escaped.csv": {"escape": "\\"},
    "separated.txt": {"separator": "\n--\n"},
}
WORDS = [
    *(bytes([byte]) for byte in b"\"'\\{}[],:;\t\r\n \0\xff*&!|#-"),
    *rb"null true NaN 1e999 -1 99999999999999999999999 \ud800 \0 \U00110000 {} [] !!binary !!set text env:".split(),
    b"\xef\xbb\xbf",
    b"\xff\xff\xff\x7f",
]


def mutated(content, rng):
    """Half of the changes keep the length, and with it the offsets of a binary format."""
    data = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, other = rng.randint(0, len(data)), rng.randint(0, len(data))
        new = rng.choice([rng.choice(WORDS), rng.randbytes(1), data[other : other + 12], rng.choice(WORDS) * 300, b""])
        data[at : at + rng.choice([len(new), len(new), 0, rng.randint(1, 12)])] = new
    return bytes(data)


def render_conversations(template, _name):
    chat = Chat(templates={"default": template.decode(errors="replace")}, variables={}, date=datetime.date(2020, 1, 1))
    loaded = load_templates(chat, Controls({"<|start|>": 1, "<|end|>": 2}), ChatConfig())["default"]
    for record in CONVERSATIONS:
        with contextlib.suppress(BadConversation):
            loaded.segments(parse_conversation(record["messages"], record.get("tools")))


PARSERS = {"template.jinja": render_conversations, "domains.list": compile_domains, "fasttext.bin": model_labels}


def check_counts(found):
    dropped = sum(count for name, count in found.counts.items() if name.startswith("dropped_"))
    assert found.counts["documents_read"] == len(found.rows) + dropped
    assert found.counts["bad_records"] == len(found.bad_records)


def attempt(file, settings):
    with contextlib.suppress(BeamTokError):
        if file.suffix == ".yaml":
            separate_access(load_config(file))[0].model_dump_json()
        elif file.name in PARSERS:
            PARSERS[file.name](file.read_bytes(), file.name)
        elif file.name == "chat.jsonl":
            check_counts(read(file, chat=True, on_bad_record=settings.get("on_bad_record", "fail")))
        elif file.name == ".gitignore":
            read(put(file.with_name("a.txt"), "one").parent, gitignore=True)
        else:
            if file.suffix == ".paths":
                put(file.with_name("a.txt"), "one")
            layout = LAYOUTS.get(file.name, {})
            check_counts(read(file, **settings | layout | ({"document": "file"} if layout else {})))


def fuzz(file, executions, seed=0):
    """After a failure or a crash, `file` holds the input."""
    rng = random.Random(seed)
    for _ in range(executions):
        attempt(put(file, mutated(rng.choice(SEEDS[file.name]), rng)), rng.choice(SETTINGS))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    target = Path(tempfile.mkdtemp(prefix="fuzz-"), sys.argv[1])
    print(f"The latest input is at {target}", flush=True)
    fuzz(target, *map(int, sys.argv[2:]))
