"""Store finished outputs that use curation, near dedup and loss masks, which the outputs of `freeze.py` don't.

Run it on the release's commit: python -m tests.released.freeze_features tests/released/COMMIT-features
The jobs run in memory://, so the files name no real path.
"""

import itertools
import json
import os
import shutil
import sys
from pathlib import Path

import fsspec

import beam_tok
from tests.support import make_texts, write_jsonl

ROOT = "memory://features"
_SHARED = {"tokenizer": f"{ROOT}/tokenizer", "block_size": "4kB"}
_WEB = {"name": "web", "path": f"{ROOT}/input/web.jsonl"}
_CHAT = {"name": "chat", "path": f"{ROOT}/input/chat.jsonl", "chat": True}
_PAIRS = {"name": "pairs", "path": f"{ROOT}/input/pairs.jsonl", "prompt": "Q: {q}\nA:", "completion": " {a}"}
CONFIGS = {
    "curated": {
        **_SHARED,
        "sources": [{**_WEB, "keep_columns": ["url", "score"]}],
        "curate": [{"blocklist": {"domains": f"{ROOT}/input/blocked.txt"}}, "gopher_repetition", "pii"],
        "dedup": "near",
        "save_dropped": True,
        "pack": {"strategy": "tight", "seq_len": 128},
    },
    "masked": {
        **_SHARED,
        "sources": [_CHAT, _PAIRS],
        "save_documents": True,
        "pack": {"strategy": "best_fit", "seq_len": 256},
    },
    "mixed": {
        **_SHARED,
        "sources": [{**_WEB, "weight": 0.5}, {**_CHAT, "weight": 0.5, "max_epochs": 3}],
        "validation": {"tokens": 1000},
        "mix": {"tokens": 8000},
        "shuffle": True,
        "pack": {"strategy": "concat", "seq_len": 128, "tail": "keep"},
    },
}
STREAM = {"seed": 7, "epochs": 2, "rank": 1, "world_size": 2}
_CHAT_TEMPLATE = (
    "{% for message in messages %}<start>{{ message.role }}\n{{ message.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)


def into_memory(folder):
    """Put the input and the tokenizer where the stored outputs look for them."""
    for path in itertools.chain(folder.glob("input/*"), folder.glob("tokenizer/*")):
        fsspec.filesystem("memory").pipe_file(f"{ROOT}/{path.relative_to(folder).as_posix()}", path.read_bytes())


def _write_input(folder):
    texts = make_texts(24, words=(20, 60))
    texts[3] += " Ask ann@harbour.org"
    texts += [texts[0], texts[1].upper(), f"{texts[2]} again", "buy now\n" * 9]
    pages = [
        {"id": f"web-{n}", "text": text, "url": f"https://site{n % 9}.example/{n}", "score": n / 4}
        for n, text in enumerate(texts)
    ]
    write_jsonl(folder / "web.jsonl", pages)
    (folder / "blocked.txt").write_text("site5.example\n")
    lines = iter(make_texts(100, seed=1, words=(2, 10)))
    roles = [["user", "assistant"], ["system", "user", "assistant"], ["user", "assistant"] * 2] * 5
    chats = [[{"role": role, "content": next(lines)} for role in own] for own in roles]
    write_jsonl(folder / "chat.jsonl", [{"id": f"chat-{n}", "messages": own} for n, own in enumerate(chats)])
    write_jsonl(folder / "pairs.jsonl", [{"id": f"pair-{n}", "q": next(lines), "a": next(lines)} for n in range(12)])


def _write_tokenizer(folder):
    """Write the first release's byte-level tokenizer, with two control tokens and a chat template added."""
    shutil.copytree(Path(__file__).parent / "ead7a89/tokenizer", folder)
    spec = json.loads((folder / "tokenizer.json").read_text())
    (eos,) = spec["added_tokens"]
    spec["added_tokens"] += [
        {**eos, "id": eos["id"] + n, "content": token} for n, token in enumerate(["<start>", "<end>"], 1)
    ]
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<eos>", "chat_template": _CHAT_TEMPLATE}))


def main(folder):
    _write_input(folder / "input")
    _write_tokenizer(folder / "tokenizer")
    into_memory(folder)
    for name, config in CONFIGS.items():
        beam_tok.run(config, output=f"{ROOT}/{name}", workers=1)
    beam_tok.export(f"{ROOT}/masked", format="npy", to=f"{ROOT}/masked-npy")
    for name in (*CONFIGS, "masked-npy"):
        fsspec.filesystem("memory").get(f"{ROOT}/{name}", os.fspath(folder / name), recursive=True)
    stream = beam_tok.open_dataset(folder / "masked", fields=["labels"]).stream(**STREAM)
    list(itertools.islice(stream, 7))
    state = stream.state_dict()
    rest = [{field: values.tolist() for field, values in row.items()} for row in stream]
    (folder / "stream.json").write_text(json.dumps({"state": state, "rest": rest}, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
