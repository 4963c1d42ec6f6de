"""Labelling, FineWeb-2's rules and tokenizing in datatrove, on every core. It imports nothing of ours.

    python benchmarks/multilingual_peer.py TOKENIZER_FILE JSONL_FOLDER OUT

datatrove's own detectors download a fastText model, so CLD2 stands in. That is faster, and is our default too.
"""

import functools
import gzip
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pycld2
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline import filters
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer

CORES = len(os.sched_getaffinity(0))
LIMITS = Path(__file__).parents[1] / "beam_tok/curation/steps/fineweb2_limits.json.gz"
NAMES = {
    **{"zh": "cmn_Hani", "zh-Hant": "cmn_Hani", "ja": "jpn_Jpan", "ru": "rus_Cyrl", "ar": "arb_Arab"},
    **{"de": "deu_Latn", "es": "spa_Latn", "fr": "fra_Latn", "it": "ita_Latn", "pt": "por_Latn"},
}


@functools.cache
def filters_for(code: str) -> list[Any]:
    if code == "en":
        gopher = filters.GopherRepetitionFilter(), filters.GopherQualityFilter()
        return [*gopher, filters.C4QualityFilter(filter_no_terminal_punct=False), filters.FineWebQualityFilter()]
    language = NAMES[code]
    own = json.loads(gzip.decompress(LIMITS.read_bytes()))["languages"][language]
    parts = own["gopher_repetition"] | own["fineweb_quality"] | own["gopher_quality"]
    limits: dict[str, Any] = {key: 0 if value == "off" else value for key, value in parts.items()}
    repetition = filters.GopherRepetitionFilter(
        dup_para_frac=0,
        dup_para_char_frac=0,
        dup_line_frac=limits["max_dup_lines"],
        dup_line_char_frac=0,
        top_n_grams=[(n, limits[f"max_top_{n}_gram"]) for n in range(2, 5)],
        dup_n_grams=[(n, limits[f"max_dup_{n}_grams"]) for n in range(5, 11)],
        language=language,
    )
    layout = filters.FineWebQualityFilter(
        line_punct_thr=limits["min_terminal_lines"],
        short_line_thr=1,
        char_duplicates_ratio=0.1,
        new_line_ratio=limits["max_lines_per_word"],
        language=language,
    )
    quality = filters.GopherQualityFilter(
        min_avg_word_length=limits["min_mean_word_length"],
        max_avg_word_length=limits["max_mean_word_length"],
        max_non_alpha_words_ratio=limits["min_alpha_words"],
        stop_words=limits["stop_words"],
        language=language,
    )
    return [repetition, layout, quality]


def keep_good(out: Path, documents: Iterator[Any], rank: int, world_size: int) -> Iterator[Any]:
    with (out / f"{rank}.kept").open("w") as ids:
        for document in documents:
            code = pycld2.detect(document.text, isPlainText=True)[2][0][1]
            if code in (*NAMES, "en") and all(each.filter(document) is True for each in filters_for(code)):
                print(document.id, file=ids)
                yield document


def main(tokenizer_file: str, source: str, out: str) -> None:
    Path(out).mkdir(parents=True)
    tokenizer = DocumentTokenizer(
        out, tokenizer_name_or_path=tokenizer_file, eos_token="<|endoftext|>", shuffle_documents=False, batch_size=1000
    )
    pipeline = [JsonlReader(source), functools.partial(keep_good, Path(out)), tokenizer]
    LocalPipelineExecutor(pipeline, tasks=CORES, workers=CORES, logging_dir=f"{out}/logs").run()


if __name__ == "__main__":
    main(*sys.argv[1:])
