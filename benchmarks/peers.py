"""The same job with other tools, each on every core. It runs in their environments, so it imports nothing of ours.

python benchmarks/peers.py PEER TOKENIZER_FILE JSONL_FOLDER OUT
"""

import multiprocessing
import os
import sys
from pathlib import Path
from typing import Any

END = "<|endoftext|>"
ROW = 2048
CORES = len(os.sched_getaffinity(0))


def _rows(ids: Any) -> Any:
    return ids[: len(ids) - len(ids) % ROW]


def _bare_share(tokenizer_file: str, files: list[Path], out: Path) -> None:
    import numpy as np
    import orjson
    import pyarrow as pa
    import pyarrow.parquet as pq
    import tokenizers

    tokenizers.set_max_threads(1)
    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_file).compile()
    quick = {"compression": "zstd", "compression_level": 1, "use_dictionary": False, "write_statistics": False}
    for file in files:
        with file.open("rb") as lines:
            encodings = tokenizer.encode_batch([orjson.loads(line)["text"] + END for line in lines])
        ids = np.concatenate([np.from_dlpack(encoding.ids_dlpack) for encoding in encodings], dtype=np.int32)
        del encodings
        table = pa.table({"input_ids": pa.FixedSizeListArray.from_arrays(_rows(ids), ROW)})
        pq.write_table(table, out / f"{file.stem}.parquet", row_group_size=1024, **quick)


def _sentencepiece_share(model_file: str, files: list[Path], out: Path) -> None:
    import orjson
    import sentencepiece

    processor = sentencepiece.SentencePieceProcessor(model_file=model_file)
    for file in files:
        with file.open("rb") as lines:
            ids = processor.encode([orjson.loads(line)["text"] for line in lines], return_type="numpy", num_threads=1)
        (out / f"{file.stem}.count").write_text(str(sum(map(len, ids))))


def _on_every_core(work: Any, tokenizer_file: str, files: list[Path], out: Path) -> None:
    with multiprocessing.get_context("spawn").Pool(CORES) as pool:
        pool.starmap(work, [(tokenizer_file, files[core::CORES], out) for core in range(CORES)])


def bare(tokenizer_file: str, files: list[Path], out: Path) -> None:
    """The limit: parse, encode, cut into rows and write, with no framework, checks or document ids."""
    _on_every_core(_bare_share, tokenizer_file, files, out)


def sentencepiece(model_file: str, files: list[Path], out: Path) -> None:
    """Parse and encode, and write nothing but the number of ids."""
    _on_every_core(_sentencepiece_share, model_file, files, out)


def datasets(tokenizer_file: str, files: list[Path], out: Path) -> None:
    import numpy as np
    from datasets import load_dataset
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(tokenizer_file)
    is_compiled = hasattr(tokenizer, "compile")
    tokenizer = tokenizer.compile() if is_compiled else tokenizer
    end = "" if tokenizer.token_to_id(END) is None else END  # BERT's template adds its own

    def to_rows(batch: dict[str, list[str]]) -> dict[str, Any]:
        texts = [text + end for text in batch["text"]]
        if is_compiled:
            documents = [np.from_dlpack(encoding.ids_dlpack) for encoding in tokenizer.encode_batch(texts)]
        else:
            documents = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        return {"input_ids": _rows(np.concatenate(documents)).astype(np.int32).reshape(-1, ROW)}

    corpus = load_dataset("json", data_files=list(map(str, files)), split="train", cache_dir=str(out / "cache"))
    corpus.map(to_rows, batched=True, num_proc=CORES, remove_columns=corpus.column_names).to_parquet(
        out / "rows.parquet"
    )


def datatrove(tokenizer_file: str, files: list[Path], out: Path) -> None:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    writer = DocumentTokenizer(
        str(out), tokenizer_name_or_path=tokenizer_file, eos_token=END, shuffle_documents=False, batch_size=1000
    )
    pipeline = [JsonlReader(str(files[0].parent)), writer]
    LocalPipelineExecutor(pipeline, tasks=CORES, workers=CORES, logging_dir=str(out / "logs")).run()


if __name__ == "__main__":
    peer, tokenizer_file, source, target = sys.argv[1:]
    Path(target).mkdir(parents=True)
    peers = {function.__name__: function for function in (bare, sentencepiece, datasets, datatrove)}
    peers[peer](tokenizer_file, sorted(Path(source).iterdir()), Path(target))
