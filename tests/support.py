"""What many tests need. Expected ids and read-back documents come from code that shares nothing with the package."""

import contextlib
import functools
import hashlib
import io
import json
import random
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq

import beam_tok

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "beam_tok"]
GPT2_EOS = 50256
TOKENIZERS = {
    "gpt2": "openai-community/gpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "bert": "google-bert/bert-base-uncased",
    "t5": "google-t5/t5-small",
    "xlmr": "FacebookAI/xlm-roberta-base",
}
CACHE = Path.home() / ".cache" / "beam-tok-tests"

_WORDS = (
    "the of and to in a is that for it as was with be by on not he this are or his from at which but have an had "
    "river mountain engine library window garden signal harbour measure theory letter winter market journey über "
    "naïve 中文 42 1999 don't (well) x+y=z"
).split()


@functools.cache
def tokenizer_folder(name):
    """A real tokenizer's files, downloaded by name on first use."""
    folder = CACHE / "tokenizers" / name
    if not (folder / "complete").exists():
        patterns = ["tokenizer*", "special_tokens_map.json", "config.json", "*.model"]
        code = f"import huggingface_hub as h; h.snapshot_download({TOKENIZERS[name]!r}, allow_patterns={patterns}, "
        subprocess.run([sys.executable, "-c", f"{code}local_dir={str(folder)!r})"], check=True, capture_output=True)
        (folder / "complete").touch()
    return folder


@functools.cache
def _reference(file, parse):
    if file.endswith(".model"):
        import sentencepiece

        return sentencepiece.SentencePieceProcessor(model_file=file).encode
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(file)
    if hasattr(tokenizer, "compile"):
        options = {"add_special_tokens": False, "encode_special_tokens": not parse, "truncation": None, "padding": None}
        compiled = tokenizer.compile()
        return lambda text: compiled.encode(text, **options).ids
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = not parse
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids


def reference_ids(text, tokenizer="gpt2", *, parse=False):
    """The library's own ids, without BOS or EOS. `tokenizer` is a key of TOKENIZERS, or a file."""
    file = tokenizer_folder(tokenizer) / "tokenizer.json" if tokenizer in TOKENIZERS else tokenizer
    return _reference(str(file), parse)(text)


def make_texts(count, seed=0, words=(5, 120)):
    """Distinct texts."""
    rng = random.Random(seed)
    return [f"Note {seed}.{n}: " + " ".join(rng.choices(_WORDS, k=rng.randint(*words))) + "." for n in range(count)]


def write_jsonl(path, records):
    """Strings become records with the ids STEM-0, STEM-1 and so on."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [{"id": f"{path.stem}-{n}", "text": r} if isinstance(r, str) else r for n, r in enumerate(records)]
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


@dataclass(frozen=True)
class Document:
    id: str
    source: str
    ids: list


@dataclass(frozen=True)
class Output:
    path: Path

    @property
    def manifest(self):
        return json.loads((self.path / "manifest.json").read_text(encoding="utf-8"))

    @property
    def totals(self):
        return self.manifest["totals"]

    def shards(self, split="train"):
        return [self.path / shard["path"] for shard in self.manifest["shards"] if shard["split"] == split]

    def rows(self, split="train"):
        return [row for shard in self.shards(split) for row in pq.read_table(shard).to_pylist()]

    def documents(self, split="train"):
        return [d for shard in self.shards(split) for d in documents_in(pq.read_table(shard).to_pylist())]

    def texts(self, split="train"):
        """The documents' texts, for an output that was made with GPT-2."""
        decode = _gpt2_decoder()
        return [decode(document.ids[:-1]) for document in self.documents(split)]

    def digests(self):
        """Of the data files that are on the disk, whatever the manifest says."""
        files = sorted(self.path.glob("[!.]*/*.parquet"))
        return {f.relative_to(self.path).as_posix(): hashlib.sha256(f.read_bytes()).hexdigest() for f in files}


@functools.cache
def _gpt2_decoder():
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(tokenizer_folder("gpt2") / "tokenizer.json"))
    ready = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    return functools.partial(ready.decode, skip_special_tokens=False)


def documents_in(rows):
    """Put one shard's documents together again, by the format's description."""
    pieces = defaultdict(list)
    for row in rows:
        start = 0
        labels = zip(
            row["seq_lengths"], row["doc_indices"], row["doc_offsets"], row["doc_ids"], row["sources"], strict=True
        )
        for length, index, offset, id, source in labels:
            pieces[index, id, source].append((offset, row["input_ids"][start : start + length]))
            start += length
    documents = []
    for (_, id, source), own in sorted(pieces.items()):
        ids = []
        for offset, piece in sorted(own):
            assert offset == len(ids)
            ids += piece
        documents.append(Document(id, source, ids))
    return documents


def run_job(sources, output, *, workers=1, overwrite=False, append=False, beam_args=(), **settings):
    """`sources` is a path, one source's settings, or a list of those."""
    listed = sources if isinstance(sources, list) else [sources]
    tokenizer = settings.pop("tokenizer", {})
    tokenizer = tokenizer if isinstance(tokenizer, dict) else {"path": tokenizer}
    if "train" not in tokenizer:
        tokenizer = {"path": tokenizer_folder("gpt2"), **tokenizer}
    config = {
        "sources": [source if isinstance(source, dict) else {"path": source} for source in listed],
        "output": output,
        "tokenizer": tokenizer,
        **settings,
    }
    beam_tok.run(config, workers=workers, overwrite=overwrite, append=append, beam_args=beam_args)
    return Output(Path(output))


@dataclass(frozen=True)
class Result:
    status: int
    out: str
    err: str


def cli(*arguments):
    """Run a command in this process, which spares the start of a new one. `COMMAND` starts a real one."""
    import apache_beam  # noqa: F401  # whole, before the command can import it in its pared-down way

    from beam_tok.cli import execute

    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = execute([str(argument) for argument in arguments])
    return Result(status, out.getvalue(), err.getvalue())


if __name__ == "__main__":  # downloads each tokenizer once, before the test processes would race for it
    for name in TOKENIZERS:
        tokenizer_folder(name)
