"""FineWeb's rules, decontamination, masking and tokenizing in datatrove, on every core. It imports nothing of ours.

python benchmarks/curating_peer.py TOKENIZER_FILE JSONL_FOLDER QUESTIONS_FILE OUT
"""

import json
import os
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import filters
from datatrove.pipeline.decont import NGramsDecontConfig, NGramsDecontFilter
from datatrove.pipeline.formatters import PIIFormatter
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer
from datatrove.utils.text import ngrams, simplify_text

CORES = len(os.sched_getaffinity(0))


def decontamination(questions: Path, folder: Path) -> Any:
    """Its own indexer needs lighteval and the Hub, so the questions' runs of 13 words are hashed here, in its way."""
    config = NGramsDecontConfig(n_grams=13)
    folder.mkdir(parents=True)
    step, hashes = NGramsDecontFilter(str(folder), config), set()
    for line in questions.read_text(encoding="utf-8").splitlines():
        words = step.tokenizer.word_tokenize(simplify_text(json.loads(line)["question"], config.norm_config))
        hashes |= {step.hash_func(" ".join(run)) for run in ngrams(words, config.n_grams)}
    np.array(sorted(hashes), config.hash_config.np_descr).tofile(folder / "questions.index.hashes")
    return step


def note_kept(out: Path, documents: Iterator[Any], rank: int, world_size: int) -> Iterator[Any]:
    with (out / f"{rank}.kept").open("w") as ids:
        for document in documents:
            print(document.id, file=ids)
            yield document


def main(tokenizer_file: str, source: str, questions: str, out: str) -> None:
    pipeline = [
        JsonlReader(source),
        filters.GopherRepetitionFilter(),
        filters.GopherQualityFilter(),
        filters.C4QualityFilter(filter_no_terminal_punct=False),
        filters.FineWebQualityFilter(),
        decontamination(Path(questions), Path(out, "index")),
        PIIFormatter(),
        partial(note_kept, Path(out)),
        DocumentTokenizer(
            out,
            tokenizer_name_or_path=tokenizer_file,
            eos_token="<|endoftext|>",
            shuffle_documents=False,
            batch_size=1000,
        ),
    ]
    LocalPipelineExecutor(pipeline, tasks=CORES, workers=CORES, logging_dir=f"{out}/logs").run()


if __name__ == "__main__":
    main(*sys.argv[1:])
