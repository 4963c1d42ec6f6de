"""The standard graph."""

import apache_beam as beam

from beam_tok.job.job import Job
from beam_tok.transforms import Normalize, Tokenize
from beam_tok.transforms.passes import PlanTasks, TrainTokenizer
from beam_tok.transforms.stages import (
    pack_rows,
    read_units,
    receive_buckets,
    send_to_buckets,
    write_blocks,
    write_manifest,
)
from beam_tok.transforms.wiring import ByMemory, MemoryHints


def build(pipeline: beam.Pipeline, job: Job, hints: MemoryHints) -> None:
    def to_tokens() -> beam.PTransform:
        return read_units(job) | Normalize(job) | Tokenize(job)

    def to_shards() -> beam.PTransform:
        return pack_rows(job) | write_blocks(job)

    tasks = pipeline | PlanTasks(job, hints)
    if job.read_plan().config.regroups:
        parts = tasks | "Tokenize" >> ByMemory(hints, lambda: to_tokens() | send_to_buckets(job))
        receipts = parts | receive_buckets(job) | "Write" >> to_shards()
    else:
        receipts = tasks | "TokenizeAndWrite" >> ByMemory(hints, lambda: to_tokens() | to_shards())
    receipts | write_manifest(job)


def build_training(pipeline: beam.Pipeline, job: Job, hints: MemoryHints) -> None:
    pipeline | "Start" >> beam.Create([None]) | TrainTokenizer(job, hints)
