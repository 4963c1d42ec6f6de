"""Store what the installed release writes and exposes: python -m tests.released.freeze tests/released/FOLDER

Run it once for each release, on that release's commit. The jobs run in memory://, so the files name no real path.
"""

import contextlib
import inspect
import itertools
import json
import os
import sys
from pathlib import Path
from unittest import mock

import fsspec

import beam_tok
from beam_tok.cli import commands
from beam_tok.config.loading import setting_keys
from beam_tok.storage import Storage
from tests.support import Output, make_texts, write_jsonl

ROOT = "memory://released"
_SHARED = {"block_size": "4kB", "pack": {"seq_len": 128}, "tokenizer": f"{ROOT}/tokenizer"}
_MIXED = {
    "sources": [
        {"name": "web", "path": f"{ROOT}/input/web", "weight": 0.6, "keep_columns": ["url"]},
        {"name": "books", "path": f"{ROOT}/input/books", "weight": 0.4, "max_epochs": 3},
    ],
    "normalize": {"strip": True},
    "filter": {"min_chars": 60, "custom": "tests.released.filters.no_harbour"},
    "on_bad_record": "skip",
    "dedup": "exact",
    "validation": {"fraction": 0.1},
    "mix": {"tokens": 12_000},
    "shuffle": True,
    "save_documents": True,
    "save_dropped": True,
}
CONFIGS = {
    "plain": {**_SHARED, "sources": [{"name": "web", "path": f"{ROOT}/input/web"}]},
    "mixed": {**_SHARED, **_MIXED},
    "stopped": {**_SHARED, **_MIXED},
    "trained": {"sources": [f"{ROOT}/input/web"], "tokenizer": {"train": {"vocab_size": 340}}},
}


def into_memory(folder):
    """Put a release's input and tokenizer where its plans look for them."""
    for path in itertools.chain(folder.glob("input/*/*"), folder.glob("tokenizer/*")):
        fsspec.filesystem("memory").pipe_file(f"{ROOT}/{path.relative_to(folder).as_posix()}", path.read_bytes())


def _parameters(function):
    return [str(each.replace(annotation=each.empty)) for each in inspect.signature(function).parameters.values()]


def _members(kind):
    own = (base for base in kind.__mro__ if base.__module__.startswith("beam_tok"))
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    return sorted(name for name in names if not name.startswith(("_", "model_")))


def interface():
    public = {name: getattr(beam_tok, name) for name in beam_tok.__all__}
    callables = {name: each for name, each in public.items() if not name.endswith(("Error", "Config", "Manifest"))}
    return {
        "names": sorted(public),
        "parameters": {name: _parameters(each) for name, each in callables.items() if name not in ("Job", "Block")},
        "members": {name: _members(public[name]) for name in ("Block", "Config", "Manifest")},
        "flags": {name: [flag for p in each.params for flag in p.opts] for name, each in commands.commands.items()},
        "keys": sorted(setting_keys()),
    }


def _write_input(folder):
    texts = make_texts(70, words=(5, 50))
    for name, own in {"a": texts[:40], "b": texts[30:]}.items():
        records = [
            {"id": f"{name}{n}", "text": text, "url": f"https://{name}.example/{n}"} for n, text in enumerate(own)
        ]
        write_jsonl(folder / f"input/web/{name}.jsonl", records)
    books = write_jsonl(folder / "input/books/tales.jsonl", [f" {text} " for text in make_texts(25, 1, (5, 50))])
    books.write_text(books.read_text(encoding="utf-8") + "{broken\n", encoding="utf-8")
    merges = [["t", "h"], ["th", "e"], ["i", "n"], ["e", "r"]]
    byte_pieces = map(chr, [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x144)])
    pieces = [*byte_pieces, *map("".join, merges)]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    spec = {
        "version": "1.0",
        "added_tokens": [{"id": len(pieces), "content": "<eos>", **flags}],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": {piece: n for n, piece in enumerate(pieces)}, "merges": merges},
    }
    (folder / "tokenizer").mkdir()
    (folder / "tokenizer/tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer/tokenizer_config.json").write_text(json.dumps({"eos_token": "<eos>"}))


@contextlib.contextmanager
def _stopping_at_the_third_shard():
    write, shards = Storage.write, itertools.count(1)

    def until_full(storage, url, content, **options):
        if "/train/" in url and next(shards) >= 3:
            raise PermissionError("stopped")
        write(storage, url, content, **options)

    with mock.patch.object(Storage, "write", until_full):
        yield


def main(folder):
    _write_input(folder)
    into_memory(folder)
    for name, config in CONFIGS.items():
        with contextlib.ExitStack() as stack:
            if name == "stopped":
                stack.enter_context(contextlib.suppress(beam_tok.RunError))
                stack.enter_context(_stopping_at_the_third_shard())
            beam_tok.run(config, output=f"{ROOT}/{name}", workers=1)
        fsspec.filesystem("memory").get(f"{ROOT}/{name}", os.fspath(folder / name), recursive=True)
    for format in ("megatron", "npy"):
        beam_tok.export(folder / "plain", format=format, to=f"{ROOT}/export-{format}")
        fsspec.filesystem("memory").get(
            f"{ROOT}/export-{format}", os.fspath(folder / f"export-{format}"), recursive=True
        )
    stream = beam_tok.open_dataset(folder / "mixed").stream(seed=7, epochs=2)
    list(itertools.islice(stream, 30))
    facts = {
        "stream_state": stream.state_dict(),
        "next_rows": [row["input_ids"].tolist()[:12] for row in itertools.islice(stream, 5)],
        "documents": {name: len(Output(folder / name).documents()) for name in ("plain", "mixed", "trained")},
        "interface": interface(),
    }
    (folder / "facts.json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
