"""The case that tokenizes conversations."""

import random
from pathlib import Path

import numpy as np

from benchmarks import agreement
from benchmarks.bench import Bench, Result
from benchmarks.timing import Command, compare
from tests.services.environments import environment
from tests.support import ROOT, make_texts, tokenizer_folder, write_jsonl
from tests.tokens.chat.support import REFERENCE_PACKAGES

CONVERSATIONS = 100_000
ROUNDS = 5


def write_conversations(path: Path, count: int) -> None:
    rng = random.Random(0)
    questions, answers = make_texts(5000, 1, (5, 60)), make_texts(5000, 2, (20, 300))

    def messages() -> list[dict[str, str]]:
        turns = (("user", questions), ("assistant", answers)) * rng.randint(1, 3)
        return [{"role": role, "content": rng.choice(texts)} for role, texts in turns]

    write_jsonl(path, [{"messages": messages()} for _ in range(count)])


def chat(bench: Bench, count: int = CONVERSATIONS) -> Result:
    """100,000 conversations, beside datasets.map with apply_chat_template on all cores, five times. Eight minutes."""
    source, tokenizer = bench.folder / f"chat-{count}.jsonl", tokenizer_folder("smollm2")
    out = bench.out("datasets")
    if not source.exists():
        write_conversations(source, count)
    ours = bench.ours("ours", source, "sources.0.chat=true", "pack.strategy=none", tokenizer=tokenizer)
    peer = [environment(*REFERENCE_PACKAGES), ROOT / "benchmarks/chat_peer.py", source, tokenizer, out]
    result: Result = compare({"ours": ours, "datasets": Command(peer, out)}, ROUNDS)
    documents = list(agreement.our_documents(bench.out("ours")))
    assert np.array_equal(list(map(len, documents)), np.load(out / "lengths.npy")), "The lengths differ."
    assert np.array_equal(np.concatenate(documents), np.load(out / "ids.npy")), "The ids differ."
    return {
        **result,
        "tokens": sum(map(len, documents)),
        "times as fast": round(result["datasets"].seconds / result["ours"].seconds, 1),
    }
