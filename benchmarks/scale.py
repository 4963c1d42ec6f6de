"""Launch a job on a simulated listing of 100 TB in 500,000 files, and print its cost and what it would move.

python -m benchmarks.scale OUT TOKENIZER SAMPLE.jsonl
"""

import json
import sys
import time
from pathlib import Path
from typing import IO, Any
from unittest import mock

import apache_beam as beam

from beam_tok import load_config, pipeline_options
from beam_tok.pipeline.job import Job
from beam_tok.pipeline.passes import passes
from beam_tok.pipeline.plan.draft import draft_plan
from beam_tok.pipeline.plan.model import Draft
from beam_tok.pipeline.prepare import claim_output
from beam_tok.pipeline.worker import Worker
from beam_tok.runners.graph import run_passes
from beam_tok.storage import Entry, Storage
from benchmarks.scale_model import figures

FILES, FILE_SIZE = 500_000, 200_000_000
MIX_TOKENS = 15 * 10**12
ROOT = "/simulated/corpus"


def simulated_launch(out: str, tokenizer: str, sample: str, files: int, settings: dict[str, Any]) -> tuple[Draft, Job]:
    """Plan a job on a listing of so many files, each of which starts like the sample, and claim its output."""
    listing = [Entry(f"{ROOT}/crawl={n // 5000:03}/part-{n:06}.jsonl", FILE_SIZE, f"{n:032x}") for n in range(files)]
    find = Storage.find

    def simulated_find(storage: Storage, folder: str, *arguments: Any, **options: Any) -> list[Entry]:
        return listing if folder == ROOT else find(storage, folder, *arguments, **options)

    def simulated_open(*_: Any, **__: Any) -> IO[bytes]:
        return open(sample, "rb")

    with mock.patch.object(Storage, "find", simulated_find), mock.patch.object(Storage, "open", simulated_open):
        draft = draft_plan(load_config(settings, input=ROOT, output=out, tokenizer=tokenizer))
        return draft, claim_output(draft, overwrite=True, append=False)


def main(out: str, tokenizer: str, sample: str) -> None:
    started, settings = time.perf_counter(), {"dedup": "near", "shuffle": True, "mix": {"tokens": MIX_TOKENS}}
    draft, job = simulated_launch(out, tokenizer, sample, FILES, settings)
    graph = beam.Pipeline(options=pipeline_options(workers=1))
    run_passes(graph, job, passes)
    result = {
        "seconds": round(time.perf_counter() - started, 1),
        "units": draft.plan.units,
        "graph_kb": round(graph.to_runner_api().ByteSize() / 1e3),
        "plan_kb_for_each_worker": round((Path(out) / ".beam_tok/plan.json").stat().st_size / 1e3, 1),
    }
    print(json.dumps(result | figures(draft.plan, Worker(job).chain.corpus("dedup"), MIX_TOKENS)))


if __name__ == "__main__":
    main(*sys.argv[1:])
