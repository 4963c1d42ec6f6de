"""The case that scores documents with a neural model."""

import itertools
import subprocess

import numpy as np
import pyarrow.parquet as pq

from benchmarks.bench import Bench, Result
from benchmarks.timing import Command, compare
from benchmarks.web_corpus import web_pages
from tests.services.environments import scoring_environment
from tests.support import ROOT, tokenizer_folder, write_jsonl

ON_A_CPU, ON_A_GPU = 48, 400_000  # documents, for a few minutes of work
LAYERS, WIDTH = 12, 768
# Dense bfloat16 operations a second, as NVIDIA states them. The first part of a name that matches counts.
PEAKS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12, "L40S": 362e12}


def score(bench: Bench, count: int | None = None) -> Result:
    """A BERT-base with random weights beside the usual loop, on one GPU if there is one, or else on the CPU."""
    python, peer = scoring_environment(), ROOT / "benchmarks/scoring_peer.py"
    model, out = bench.folder / "bert-base", bench.out("loop")
    made = subprocess.run([python, peer, "make", tokenizer_folder("bert"), model], check=True, stdout=subprocess.PIPE)
    device = made.stdout.decode().splitlines()[-1]
    count = count or (ON_A_CPU if device == "cpu" else ON_A_GPU)
    source = write_jsonl(bench.folder / "scoring.jsonl", itertools.islice(web_pages(), count))
    ours = bench.ours("ours", source, f"curate=[{{score: {{model: '{model}'}}}}]", "save_documents=only")
    one_gpu = {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "0"}
    commands = {
        "ours": Command([python, "-m", "beam_tok", *ours.words[1:]], ours.out, one_gpu),
        "usual loop": Command([python, peer, "loop", model, source, out], out, one_gpu),
    }
    times = compare(commands, 1)
    scores = pq.read_table(bench.out("ours") / "documents", columns=["score"])["score"].to_numpy()
    difference = float(np.abs(scores - np.load(out / "scores.npy")).max())
    assert difference < (0.001 if device == "cpu" else 0.05), "The scores differ."
    tokens = np.load(out / "lengths.npy").astype(float)
    rate = float((LAYERS * tokens * WIDTH * (24 * WIDTH + 4 * tokens)).sum()) / times["ours"].seconds
    peak = next((peak for name, peak in PEAKS.items() if name in device), None)
    return {
        **times,
        "device": device,
        "mean tokens read": round(float(tokens.mean())),
        "documents a second": round(count / times["ours"].seconds, 2),
        "times as fast": round(times["usual loop"].seconds / times["ours"].seconds, 2),
        "largest difference": difference,
        "TFLOP/s, without padding": round(rate / 1e12, 3),
        **({"share of the card's peak": round(rate / peak, 3)} if peak else {}),
    }
