"""What the step `language` loses by judging stretches, and the memory that workers need for a large fastText model.

    python -m benchmarks.labelling PAGES.jsonl[.gz] ...

prints the first for each file, beside CLD2 on the whole of each text. The case `shared_model` measures the second.
"""

import gzip
import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa

from beam_tok.curation import detectors
from beam_tok.curation.step import Outcome
from beam_tok.curation.steps.language import FilterLanguages, Language
from benchmarks.bench import Bench, Result
from benchmarks.timing import peak_memory

BUCKETS = 1_650_000  # of 256 floats each, which makes GlotLID's 1.7 GB
WORKERS = (1, 4)


def _sampled_and_whole(step: Language, documents: pa.Table) -> tuple[Outcome, Outcome]:
    judge = step.load({})
    with mock.patch.object(detectors, "CLD2_SAMPLES", [detectors.Sample(1, sys.maxsize)]):
        whole = judge(documents)
    return judge(documents), whole


def accuracy(texts: list[str]) -> dict[str, float]:
    """Count the labels and verdicts that differ. The filter keeps the texts' main languages but English, if any."""
    documents = pa.table({"text": pa.array(texts, pa.large_string())})
    sampled, whole = (
        {name: np.array(values) for name, values in outcome.columns.items()}
        for outcome in _sampled_and_whole(Language(), documents)
    )
    found = {
        "texts": len(texts),
        "other labels": int((sampled["language"] != whole["language"]).sum()),
        "mean error of the score": round(float(abs(sampled["language_score"] - whole["language_score"]).mean()), 3),
    }
    keep = (
        tuple(sorted(set(whole["language"]) - {"en", "und"})) if (whole["language"] == "en").mean() < 0.9 else ("en",)
    )
    for threshold in (0.65, 0.8):
        one, other = _sampled_and_whole(FilterLanguages(keep=keep, threshold=threshold), documents)
        found[f"other verdicts at {threshold}"] = int((one.dropped(len(texts)) != other.dropped(len(texts))).sum())
    return found


def _large_model(folder: Path) -> Path:
    """Save a model of GlotLID's size and kind. It is barely trained, which makes no difference to its memory."""
    import fasttext

    lines, model = folder / "languages.txt", folder / "languages.bin"
    lines.write_text("__label__eng_Latn the old library\n__label__deu_Latn die alte Bibliothek\n")
    settings = {"dim": 256, "bucket": BUCKETS, "minn": 2, "maxn": 5, "thread": 1, "verbose": 0}
    fasttext.train_supervised(str(lines), **settings).save_model(str(model))
    return model


def shared_model(bench: Bench) -> Result:
    """The memory of one and of four worker processes that label 16 MB of web pages with a model of 1.7 GB."""
    folder = bench.out("model")
    folder.mkdir(parents=True, exist_ok=True)
    model, source = _large_model(folder), bench.web.slice(16_000_000)
    settings = (f"curate={json.dumps([{'language': {'model': str(model)}}])}", "block_size=1MB")
    result: Result = {"model MB": model.stat().st_size // 10**6}
    for workers in WORKERS:
        flags = (f"--workers={workers}", "--direct_running_mode=multi_processing")
        result[f"{workers} processes"] = peak_memory(bench.ours("labelled", source, *settings, flags=flags))
    return result


if __name__ == "__main__":
    for path in sys.argv[1:]:
        with (gzip.open if path.endswith(".gz") else open)(path, "rb") as stream:
            print(path, accuracy([json.loads(line)["text"] for line in stream]))
