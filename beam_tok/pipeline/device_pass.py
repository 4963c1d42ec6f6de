"""The pass of a device step: any worker prepares a block's inputs, and a process with a device runs the model on them.

The inputs wait in the scratch space, so only small requests travel between the two.
"""

import itertools
from collections.abc import Iterator

from beam_tok.arrays import ipc_buffer
from beam_tok.block import Block, BlockKey
from beam_tok.cores import usable_cores
from beam_tok.curation.step import Outcome
from beam_tok.curation.steps.where import Where
from beam_tok.pipeline.curating import advance
from beam_tok.pipeline.outcomes import Request
from beam_tok.pipeline.reading import Task, blocks_from
from beam_tok.pipeline.worker import Worker
from beam_tok.storage.store import Store


def blocks_to_judge(worker: Worker, task: Task, name: str) -> Iterator[Block]:
    """Yield a unit's blocks, from the first that has no stored outcome."""
    unit, outcomes = task.unit, worker.chain.outcomes(name)
    if all(each.name != name for each in worker.plan.listed(unit.source).values()):  # stored tokens skip the step
        return
    for part in itertools.count():
        if (is_last := outcomes.is_last(BlockKey(unit.source, unit.number, part))) is None:
            break
        if is_last:
            return
    yield from blocks_from(worker, unit, part, worker.plan.position_of(name, unit.source), name)


def prepare_inputs(worker: Worker, name: str, block: Block) -> Iterator[Request]:
    """Store the model's inputs for a block and yield a request, unless the block's outcome is known."""
    step, outcomes = worker.plan.device_steps[name], worker.chain.outcomes(name)
    block = advance(worker, block, worker.plan.position_of(name, block.key.source), name)
    texts = block.array("text").cast("large_string")
    if step.when and len(block):
        texts = texts.filter(~Where(conditions=step.when).load({})(block.table).dropped(len(block)))
    request = Request.of(block.key, block.last, texts)
    if not len(texts):
        outcomes.write(request, Outcome())
    elif outcomes.find(request):
        worker.meter(f"device.{name}", {"documents_reused": len(texts)})
    else:
        prepare = worker.once(("preparer", name), lambda: step.load_preparer(worker.chain.files(name)))
        _inputs(worker, name).write(block.key.name, [memoryview(ipc_buffer(prepare(texts), "lz4"))])
        worker.meter(f"device.{name}", {"documents_sent": len(texts)})
        yield request


def run_model(worker: Worker, name: str, request: Request) -> tuple[()]:
    """Store the outcome for a request, and remove its inputs."""
    step, outcomes, inputs = worker.plan.device_steps[name], worker.chain.outcomes(name), _inputs(worker, name)
    entry = inputs.read(request.key.name)
    if not outcomes.read(request):  # a runner may send a request again, even while it is being worked on
        cores = worker.job.local.threads if worker.job.local else usable_cores()
        model = worker.once(("model", name), lambda: step.load_model(worker.chain.files(name), cores))
        outcomes.write(request, model((entry or inputs.require(request.key.name)).table))
    worker.folder.remove(inputs.prefix + request.key.name)
    return ()


def _inputs(worker: Worker, name: str) -> Store:
    return worker.workspace.scratch.below(name)
