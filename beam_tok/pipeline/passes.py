"""The whole run on one page.

`steps.py` gives the ordered list of steps. Each corpus step in it needs one or more passes of its own, which read the
blocks as the earlier steps leave them. So does each device step, which runs a model. The last pass then takes each
block through the rest of the list, and tokenizes, packs and writes it. A pass starts when the one before it has ended.

A pass is only a list of operations (`corpus/operations.py`). Every runner builds its graph from these lists, and every
worker makes them again from the plan, so no function has to travel.

No single task reads anything for each document of the corpus. The following work is serial, and handles lists of files
or blocks. 100 TB of text are about 500,000 blocks.

- The launcher lists the input and the output. To resume, it also reads one small record for each unit of local input,
  up to 256 MB of each step's decisions, and up to 2,000 receipts.
- The task that writes the manifest holds about 4 kB for each block. Past 1,000 blocks, other tasks add up the receipts'
  counts first.
- A cutoff of the split or the mix sorts one pair of numbers for each 16,384 documents.
- `percentile` and dedup's `keep` sort 16 samples from each block, and the plan of the buckets holds a few numbers for
  each block.
- Near dedup joins what its rounds have left in one table of 17 MB.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from beam_tok.block import Block
from beam_tok.corpus.operations import Device, Map, Operation, Reduce, Shuffle, Spread, Start, ending_with
from beam_tok.corpus.shuffle import BUCKET
from beam_tok.corpus.step import split_into_passes
from beam_tok.output.receipts import Receipt
from beam_tok.pipeline import curating, device_pass, finishing, reading, regrouping, tokenizing
from beam_tok.pipeline.handing_over import Read, has_long_units, split_long_unit
from beam_tok.pipeline.job import Job
from beam_tok.pipeline.prefetch import ReadAhead
from beam_tok.pipeline.tool_job import ToolJob
from beam_tok.pipeline.worker import Worker, check_installation
from beam_tok.pipeline.writing import WriteBehind

LAST_PASS = 9999  # its number for the progress line
RECEIPTS_FOR_A_TASK = 1000

AnyJob = Job | ToolJob
AnyWorker = Worker | ToolJob


class Pass(NamedTuple):
    name: str
    operations: list[Operation]
    step: str | None = None  # the name of the step whose own pass it is


def load_worker(job: AnyJob, *meters: Any) -> AnyWorker:
    """Return what a process needs for a job's passes. A tool's job is its own worker, and has no counters."""
    if isinstance(job, Job):
        return Worker(job, *meters)
    check_installation(job.beam_tok_version, job.versions)
    return job


def passes(worker: AnyWorker) -> list[Pass]:
    """Return what is left to do of the job. `beam-tok train-tokenizer` stops before the last pass."""
    if isinstance(worker, ToolJob):
        return [Pass(*each) for each in worker.operations().items()]
    last = [Pass("TokenizeAndWrite", last_pass(worker))] if worker.job.has_last_pass else []
    return deciding_passes(worker) + last


def deciding_passes(worker: Worker) -> list[Pass]:
    """Return the passes of the corpus steps and device steps, except those that an earlier launch has finished."""
    found: list[Pass] = []
    for name in worker.job.undecided:
        title = name.replace(".", " ").replace("_", " ").title().replace(" ", "")  # as Beam's transforms are named
        if name in worker.plan.device_steps:
            found.append(Pass(title, on_device(worker, name, len(found)), name))
            continue
        own = split_into_passes(worker.plan.deciding[name].decide(worker.chain.corpus(name)))
        for number, (each_sketch, rounds) in enumerate(own, 1):
            begun = partial(worker.announcing, len(found))
            read = partial(reading.sketches_or_blocks, name=name)
            operations: list[Operation] = [
                Start("ListUnits", begun(0, partial(reading.list_tasks, worker, name))),
                *read_units(worker, read, len(found), reads_text=number == 1),  # later passes read only the sketches
                Map(each_sketch.name, partial(curating.use_sketch, worker, name, each_sketch.function)),
            ]
            for round, operation in enumerate(rounds, 1):
                function = worker.counting_rows(f"{name}.{operation.name}", begun(round, operation.function))
                operations.append(replace(operation, function=function))  # type: ignore[arg-type]
            operations = ending_with(partial(worker.end_pass, name, is_last=number == len(own)), operations)
            found.append(Pass(f"{title} {number}" if len(own) > 1 else title, operations, name))
    return found


def on_device(worker: Worker, name: str, pass_number: int) -> list[Operation]:
    """Return the pass that stores a device step's outcome for each block."""
    step = worker.plan.device_steps[name]
    operations: list[Operation] = [
        Start("ListUnits", worker.announcing(pass_number, 0, partial(reading.list_tasks, worker, name))),
        *read_units(worker, partial(device_pass.blocks_to_judge, name=name), pass_number),
        Map("PrepareInputs", partial(device_pass.prepare_inputs, worker, name)),
        Spread("SpreadInputs", reads_text=False, device=Device(step.device, step.gpu_type)),
        Map("RunModel", partial(device_pass.run_model, worker, name)),
    ]
    return ending_with(partial(worker.end_pass, name, is_last=True), operations)


def last_pass(worker: Worker) -> list[Operation]:
    return [
        *read_documents(worker),
        each_block("Curate", worker, curating.curate),
        each_block("Tokenize", worker, tokenizing.tokenize),
        *regroup(worker),
        each_block("Pack", worker, tokenizing.pack),
        *write_shards(worker),
    ]


def read_documents(worker: Worker) -> list[Operation]:
    """Return operations that yield each block, or its receipt if an earlier launch has written it."""
    list_units = partial(reading.list_tasks, worker)
    if worker.job.undecided:
        list_units = partial(worker.announcing(LAST_PASS, 0, list_units))
    start: list[Operation] = [Start("ListUnits", list_units)]
    if worker.plan.regroups and worker.job.resumes:
        # Every block sends tokens to every bucket. So the blocks can be skipped only if all buckets are written.
        start = [
            Start("ListBuckets", lambda: range(worker.buckets.count)),
            Spread("SpreadBuckets", reads_text=False),
            Map("CheckBucket", lambda bucket: [regrouping.is_written(worker, bucket)]),
            Reduce("ListUnits", lambda are_written: list_units(buckets_are_done=all(are_written))),
        ]
    return [*start, *read_units(worker, reading.read_unit, LAST_PASS)]


def read_units(worker: Worker, read: Read, pass_number: int, *, reads_text: bool = True) -> list[Operation]:
    """Return operations that spread tasks over the workers, and yield what `read` gives of each."""
    operations: list[Operation] = [Spread("SpreadUnits", reads_text)]
    if reads_text and not worker.job.has_one_pool and has_long_units(worker.plan):
        split = partial(split_long_unit, worker, read, pass_number)
        operations += [Map("SplitLongUnit", split), Spread("SpreadBlocks", reads_text)]
    ahead = ReadAhead(worker, read)
    return [*operations, Map("ReadUnit", ahead.take, ahead.flush)]


def regroup(worker: Worker) -> list[Operation]:
    """Return the one shuffle that moves tokens, if the run mixes or shuffles. Each of its buckets becomes a shard."""
    if not worker.plan.regroups:
        return []
    receive = partial(regrouping.receive, worker)
    return [
        each_block("Send", worker, regrouping.send),
        Shuffle("Regroup", BUCKET, lambda: worker.buckets.count, receive, by_number=True),
    ]


def write_shards(worker: Worker) -> list[Operation]:
    write = WriteBehind(worker)
    operations: list[Operation] = [Map("WriteAndCount", write.take, write.flush)]
    if (tasks := -(-worker.plan.blocks // RECEIPTS_FOR_A_TASK)) > 1:  # one task would hold every block's counts
        operations += [
            Map("SendReceipt", finishing.receipt_row),
            Shuffle("SumReceipts", "block", tasks, finishing.sum_receipts, is_light=True),
        ]
    return [*operations, Reduce("WriteManifest", partial(finishing.finish, worker))]


def each_block(name: str, worker: Worker, function: Callable[[Worker, Block], Iterable[Any]]) -> Map:
    """Return a map over blocks, through which the receipts of finished blocks pass."""
    return Map(name, lambda block: [block] if isinstance(block, Receipt) else function(worker, block))
